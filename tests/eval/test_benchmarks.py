"""The loaders, on made-up rows with each data set's documented columns."""

import base64
import hashlib
from pathlib import Path

import pytest

from support.evaluation import eval_json, eval_text, read_lines, score, write_lines
from tooltune.data.errors import UserError
from tooltune.eval.benchmark import BenchmarkOptions
from tooltune.eval.catalogue import BUILT_IN, open_benchmark
from tooltune.eval.questions import Questions

QUESTION, ANSWER, CANARY = "哪座城市 lies on the Aare? " * 3, "Bern", "a canary"
DECLARED = [name for name, declared in BUILT_IN.items() if isinstance(declared, Questions)]
DIGEST = hashlib.sha256(CANARY.encode()).digest()
UNGRADED = ("gaia-test", "futurex")
JUDGE_PROMPTS = {"judge_system_prompt": "Grade.", "judge_prompt_template": "{response}"}


def hidden(text, key=DIGEST):
    return base64.b64encode(bytes(byte ^ key[place % len(key)] for place, byte in enumerate(text.encode()))).decode()


GAIA = {"task_id": "x", "Question": QUESTION, "Level": 1, "Final answer": ANSWER, "file_name": "", "file_path": ""}
ROWS = {
    "gaia-validation": GAIA,
    "gaia-test": GAIA | {"Final answer": "?"},
    "hle": {"id": "x", "question": QUESTION, "answer": ANSWER, "image": ""},
    "hle-text": {"id": "x", "Question": QUESTION, "answer": ANSWER},
    "browsecomp": {"problem": hidden(QUESTION), "answer": hidden(ANSWER), "canary": CANARY},
    "browsecomp-zh": {
        "Question": hidden(QUESTION),
        "Answer": hidden(ANSWER),
        "Topic": hidden("地理"),
        "canary": CANARY,
    },
    "xbench-deepsearch": {
        "id": 7,
        "prompt": hidden(QUESTION, CANARY.encode()),
        "answer": hidden(ANSWER, CANARY.encode()),
        "canary": CANARY,
    },
    "webwalkerqa": {"question": QUESTION, "answer": ANSWER},
    "frames": {"Unnamed: 0": 7, "Prompt": QUESTION, "Answer": ANSWER},
    "simpleqa": {"metadata": "{'topic': 'Geography'}", "problem": QUESTION, "answer": ANSWER},
    "finsearchcomp": {"prompt_id": "x", "prompt": QUESTION, "response_reference": None, "ground_truth": ANSWER}
    | JUDGE_PROMPTS,
    "futurex": {"id": "x", "prompt": QUESTION, "level": 1, "end_time": "2030-01-01"},
    "futurex-past": {"id": "x", "prompt": QUESTION, "level": 1, "ground_truth": ANSWER},
    "gsm8k": {"question": QUESTION, "answer": f"Some work.\n#### {ANSWER}"},
}


def tasks_of(name, data):
    return open_benchmark(name, BenchmarkOptions(str(data))).tasks("test")


@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.parametrize("standardized", [False, True])
def test_each_benchmark_reads_its_own_columns_and_miroflows(tmp_path, name, standardized):
    row = ROWS[name]
    task_id = str(next((row[key] for key in ("id", "task_id", "prompt_id", "Unnamed: 0") if key in row), 0))
    if standardized:
        metadata = {"canary": CANARY} | JUDGE_PROMPTS
        row = {
            "task_id": task_id,
            "task_question": QUESTION,
            "ground_truth": ANSWER,
            "file_path": None,
            "metadata": metadata,
        }
    (task,) = tasks_of(name, write_lines(tmp_path / "data.jsonl", [row]))
    assert (task.id, task.answer) == (task_id, None if name in UNGRADED else ANSWER)
    assert task.prompt.startswith(QUESTION.strip())
    assert ANSWER not in task.prompt


def test_a_benchmark_loads_from_a_hub_repository(tmp_path, monkeypatch):
    import datasets

    asked = []

    def load_dataset(name, config, split):
        asked.append((name, config, split))
        return datasets.Dataset.from_list([GAIA])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    (task,) = open_benchmark("gaia-validation", BenchmarkOptions()).tasks("test")
    assert (asked, task.answer) == ([("gaia-benchmark/GAIA", "2023_all", "validation")], ANSWER)


def test_hle_images_are_attachments_and_the_text_set_has_none(tmp_path):
    pictured = ROWS["hle"] | {"id": "y", "image": "data:image/jpeg;base64," + base64.b64encode(b"pixels").decode()}
    data = write_lines(tmp_path / "hle.jsonl", [ROWS["hle"], pictured])
    image = tasks_of("hle", data)[1].data["attachment"]
    assert (image.name, image.read()) == ("image.jpeg", b"pixels")
    assert [task.id for task in tasks_of("hle-text", data)] == ["x"]


def test_attachments_come_only_from_the_datas_folder(tmp_path):
    paths = ["2023/validation/a.txt", "C:\\data\\a.txt", "../private.txt", str(tmp_path / "private.txt")]
    data = write_lines(
        tmp_path / "gaia" / "metadata.jsonl", [GAIA | {"task_id": path, "file_path": path} for path in paths]
    )
    (tmp_path / "gaia" / "a.txt").write_text("attached")
    (tmp_path / "private.txt").write_text("private")
    attachments = [task.data["attachment"] for task in tasks_of("gaia-validation", data)]
    assert [attachment.read() for attachment in attachments[:2]] == [b"attached"] * 2
    for attachment in attachments[2:]:
        with pytest.raises(UserError, match=r"private\.txt is not in"):
            attachment.read()


