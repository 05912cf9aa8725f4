import json
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from support.adding import asked_number, teach
from support.commands import run_command
from support.serving import ChatService, calling, failure, running, wait_until
from tooltune.data.errors import UserError
from tooltune.rollout.episode_files import RowWriter, episode_files, read_episodes, read_rows
from tooltune.rollout.outages import OutageWatch


@pytest.fixture(scope="module")
def served():
    service = ChatService(teach)
    with running(service.app) as url:
        yield service, url


@pytest.fixture
def teacher(served):
    served[0].answer, served[0].requests = teach, []
    return served[0]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def recipe(tmp_path, run, served):
    file = tmp_path / "teacher.yaml"
    engine = {"name": "openai", "url": served[1], "retries": 0}
    keys = {"model": "teacher", "engine": engine, "environment": "support.adding:Adding", "output_dir": str(run)}
    file.write_text(yaml.safe_dump(keys))
    return file


def played(run):
    return sorted((row["task_id"], row["sample"]) for row in read_episodes(run))


def attempts(tasks, samples=1):
    return sorted((f"train-{task}", sample) for task in range(tasks) for sample in range(samples))


def test_held_out_episodes_are_marked_and_an_environments_prints_stay_out_of_the_json(teacher, recipe, run, capsys):
    file = run.with_name("noisy.py")
    file.write_text(
        "from support.adding import Adding\n"
        "class Noisy(Adding):\n"
        "    async def score(self, *given):\n"
        "        print('Scoring')\n"
        "        return await super().score(*given)\n"
    )
    for command, folder in ((["rollout", recipe, "--split", "test"], run), (["eval", "run", recipe], run / "eval")):
        run_command(*command, "--environment", f"{file}:Noisy", "--limit", 1, "--output_dir", folder, "--json")
        shown = capsys.readouterr()
        assert json.loads(shown.out) and "Scoring" in shown.err
        assert [row["split"] for row in read_episodes(folder)] == ["test"]


def test_a_teachers_episodes_feed_sft_and_pairs_unchanged(teacher, recipe, run, capsys, monkeypatch):
    seen = set()

    def wrong_once_a_task(body):
        if body["messages"][-1]["role"] == "tool" and asked_number(body) not in seen:
            seen.add(asked_number(body))
            return {"content": "No idea."}
        return teach(body)

    teacher.answer = wrong_once_a_task
    monkeypatch.setenv("TEACHER_KEY", "sk-the-secret")
    options = ["--num_generations", 2, "--engine.think_types", "--engine.api_key_env", "TEACHER_KEY"]
    run_command("rollout", recipe, *options, "--json")
    counts = json.loads(capsys.readouterr().out)
    assert (counts["finished"], counts["successes"], counts["verified"]) == (12, 6, 6)
    assert not any(b"sk-the-secret" in file.read_bytes() for file in run.rglob("*") if file.is_file())

    (file,) = (run / "verified").iterdir()
    _, call, _, answer = next(read_rows(file))["messages"]
    assert (call["reasoning_content"], call["think_type"], answer["think_type"]) == ("I will add.", "quick", "quick")
    run_command("data", "inspect", run / "verified", "--json")
    inspected = json.loads(capsys.readouterr().out)
    assert (inspected["rows"], inspected["valid"], inspected["tool_calls"], inspected["problems"]) == (6, 6, 6, [])
    run_command("data", "pairs", run / "episodes", "-o", run.parent / "pairs.jsonl")
    assert [pair["rejected"][-1]["content"] for pair in read_rows(run.parent / "pairs.jsonl")] == ["No idea."] * 6


