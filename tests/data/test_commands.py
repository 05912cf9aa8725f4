import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from support.conversations import WEATHER, call, episode, tokenizer_for, write_jsonl
from tooltune.cli import main
from tooltune.data.openai_format import to_row, tool_to_openai
from tooltune.data.pairs import make_pairs
from tooltune.data.reading import read_records, read_trajectories
from tooltune.data.trajectory import Message, Trajectory


@pytest.fixture
def data(capsys):
    def run(*arguments):
        try:
            main(["data", *map(str, arguments)])
        except SystemExit as stopped:
            if stopped.code:
                raise
        return capsys.readouterr()

    return run


def conversation(*messages):
    return Trajectory([Message("user", "Go"), *messages], [WEATHER])


def test_inspect_finds_each_kind_of_problem(data, tmp_path):
    rain = Message("tool", "rain")
    rows = [
        episode(),
        replace(episode(), tools=[replace(WEATHER, name="other")]),
        episode(city=7),
        conversation(call(), Message("assistant", "Sunny, I guess.")),
        conversation(rain, Message("assistant", "Hm.")),
        episode(),
        conversation(call(), rain, call(), rain),
        episode(answer="I will try again. " * 60),
        episode(result="long " * 2000),
        {"messages": 1},
    ]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    report = json.loads(data("inspect", path, "--json", "--max-length", 1000).out)
    kinds = "unknown_tool invalid_arguments call_without_result result_without_call duplicate repeated_turn"
    expected = list(enumerate([*kinds.split(), "looping_text", "too_long", "unreadable"], 2))
    assert [(problem["row"], problem["kind"]) for problem in report["problems"]] == expected
    assert (report["rows"], report["valid"], report["tool_calls"]) == (10, 9, 9)
    assert sum(bar["rows"] for bar in report["histogram"]) == 9 and report["tree"]["ratio"] > 1
    assert "row 6: A duplicate of row 1." in data("inspect", path).out


def test_ordinary_oddities_are_not_problems(data, tmp_path):
    empty = Message("tool", "", tool_call_id="same")
    polled = [call(), Message("tool", "rain"), call(), Message("tool", "sun")]
    rows = [
        conversation(call()),
        conversation(call(id="same"), empty, call("Rome", "same"), empty),
        conversation(*polled),
    ]
    assert json.loads(data("inspect", write_jsonl(tmp_path / "rows.jsonl", rows), "--json").out)["problems"] == []


