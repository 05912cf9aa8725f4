import json

import pytest
import yaml

from support.adding import asked_number, teach
from support.evaluation import eval_json, read_lines, write_lines
from support.serving import calling, failure
from tooltune.data.reading import read_trajectories
from tooltune.rollout.episode_files import read_episodes

ADDING = ("--environment", "support.adding:Adding")
HYPOT = {
    "name": "math.hypot",
    "parameters": {"type": "dict", "properties": {"x": {"type": "float"}}, "required": ["x"]},
}


@pytest.fixture
def service(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server[0].requests.clear()
    server[0].answer = teach
    return server[0]


@pytest.fixture
def run(server, service):
    endpoint = ("--model", "m", "--engine.name", "openai", "--engine.url", server[1], "--engine.retries", 0)
    return lambda *arguments: eval_json("run", *arguments, *endpoint)


@pytest.fixture
def bfcl(tmp_path):
    ids = [f"simple_python_{number}" for number in range(5)]
    keys = [{"id": id, "ground_truth": [{"math.hypot": {"x": [3.0]}}]} for id in ids]
    write_lines(tmp_path / "possible_answer" / "BFCL_v4_simple_python.json", keys)
    rows = [{"id": id, "question": [[{"role": "user", "content": f"Task {id}"}]], "function": [HYPOT]} for id in ids]
    return ("--benchmark", "bfcl", "--data", write_lines(tmp_path / "BFCL_v4_simple_python.json", rows))


def test_an_outage_is_not_wrong_and_only_it_is_played_again(run, service, tmp_path):
    service.answer = lambda body: failure(503, "Down.") if asked_number(body) == 2 else teach(body)
    first = run(*ADDING, "--output-dir", "out")
    assert (first["total"], first["correct"], first["outages"], first["accuracy"]) == (6, 5, 1, 1)
    assert (first["means"]["turns"], first["means"]["completion_tokens"]) == (2, 10)
    assert {body["temperature"] for _, body in service.requests} == {0}

    service.requests.clear()
    service.answer = teach
    second = run(*ADDING, "--output_dir", "out")
    assert (second["total"], second["correct"], second["outages"]) == (6, 6, 0)
    assert {asked_number(body) for _, body in service.requests} == {2}
    assert json.loads((tmp_path / "out" / "summary.json").read_bytes()) == second
    assert [trajectory.reward for trajectory in read_trajectories("out")] == [1] * 6


def test_the_outages_of_a_start_that_kept_nothing_do_not_count_in_the_next(run, service):
    service.answer = lambda body: failure(503, "Down.")
    with pytest.raises(SystemExit, match="max_outage_rate"):
        run(*ADDING, "--output-dir", "out")
    service.answer = teach
    result = run(*ADDING, "--output-dir", "out", "--limit", 2)
    assert (result["total"], result["outages"]) == (2, 0)


def test_a_subset_depends_on_its_own_seed_alone(run, tmp_path):
    def played(folder, *more):
        run(*ADDING, "--environment.options.count", 50, "--output-dir", folder, *more)
        return {row["task_id"] for row in read_episodes(tmp_path / folder)}

    assert (
        played("a", "--limit", 3)
        < played("b", "--limit", 5, "--seed", 7)
        != played("c", "--limit", 5, "--subset-seed", 1)
    )
    with pytest.raises(SystemExit, match="other settings"):
        played("a", "--limit", 4)


def test_a_training_recipe_gives_its_agent_and_not_its_sampling(run, service, tmp_path):
    recipe = {"stage": "grpo", "model": "m", "environment": ADDING[1], "agent": {"system_prompt": "Be brief."}}
    (tmp_path / "grpo.yaml").write_text(yaml.safe_dump(recipe | {"num_generations": 8, "output_dir": "trained"}))
    assert run("grpo.yaml")["total"] == 6
    assert service.requests[0][1]["messages"][0]["content"] == "Be brief."
    assert not (tmp_path / "trained").exists()
    repeated = run("grpo.yaml", "--num_generations", 2, "--output-dir", "twice")
    assert (repeated["temperature"], repeated["pass_all_k"]) == (1, {"1": 1, "2": 1})


def test_bfcl_takes_one_turn_and_names_each_failure(run, service, bfcl, tmp_path):
    turns = [
        calling("math_hypot", {"x": 3}),
        calling("math_hypot", {"x": 4}),
        calling("math_hypot", '{"x": '),
        calling("hypotenuse", {"x": 3}),
        {"content": "It is 3."},
    ]
    service.answer = lambda body: dict(turns[asked_number(body)])
    result = run(*bfcl, "--agent.rollback", "true")
    assert result["correct"] == 1
    assert result["failures"] == dict.fromkeys(["wrong_arguments", "malformed_call", "unknown_tool", "no_call"], 1)
    assert len(service.requests) == 5
    assert service.requests[0][1]["tools"][0]["function"]["parameters"]["properties"]["x"]["type"] == "number"
    predictions = tmp_path / "runs" / "eval" / "bfcl" / "m" / "predictions.jsonl"
    assert eval_json("score", *bfcl, "--predictions", predictions, "--underscore-names")["correct"] == 1


def test_next_call_shows_the_history_and_hides_the_call(run, service, tmp_path):
    messages = [{"role": "user", "content": "Add 1 and 3, twice."}]
    for a in (1, 4):
        messages += [{"role": "assistant"} | calling("add", {"a": a, "b": 3}), {"role": "tool", "content": str(a + 3)}]
    data = write_lines(tmp_path / "held.jsonl", [{"messages": messages, "tools": [{"name": "add"}]}])
    service.answer = lambda _: calling("add", {"b": 3, "a": 4})
    result = run("--benchmark", "next-call", "--data", data, "--output-dir", "out")
    assert sorted(len(body["messages"]) for _, body in service.requests) == [1, 3]
    assert {row["task_id"]: row["success"] for row in read_episodes(tmp_path / "out")} == {"0:1": False, "0:3": True}
    assert result["means"]["turns"] == 1


def run_python(code):
    def answer(body):
        last = body["messages"][-1]
        return (
            {"content": f"\\boxed{{{last['content']}}}"}
            if last["role"] == "tool"
            else calling("python", {"code": code})
        )

    return answer


def test_gsm8k_runs_python_in_the_named_sandbox(run, service, tmp_path):
    data = write_lines(tmp_path / "gsm8k.jsonl", [{"question": "Six dozen?", "answer": "6 * 12\n#### 72"}])
    service.answer = run_python("print(6 * 12)")
    with pytest.raises(SystemExit, match="choose a --sandbox"):
        run("--benchmark", "gsm8k", "--data", data)
    assert run("--benchmark", "gsm8k", "--data", data, "--sandbox", "monty")["accuracy"] == 1


def test_gaia_attachments_reach_the_sandbox_and_the_answer_the_submission(run, service, tmp_path):
    (tmp_path / "note.txt").write_text("Bern")
    data = write_lines(tmp_path / "gaia.jsonl", [{"task_id": "x", "Question": "Which city?", "file_name": "note.txt"}])
    service.answer = run_python("from pathlib import Path\nprint(Path('note.txt').read_text())")
    gaia = ("--benchmark", "gaia-test", "--data", data, "--output-dir", "out")
    with pytest.raises(SystemExit, match="1 tasks have attached files"):
        run(*gaia)
    assert run(*gaia, "--sandbox", "monty", "--environment.tools", "[python]")["accuracy"] is None
    assert read_lines(tmp_path / "out" / "submission.jsonl") == [{"task_id": "x", "model_answer": "Bern"}]


def test_a_judged_run_keeps_the_key_out_of_its_folder(run, server, service, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-hush")
    data = write_lines(tmp_path / "hle.jsonl", [{"id": "x", "question": "Which city?", "answer": "Bern"}])
    service.answer = lambda body: {"content": "CORRECT" if body["model"] == "arbiter" else "The Swiss capital"}
    hle = ("--benchmark", "hle", "--data", data, "--output-dir", "out")
    result = run(*hle, "--judge-url", server[1], "--judge-model", "arbiter", "--judge-key-env", "JUDGE_KEY")
    assert (result["accuracy"], service.requests[-1][0]["authorization"]) == (1, "Bearer sk-hush")
    assert not any(b"sk-hush" in file.read_bytes() for file in (tmp_path / "out").rglob("*.json*"))
    with pytest.raises(SystemExit, match="scorer was"):
        run(*hle)


@pytest.mark.slow
def test_a_trained_run_beats_its_base_on_the_calls_it_learnt(tiny_model, tmp_path, monkeypatch):
    from tooltune.cli import main

    monkeypatch.chdir(tmp_path)
    turns = [[{"role": "user", "content": f"Stop {n}"}, {"role": "assistant"} | calling("stop", {})] for n in range(8)]
    data = write_lines(tmp_path / "calls.jsonl", [{"messages": turn, "tools": [{"name": "stop"}]} for turn in turns])
    recipe = {"stage": "sft", "model": tiny_model(), "dialect": "mirau", "dataset": str(data), "output_dir": "sft"}
    recipe |= {"max_steps": 80, "learning_rate": 0.01, "dtype": "float32", "lora": {"modules_to_save": ["lm_head"]}}
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(recipe))
    try:
        main(["train", "sft.yaml"])
    except SystemExit as ended:
        assert not ended.code
    held_out = ("--benchmark", "next-call", "--data", data, "--max_completion_length", 100)
    eval_json("run", "sft", *held_out, "--adapter", "null", "--output-dir", "before")
    eval_json("run", "sft", *held_out, "--output-dir", "after")
    (change,) = eval_json("compare", "before", "after")["changes"]
    assert (change["difference"], change["verdict"]) == (1, "better")
