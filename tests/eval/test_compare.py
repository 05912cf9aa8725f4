import re

import pytest

from support.evaluation import eval_json, eval_text, score, write_lines

MARKUP = "<script>alert(1)</script> {{ 7 * 7 }} [bold]"


@pytest.fixture
def scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, right, tasks=range(20), benchmark="simpleqa", asked="Count to", attempts=1):
        data = write_lines(tmp_path / "data.jsonl", [{"id": n, "question": f"{asked} {n}", "answer": n} for n in tasks])
        lines = [{"id": n, "prediction": n if n in right else MARKUP} for n in tasks] * attempts
        score(tmp_path, benchmark, data, lines, "--output-dir", tmp_path / name / "eval")
        return tmp_path / name / "eval"

    return write


def test_runs_are_compared_task_by_task(scored):
    result = eval_json("compare", scored("base", {0, 1}), scored("sft", range(1, 11)), scored("grpo", range(1, 12)))
    assert [(run["label"], run["accuracy"]) for run in result["runs"]] == [("base", 0.1), ("sft", 0.5), ("grpo", 0.55)]
    first, second, whole = result["changes"]
    assert (len(first["gained"]), first["lost"], first["difference"]) == (9, ["0"], 0.4)
    assert (first["p_value"], first["verdict"]) == (22 / 1024, "better")
    assert (second["gained"], second["verdict"]) == (["11"], "no clear change")
    assert (whole["before"], whole["after"]) == ("base", "grpo")


def test_the_report_is_one_file_that_shows_a_models_text_as_text(scored, tmp_path):
    printed = eval_text(
        "compare", scored("a", {0}, attempts=4), scored("b", {1}, attempts=2), "--labels", "[red]old", "new"
    )
    assert "[red]old → new lost: 0" in printed
    assert "pass^4" in printed
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}" in page
    assert "<polyline" in page
    assert not re.search(r"<script|<link|src=|href=|url\(", page)


def test_only_common_tasks_are_paired(scored):
    result = eval_json("compare", scored("all", range(10, 20)), scored("some", (), tasks=range(10)))
    assert (result["changes"][0]["tasks"], result["changes"][0]["difference"]) == (10, 0)
    assert "different tasks" in result["notes"][0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"benchmark": "frames"}, "the benchmark of one"),
        ({"asked": "Say"}, "different data"),
        ({"tasks": [99]}, "in common"),
    ],
)
def test_runs_on_different_things_are_refused(scored, other, message):
    with pytest.raises(SystemExit, match=message):
        eval_json("compare", scored("a", {0}), scored("b", {0}, **other))


def test_scoring_never_overwrites_a_folder(scored):
    scored("a", {0})
    with pytest.raises(SystemExit, match="is not empty"):
        scored("a", {1})


def test_overlap_sees_through_case_punctuation_and_a_changed_number(tmp_path):
    story = (
        "A baker makes {} rolls each morning and sells all but a few of them before noon. How many are left at the end?"
    )
    asked = [
        story.format(40),
        "瑞士的首都是哪一座城市？",
        "Who wrote it?",
        "Which river runs through the old town of Bern?",
    ]
    trained = [
        f"Solve: {story.format(55).upper()}",
        "请问瑞士的首都是哪一座城市",
        "who wrote it",
        "Which river runs dry in summer?",
    ]
    data = write_lines(tmp_path / "held.jsonl", [{"messages": [{"role": "user", "content": text}]} for text in asked])
    training = write_lines(tmp_path / "train.jsonl", [{"conversations": [{"value": text}]} for text in trained])
    found = eval_json("overlap", training, "--data", data)["overlaps"]
    assert {one["task_id"]: one["row"] for one in found} == {"0": 1, "1": 2, "2": 3}
    assert "3 of 4 evaluation tasks" in eval_text("overlap", training, "--data", data)