def test_inspect_without_a_model_imports_nothing_heavy(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [episode()])
    code = (
        "import atexit, sys; from tooltune.cli import main;"
        "atexit.register(lambda: print({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules)));"
        f"main(['data', 'inspect', {path!r}])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("No problems found.\nset()\n")


def test_render_shows_what_is_trained(data, tmp_path):
    model = tmp_path / "model"
    tokenizer_for("chatml").save_pretrained(model)
    path = write_jsonl(tmp_path / "rows.jsonl", [replace(episode(result="\x1b[2J"), tools=[]), episode("Rome")])
    tools = write_jsonl(tmp_path / "tools.json", [tool_to_openai(WEATHER)])
    arguments = ["render", path, "--model", model, "--dialect", "mirau", "--tools", tools]
    first, second = map(json.loads, data(*arguments, "--json").out.splitlines())
    assert (first["row"], second["row"], first["trained"][1]) == (1, 2, "It rains.<|im_end|>")
    assert WEATHER.description in first["text"] and "Oslo" in first["trained"][0]
    shown = data(*arguments, "--rows", 1).out
    assert "⟦It rains.<|im_end|>⟧" in shown and "\\x1b[2J" in shown and "Rome" not in shown
    report = json.loads(data("inspect", path, "--model", model, "--tools", tools, "--json").out)
    assert report["tree"]["tokens"] == len(first["input_ids"]) + len(second["input_ids"])


@pytest.mark.parametrize(("layout", "name"), [("openai", "o.jsonl"), ("ms-swift", "o.jsonl"), ("sharegpt", "o.json")])
def test_convert_writes_a_file_that_reads_back(data, tmp_path, layout, name):
    rows = [episode("北京"), episode(result="cut \ud83d")]
    source = write_jsonl(tmp_path / "rows.jsonl", [{"talk": to_row(row)["messages"]} for row in rows])
    data("convert", source, "-o", tmp_path / name, "--to", layout, "--columns.messages", "talk")
    assert [row.messages for row in read_trajectories(tmp_path / name)] == [row.messages for row in rows]


def test_a_failed_conversion_changes_no_file(data, tmp_path):
    source, output = write_jsonl(tmp_path / "rows.jsonl", [episode(), {"x": 1}]), tmp_path / "out.jsonl"
    output.write_text("earlier")
    with pytest.raises(SystemExit, match="row 2"):
        data("convert", source, "-o", output)
    with pytest.raises(SystemExit, match="being read"):
        data("convert", source, "-o", source, "--skip-bad-rows")
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
    assert (
        "Wrote 1 rows" in (told := data("convert", source, "-o", output, "--skip-bad-rows").err)
        and "Skipped: 1" in told
    )


def test_pairs_match_passes_with_failures_of_the_same_task(data, tmp_path):
    attempts = [("a", 1.0), ("a", 0.0), ("a", 0.0), ("a", None), ("b", 1.0), ("c", 0.0), ("c", 0.0)]
    rows = [episode(answer=str(n), task_id=task, reward=reward) for n, (task, reward) in enumerate(attempts)]
    told = data("pairs", write_jsonl(tmp_path / "rows.jsonl", rows), "-o", tmp_path / "pairs.jsonl").err
    pairs = [record.sides for record in read_records(tmp_path / "pairs.jsonl")]
    assert sorted(pairs, key=str) == [(rows[0], rows[1]), (rows[0], rows[2])]
    assert "unscored: 1" in told and "tasks without both outcomes: 2" in told
    with pytest.raises(SystemExit, match="No task has both"):
        data("pairs", write_jsonl(tmp_path / "rows.jsonl", rows[4:]), "-o", tmp_path / "none.jsonl")


def test_a_verdict_outranks_a_shaped_reward():
    def attempts(*outcomes):
        return [episode(answer=str(reward), reward=reward, metadata={"success": won}) for reward, won in outcomes]

    assert not list(make_pairs(attempts((0.2, False), (0.1, False))))
    assert not list(make_pairs(attempts((1.0, True), (0.9, True))))
    assert not list(make_pairs(attempts((1.0, True), (0.9, False)), min_margin=0.5))
    counts = Counter()
    assert len(list(make_pairs(attempts((1.0, True), (0.0, False), (0.0, False)), counts=counts))) == 1
    assert counts["duplicates"] == 1


def test_a_rolled_back_malformed_call_stays_malformed_in_its_pair(data, tmp_path):
    withdrawn = {"role": "assistant", "content": "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo'}}"}
    rollback = {"position": 1, "reason": "malformed", "message": withdrawn}
    row = to_row(episode(reward=1.0)) | {
        "success": True,
        "rewards": {},
        "stop_reason": "finished",
        "rollbacks": [rollback],
    }
    data("pairs", write_jsonl(tmp_path / "rows.jsonl", [row]), "-o", tmp_path / "pairs.jsonl", "--rollbacks")
    chosen, rejected = read_trajectories(tmp_path / "pairs.jsonl")
    assert (chosen.messages[-1], rejected.messages[-1]) == (call(), Message("assistant", withdrawn["content"]))


def test_tau_bench_gives_pairs_for_its_mixed_tasks(corpus):
    pairs = list(make_pairs(read_trajectories(corpus / "tau_bench/gpt-4o-airline.json")))
    assert len({pair.chosen.task_id for pair in pairs}) == 11
    assert all((p.chosen.reward, p.rejected.reward, p.chosen.task_id) == (1, 0, p.rejected.task_id) for p in pairs)