def test_finsearchcomp_leaves_live_prices_ungraded_and_tells_repeated_ids_apart(tmp_path):
    rows = [ROWS["finsearchcomp"] | {"prompt_id": id} for id in ("(T1)a", "(T2)b", "(T2)b")]
    tasks = tasks_of("finsearchcomp", write_lines(tmp_path / "data.jsonl", rows))
    assert [(task.id, task.answer) for task in tasks] == [("(T1)a", None), ("(T2)b", ANSWER), ("(T2)b#2", ANSWER)]


@pytest.mark.parametrize(
    ("name", "keys"), [("gaia-test", ("task_id", "model_answer")), ("futurex", ("id", "prediction"))]
)
def test_private_answers_give_a_submission_by_majority_and_no_score(tmp_path, name, keys):
    data = write_lines(tmp_path / "data.jsonl", [ROWS[name]])
    lines = [{"id": "x", "prediction": text} for text in ("", "", "", "Oslo", "\\boxed{\\text{Bern}}", "bern", "?")]
    result = score(tmp_path, name, data, lines, "--output-dir", tmp_path / "out")
    assert (result["accuracy"], result["not_graded"], result["outages"]) == (None, 7, 0)
    assert read_lines(tmp_path / "out" / "submission.jsonl") == [dict(zip(keys, ("x", "Bern"), strict=True))]


def test_futurex_weighs_its_levels(tmp_path):
    rows = [ROWS["futurex-past"], {"id": "y", "prompt": "How many?", "level": 4, "ground_truth": "[100]"}]
    result = score(tmp_path, "futurex-past", write_lines(tmp_path / "data.jsonl", rows), {"x": "Bern", "y": "102.5"})
    assert result["metrics"] == {"weighted_score": pytest.approx((1 + 4 * 0.75) / 5)}
    assert {name: group["accuracy"] for name, group in result["groups"].items()} == {"level 1": 1, "level 4": 0}


def test_ids_and_levels_that_a_table_made_floats_are_whole_numbers(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [{"id": 7.0, "prompt": "Who?", "ground_truth": "A", "level": 2.0}])
    assert score(tmp_path, "futurex-past", data, {7.0: "A"})["metrics"] == {"weighted_score": 1}


def test_a_task_without_a_prediction_is_wrong_unless_skipped(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [ROWS["simpleqa"]] * 4)
    result = score(tmp_path, "simpleqa", data, {0: "I searched.\n**Final answer:** Bern"})
    assert (result["total"], result["accuracy"], result["failures"]) == (4, 0.25, {"no_prediction": 3})
    assert score(tmp_path, "simpleqa", data, {0: "Bern"}, "--skip-missing")["accuracy"] == 1
    printed = eval_text("score", "--benchmark", "simpleqa", "--data", data, "--predictions", tmp_path / "given.jsonl")
    assert all(part in printed for part in ("Scorer: strict", "25.0% (4.6% to 69.9%)", "3 tasks have no prediction"))


@pytest.mark.parametrize(
    ("name", "rows", "line", "message"),
    [
        ("hle", [ROWS["hle"]], {"id": "z", "prediction": ""}, "row 1: No task has the id 'z'"),
        ("hle", [ROWS["hle"]], {"id": "x", "answer": ""}, "either `prediction` or `tool_calls`"),
        ("hle", [ROWS["hle"]] * 2, {}, "2 tasks with the id 'x'"),
        ("hle", [ROWS["hle"] | {"answer": None}], {}, "row 1: Its 'answer' is empty"),
        ("hle", [ROWS["futurex"]], {}, "no column 'question'. Its columns are: id, prompt"),
        ("hle", [], {}, "holds no tasks"),
        ("browsecomp", [ROWS["browsecomp"] | {"canary": "another"}], {}, "cannot be decrypted"),
        ("finsearchcomp", [ROWS["finsearchcomp"]], {"id": "x", "prediction": ""}, "Only a judge"),
        ("bfcl", [{"id": "simple_0"}], {}, "possible_answer/data.jsonl, which does not exist"),
        ("bfcl", [{"id": "simple_java_0"}], {}, "none of BFCL's categories"),
        ("bfcl", [{"id": "irrelevance_0"}], {}, "not in BFCL's layout"),
        ("gsm9k", [], {}, "Did you mean 'gsm8k'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, name, rows, line, message):
    with pytest.raises(SystemExit, match=message):
        score(tmp_path, name, write_lines(tmp_path / "data.jsonl", rows), [line])


def test_the_manuals_own_benchmark(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "evaluation.md").read_text(encoding="utf-8")
    (tmp_path / "capitals.py").write_text(manual.partition("```python")[2].partition("```")[0])
    data = tmp_path / "capitals.csv"
    data.write_text("Country,Capital,Continent\nPeru,Lima,America\nSwitzerland,Bern,Europe\n")
    result = score(tmp_path, f"{tmp_path}/capitals.py:CAPITALS", data, {0: "Lima", 1: "Zurich"})
    assert {name: group["accuracy"] for name, group in result["groups"].items()} == {"America": 1, "Europe": 0}


@pytest.mark.parametrize("separator", ",;\t")
def test_questions_and_predictions_as_a_spreadsheet_saves_them(tmp_path, separator):
    files = {
        "data": "Problem|Answer\r\nPeru?|Lima\r\nChad?|N'Djamena\r\n",
        "predictions": "ID|Prediction\r\n0|Lima\r\n1|Rome",
    }
    options = []
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_bytes(text.replace("|", separator).encode("utf-8-sig"))
        options += [f"--{name}", tmp_path / f"{name}.csv"]
    result = eval_json("score", "--benchmark", "simpleqa", *options)
    assert (result["total"], result["correct"]) == (2, 1)
