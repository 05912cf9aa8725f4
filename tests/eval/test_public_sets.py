import csv
import json

import pytest

from support.bfcl_calls import reference_calls
from support.evaluation import eval_json, read_lines, score
from tooltune.eval.benchmark import BenchmarkOptions
from tooltune.eval.catalogue import open_benchmark


def tasks_of(benchmark, data):
    return open_benchmark(benchmark, BenchmarkOptions(str(data))).tasks("test")


@pytest.mark.parametrize(("category", "size"), [("simple_python", 400), ("multiple", 200), ("parallel", 200)])
def test_bfcl_references_score_all_and_corrupted_calls_none(corpus, tmp_path, category, size):
    data = corpus / "bfcl" / f"BFCL_v4_{category}.json"
    right = [{"id": task.id, "tool_calls": reference_calls(task)[::-1]} for task in tasks_of("bfcl", data)]
    result = score(tmp_path, "bfcl", data, right)
    assert (result["total"], result["correct"], result["accuracy"]) == (size, size, 1)

    for line in right:
        arguments = line["tool_calls"][0]["arguments"]
        arguments[next(iter(arguments), "invented")] = "corrupted"
    result = score(tmp_path, "bfcl", data, right)
    assert (result["accuracy"], result["failures"]) == (0, {"wrong_arguments": size})


def test_bfcl_irrelevance_wants_no_call(corpus, tmp_path):
    data = corpus / "bfcl" / "BFCL_v4_irrelevance.json"
    tasks = tasks_of("bfcl", data)
    assert score(tmp_path, "bfcl", data, [{"id": task.id, "tool_calls": []} for task in tasks])["correct"] == 240
    eager = [{"id": task.id, "tool_calls": [{"name": task.data["tools"][0].name, "arguments": {}}]} for task in tasks]
    assert score(tmp_path, "bfcl", data, eager)["correct"] == 0


@pytest.mark.parametrize(
    "form", ["{final}", "{solution}", "So 3 + 4 gives \\boxed{{\\${final}}}.", "The answer is {final}."]
)
def test_gsm8k_references_score_all_and_neighbouring_numbers_none(corpus, tmp_path, form):
    data = corpus / "gsm8k" / "test.jsonl"
    solutions = [row["answer"].rpartition("#### ") for row in read_lines(data)]

    def written(change):
        finals = [(work + mark, change(final)) for work, mark, final in solutions]
        return {id: form.format(final=final, solution=work + final) for id, (work, final) in enumerate(finals)}

    assert score(tmp_path, "gsm8k", data, written(str))["correct"] == 1000
    assert score(tmp_path, "gsm8k", data, written(lambda final: str(int(final.replace(",", "")) + 1)))["correct"] == 0


@pytest.mark.parametrize(
    ("benchmark", "file"), [("simpleqa", "simple_qa_test_set.csv"), ("frames", "frames_test_set.csv")]
)
def test_answer_references_score_all_and_corrupted_ones_none(corpus, tmp_path, benchmark, file):
    data = corpus / "qa" / file
    with data.open(encoding="utf-8", newline="") as stream:
        answers = dict(enumerate(row["true_answer"] for row in csv.DictReader(stream)))
    for form in ("{}", "I looked it up.\n\\boxed{{{}}}"):
        result = score(tmp_path, benchmark, data, {id: form.format(answer) for id, answer in answers.items()})
        assert (result["correct"], result["accuracy"]) == (len(answers), 1)
    assert result["scorer"].startswith("strict")
    assert score(tmp_path, benchmark, data, {id: f"1{answer}7" for id, answer in answers.items()})["correct"] == 0


def test_next_call_has_a_task_for_each_calling_turn_of_real_conversations(corpus, tmp_path):
    data, tools = corpus / "tau_bench" / "gpt-4o-airline.json", corpus / "tau_bench" / "airline_tools.json"
    lines = [
        {"id": f"{row}:{turn}", "tool_calls": message["tool_calls"]}
        for row, given in enumerate(json.loads(data.read_bytes()))
        for turn, message in enumerate(given["traj"])
        if message.get("tool_calls")
    ]
    lines[0]["tool_calls"] = []
    result = score(tmp_path, "next-call", data, lines, "--tools", tools)
    assert (result["total"], result["correct"], result["failures"]) == (621, 620, {"no_call": 1})


def test_gsm8k_overlaps_itself_and_not_its_training_split(corpus):
    evaluation = ("--benchmark", "gsm8k", "--data", corpus / "gsm8k" / "test.jsonl")
    assert eval_json("overlap", corpus / "gsm8k" / "test.jsonl", *evaluation)["overlapping"] == 1000
    assert eval_json("overlap", corpus / "gsm8k" / "train.jsonl", *evaluation)["overlapping"] == 0