def test_the_manuals_teacher_recipe_runs(teacher, served, run, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/rollouts.md").read_text(encoding="utf-8")
    (recipe := tmp_path / "teacher.yaml").write_text(manual.split("```yaml")[1].split("```")[0])
    monkeypatch.setenv("TEACHER_KEY", "sk-the-secret")
    teacher.answer = lambda body: {"content": "No idea."}
    run_command("rollout", recipe, "--engine.url", served[1], "--output_dir", run, "--limit", 2)
    assert [row["success"] for row in read_episodes(run)] == [False, False]


def test_a_teacher_gets_its_turns_back_as_it_sent_them(teacher, recipe):
    teacher.answer = lambda body: teach(body) | {"signature": "signed"}
    run_command("rollout", recipe, "--limit", 1, "--engine.extra_body", "{seed: null, reasoning_effort: low}")
    _, body = teacher.requests[-1]
    assert body["messages"][1]["signature"] == "signed"
    assert (body["reasoning_effort"], "seed" in body) == ("low", False)


def test_a_malformed_call_is_answered_and_never_becomes_sft_data(teacher, recipe, run):
    teacher.answer = lambda body: calling("add", '{"a": 0, "b') if len(body["messages"]) == 1 else teach(body)
    run_command("rollout", recipe, "--limit", 1)
    (row,) = read_episodes(run)
    assert (row["success"], row["malformed_calls"]) == (True, 1)
    assert "valid JSON" in row["messages"][2]["content"]
    assert not list(run.glob("verified/*"))


@pytest.mark.parametrize(
    ("answer", "stop_reason"),
    [
        ({"content": "It is", "finish_reason": "length"}, "truncated"),
        (failure(400, "This model's maximum context length is 8 tokens."), "context_limit"),
    ],
)
def test_running_out_of_room_is_the_models_failure(teacher, recipe, run, answer, stop_reason):
    teacher.answer = lambda body: answer
    run_command("rollout", recipe, "--limit", 1)
    assert [(row["stop_reason"], row["reward"]) for row in read_episodes(run)] == [(stop_reason, 0)]


def test_outages_are_not_scored_and_a_restart_plays_only_them(teacher, recipe, run):
    teacher.answer = lambda body: failure(503, "Busy.") if asked_number(body) == 4 else teach(body)
    with pytest.raises(SystemExit, match="1 episodes were lost"):
        run_command("rollout", recipe)
    assert ("train-4", 0) not in played(run)
    teacher.answer, teacher.requests = teach, []
    run_command("rollout", recipe, "--concurrency", 2)
    assert played(run) == attempts(6)
    assert {asked_number(body) for _, body in teacher.requests} == {4}


def test_a_dead_service_stops_the_job_and_finished_episodes_stay(teacher, recipe, run):
    teacher.answer = lambda body: failure(503, "Down.") if asked_number(body) >= 10 else teach(body)
    with pytest.raises(SystemExit, match=r"above max_outage_rate.*Down"):
        run_command("rollout", recipe, "--environment.options.count", 500, "--concurrency", 4)
    assert played(run) == attempts(10)
    assert len(teacher.requests) < 40


def test_a_dead_replica_costs_no_episode(teacher, served, recipe, run):
    with running(ChatService(lambda body: failure(503, "Down.")).app) as dead:
        run_command("rollout", recipe, "--engine.url", json.dumps([dead, served[1]]))
    assert played(run) == attempts(6)


@pytest.mark.parametrize("mended", [{"expected_state": {"on": False}}, {"files": {"notes.txt": "New."}}])
def test_a_restart_is_refused_once_a_tasks_checks_or_files_have_changed(teacher, recipe, tmp_path, mended):
    task = {"prompt": "Switch it.", "expected_state": {"on": True}, "files": {"notes.txt": "Old."}}
    environment = {"tasks": str(tmp_path / "tasks.jsonl"), "rewards": ["final_state"], "sandbox": "monty"}
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"environment": environment}))
    teacher.answer = lambda body: {"content": "Done."}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    run_command("rollout", recipe)
    run_command("rollout", recipe)
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task | mended))
    with pytest.raises(SystemExit, match="other settings: tasks was"):
        run_command("rollout", recipe)


def test_a_long_healthy_past_does_not_hide_a_dead_service():
    watch = OutageWatch(0.2, at_once=8)
    for number in range(10_000):
        watch.record("Busy." if number % 10 == 0 else None)
        watch.check()
    for _ in range(41):
        watch.record("Down.")
    with pytest.raises(UserError, match="Down"):
        watch.check()


