import gzip
import json

import pytest

from support.conversations import WEATHER, write_jsonl
from tooltune.data import files
from tooltune.data.errors import UserError
from tooltune.data.files import read_rows, read_tools
from tooltune.data.openai_format import tool_to_openai
from tooltune.data.reading import read_trajectories

ROWS = [{"n": 1, "text": "北京\u2028é"}, {"n": 2**70, "text": "a\r\nb"}, {"n": None, "text": "]"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SAVED = {
    "clean.jsonl": "\n".join(LINES) + "\n",
    "windows.jsonl": "\ufeff" + "\r\n".join(LINES),
    "blank.jsonl": "\n\n" + "\n  \n".join(LINES) + "\n\n",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "lines.json": "\n".join(LINES),
    "array.json": json.dumps(ROWS),
    "array.jsonl": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "row_a_line.json": "[\n" + ",\n".join(LINES) + "\n]\n",
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "packed.jsonl.gz": "\n".join(LINES),
}


def saved(path, text):
    data = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    rows = read_rows(saved(tmp_path / name, SAVED[name]))
    assert [(row.number, row.data) for row in rows] == list(enumerate(ROWS, 1))


def test_an_array_is_read_across_buffers(tmp_path):
    rows = [{"n": number, "text": "x" * 700_000} for number in range(5)]
    assert [row.data for row in read_rows(saved(tmp_path / "big.json", json.dumps(rows)))] == rows


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv(tmp_path, delimiter):
    path = saved(tmp_path / "t.csv", '\ufeffq, a\r\n\r\n"x,\r\ny",1\r\n,\r\n'.replace(",", delimiter))
    assert [row.data for row in read_rows(path)] == [{"q": f"x{delimiter}\ny", "a": "1"}]


@pytest.mark.parametrize("text", ["sep=;\r\nq, in full;a\r\nx;1", "q, in full;a\nx;1", '"q, in full"\ta\nx\t1'])
def test_a_comma_in_a_columns_name_is_not_the_separator(tmp_path, text):
    assert [row.data for row in read_rows(saved(tmp_path / "t.csv", text))] == [{"q, in full": "x", "a": "1"}]


def test_an_answer_with_a_decimal_comma_is_not_guessed_at(tmp_path):
    rows = read_rows(saved(tmp_path / "t.csv", "q;Answer\n1,5;1,000\ny;3,5"))
    assert next(rows).data == {"q": "1,5", "Answer": "1,000"}
    with pytest.raises(UserError, match="row 2: '3,5' may be a number with a decimal comma"):
        next(rows)


def test_folders_and_globs_are_read_in_natural_order(tmp_path):
    (tmp_path / "episodes").mkdir()
    for name in ("episodes/step-10.jsonl", "episodes/step-2.jsonl", "episodes/.partial.jsonl", "metrics.jsonl"):
        write_jsonl(tmp_path / name, [{"name": name}])
    for source in (tmp_path, tmp_path / "episodes", f"{tmp_path}/*/step-*.jsonl"):
        assert [row.data["name"] for row in read_rows(source)] == ["episodes/step-2.jsonl", "episodes/step-10.jsonl"]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"n": ', "Line 3 is not valid JSON"),
        (b'{"n": "\xe9"}', "not UTF-8"),
        (b"7", "must be an object"),
        (b'{"n": ' + b"[" * 101 + b"]" * 101 + b"}", "nested more than 100"),
        (b'{"n": ' + b"[" * 4000, "nested more than 100"),
        (b'{"n": "' + b"x" * 12_000 + b'"}', "longer than"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_and_the_rest_can_be_read(tmp_path, monkeypatch, bad, cause):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 5000)
    path, errors = saved(tmp_path / "t.jsonl", b'{"n": 1}\n\n' + bad + b'\n{"n": 3}\n'), []
    with pytest.raises(UserError, match=rf"t\.jsonl, row 2: .*{cause}"):
        list(read_rows(path))
    assert [row.number for row in read_rows(path, errors.append)] == [1, 3] and len(errors) == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.json", '[{"n": 1}, {"n": ', "row 2: It is not valid JSON"),
        ("open.json", '[{"n": 1}', "row 2: It is not valid JSON"),
        ("wide.jsonl", '{"n": 1}'.encode("utf-16"), "not UTF-8"),
        ("t.parquet", "not a table", "cannot be read as Parquet"),
        ("t.csv", "a,a\n1,2", "two columns named 'a'"),
        ("t.csv", "a,b\n1,2,3", "row 1: It has 3 cells"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        list(read_rows(saved(tmp_path / name, content)))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UserError, match="does not exist"):
        list(read_rows("mine/train.jsonl"))


def test_tool_files(tmp_path):
    tool = tool_to_openai(WEATHER)
    wrapped = {"tools": [tool]}, {"id": 1, "result": {"tools": [tool]}}, [{"functionDeclarations": [tool["function"]]}]
    for content in ([tool], [tool, tool], tool["function"], *wrapped):
        assert read_tools(saved(tmp_path / "tools.json", json.dumps(content, indent=1))) == [WEATHER]


def calling(name, schema, arguments):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    tools = [{"name": name, "parameters": {"type": "object", "properties": schema}}]
    return {"messages": [{"role": "user", "content": "Go"}, turn], "tools": tools}


DIFFERENT_SCHEMAS = [
    calling("f", {"a": {"type": "string"}}, {"a": "x"}),
    calling("g", {"b": {"type": "string", "default": None}}, {"b": "y"}),
]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_schemas_gain_no_foreign_nulls_and_keep_their_own(tmp_path, suffix):
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        write_jsonl(path, DIFFERENT_SCHEMAS)
    else:
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(DIFFERENT_SCHEMAS), path)
    read = list(read_trajectories(path))
    assert [row.tools[0].parameters for row in read] == [row["tools"][0]["parameters"] for row in DIFFERENT_SCHEMAS]
    assert [row.tool_calls[0].arguments for row in read] == [{"a": "x"}, {"b": "y"}]


MIXED_TYPES = [calling("f", {}, {"when": "noon"}), calling("f", {}, {"when": 12}), calling("f", {}, {"when": "12"})]


def test_arguments_of_different_types_keep_them(tmp_path):
    read = read_trajectories(write_jsonl(tmp_path / "rows.jsonl", MIXED_TYPES))
    assert [row.tool_calls[0].arguments["when"] for row in read] == ["noon", 12, "12"]


@pytest.mark.slow
def test_a_hub_id_goes_through_datasets(tmp_path, monkeypatch):
    import datasets

    real, asked = datasets.load_dataset, []
    path = write_jsonl(tmp_path / "rows.jsonl", MIXED_TYPES + DIFFERENT_SCHEMAS)

    def from_local_copy(name, config, split):
        asked.append((name, config, split))
        return real("json", data_files=path, split="train", cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_local_copy)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert list(read_trajectories("acme/agents:dpo:test")) == list(read_trajectories(path))
    assert asked == [("acme/agents", "dpo", "test")]