def test_shards_cover_every_task_once_and_cannot_be_shared(teacher, recipe, run):
    for index in range(4):
        run_command("rollout", recipe, "--shard", f"{index}/4", "--num_generations", 2)
    assert (played(run), len(episode_files(run))) == (attempts(6, 2), 4)
    with FileLock(run / ".shard-1-of-4.lock"), pytest.raises(SystemExit, match="Another job"):
        run_command("rollout", recipe, "--shard", "1/4", "--num_generations", 2)
    with pytest.raises(SystemExit, match="counts from zero"):
        run_command("rollout", recipe, "--shard", "4/4")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--temperature", 0.5], "temperature was 1.0 and is now 0.5"),
        (["--engine.model", "other"], "engine.model"),
        (["--split", "test"], "tasks was"),
        (["--shard", "0/2"], "shards was 1"),
    ],
)
def test_a_restart_with_other_settings_is_refused(teacher, recipe, run, change, named):
    run_command("rollout", recipe)
    before = {file: file.read_bytes() for file in [*episode_files(run), run / "recipe.yaml"]}
    with pytest.raises(SystemExit, match=named):
        run_command("rollout", recipe, *change)
    assert before == {file: file.read_bytes() for file in [*episode_files(run), run / "recipe.yaml"]}


def test_retrained_weights_under_the_same_path_are_other_settings(teacher, recipe, tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(b"old")
    run_command("rollout", recipe, "--model", tmp_path)
    weights.write_bytes(b"new")
    with pytest.raises(SystemExit, match="weights was"):
        run_command("rollout", recipe, "--model", tmp_path)


def test_a_start_that_failed_at_once_does_not_bind_the_folder(teacher, recipe, run):
    teacher.answer = lambda body: teach(body) if body["model"] == "teacher" else failure(404, "No such model.")
    with pytest.raises(SystemExit, match="the model 'typo'"):
        run_command("rollout", recipe, "--model", "typo")
    run_command("rollout", recipe)
    assert played(run) == attempts(6)


def test_a_training_recipe_leaves_its_run_folder_alone(teacher, served, run, tmp_path):
    keys = {"stage": "grpo", "model": "m", "environment": "support.adding:Adding", "output_dir": str(run)}
    (recipe := tmp_path / "grpo.yaml").write_text(yaml.safe_dump(keys))
    run.mkdir()
    (run / "metrics.jsonl").write_text("{}\n")
    options = ["--engine.name", "openai", "--engine.url", served[1], "--limit", 1]
    run_command("rollout", recipe, *options)
    assert played(tmp_path / "run-rollout") == attempts(1, 8)
    with pytest.raises(SystemExit, match="holds a training run"):
        run_command("rollout", recipe, *options, "--output_dir", run)
    assert [file.name for file in run.iterdir()] == ["metrics.jsonl"]


def test_the_command_line_can_complete_a_recipes_engine(teacher, served, run, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text("model: m\nengine: openai\nenvironment: support.adding:Adding\n")
    run_command("rollout", recipe, "--engine.url", served[1], "--output_dir", run)
    assert played(run) == attempts(6)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_job_goes_on_where_it_was(teacher, recipe, run, stop):
    requests = count()
    patient = failure(503, "Wait.")
    patient.headers["retry-after-ms"] = "50000"
    teacher.answer = lambda body: teach(body) if next(requests) < 7 else patient
    code = "import signal, tooltune.cli; signal.signal(signal.SIGINT, signal.default_int_handler); tooltune.cli.main()"
    command = [sys.executable, "-c", code, "rollout", recipe, "--concurrency", "1", "--engine.retries", "20"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as job:
        wait_until(lambda: len(teacher.requests) == 8)
        job.send_signal(stop)
    assert job.returncode == (130 if stop == signal.SIGINT else -stop)
    assert played(run) == attempts(3)
    with episode_files(run)[0].open("ab") as file:
        file.write('{"task_id": "train-3", "torn": "é'.encode()[:-1])
    teacher.answer, teacher.requests = teach, []
    run_command("rollout", recipe)
    assert (played(run), len(teacher.requests)) == (attempts(6), 6)


def test_rows_survive_any_cut_of_their_file(tmp_path):
    rows, file = [{"text": "é\u2028\ud83d"}, {"text": "two"}], tmp_path / "rows.jsonl"
    with RowWriter(file) as writer:
        for row in rows:
            writer.write(row)
    whole = file.read_bytes()
    for length in range(len(whole) + 1):
        file.write_bytes(whole[:length])
        kept = rows[: whole[:length].count(b"}")]
        assert list(read_rows(file)) == kept
        with RowWriter(file) as writer:
            writer.write({"new": 1})
        assert list(read_rows(file)) == [*kept, {"new": 1}]
    file.write_bytes(b"damaged\n" + whole)
    with pytest.raises(UserError, match="line 1"):
        list(read_rows(file))
