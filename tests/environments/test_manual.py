"""The examples of the manual, as they are printed."""

import json
import re
from pathlib import Path

import pytest
import yaml

from support.commands import run_command
from support.environments import build, call, completion, endpoint, play, play_each, results, serve, write_rows
from tooltune.rollout.environment import Task
from tooltune.rollout.episode_files import read_episodes

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def blocks(page):
    return [yaml.safe_load(text)["environment"] for text in examples(page, "yaml")]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page, file in (("environments.md", "thermostat.py"), ("rewards.md", "grading.py"), ("tools.md", "orders.py")):
        Path(file).write_text(examples(page, "python")[0])
    Path("tasks.jsonl").write_text(examples("environments.md", "json")[0])


@pytest.mark.parametrize("page", ["environments.md", "rewards.md", "tools.md"])
def test_every_block_is_valid(page):
    assert all(map(build, blocks(page)))


def test_the_task_file_and_the_reward_function():
    def score(page, *turns):
        environment = build(blocks(page)[0] | {"test_fraction": 0})
        return play_each(environment, environment.tasks("train"), lambda _: turns)[0].score

    assert score("environments.md", call("python", code="17 * 23"), r"\boxed{391}").reward == 1.1
    assert score("rewards.md", "391").components == {"answer": 1, "format": 0, "length": 0, "brief": 1}


def test_the_tool_function():
    Path("handbook").mkdir()
    Path("handbook/returns.md").write_text("Late orders can be cancelled.")
    task = Task("one", "Cancel 7.", data={"initial_state": {"open_orders": [7]}})
    episode = play(blocks("tools.md")[0], [call("cancel_order", number=7, reason="late")] * 2, task)
    assert [tool.name for tool in episode.trajectory.tools] == ["python", "cancel_order", "google_search"]
    assert [result.content for result in results(episode)] == [
        '{"cancelled":7,"reason":"late"}',
        "Order 7 is not open.",
    ]


def test_your_own_environment_is_short_and_can_be_solved_after_the_user_complains():
    assert len(Path("thermostat.py").read_text().splitlines()) <= 30
    environment = build("thermostat.py:Thermostat")
    task = environment.tasks("test")[0]
    (reading,) = play_each(environment, [task], lambda _: [call("turn", by=0)])
    degrees = int(re.search(r"\d+", results(reading)[0].content)[0])
    (solved,) = play_each(
        environment, [task], lambda _: ["Done.", call("turn", by=task.answer - degrees), "Now it is."]
    )
    assert solved.trajectory.messages[2].content == "That is not what I asked for."
    assert (reading.score.reward, solved.score.reward) == (0, 1)


@pytest.mark.slow
def test_your_own_environment_trains(tiny_model):
    from safetensors.torch import load_file

    Path("recipe.yaml").write_text(examples("environments.md", "yaml")[1])
    recipe = yaml.safe_load(Path("recipe.yaml").read_text())
    # A random model never solves the task, so a length penalty gives its episodes something to differ by.
    recipe["environment"] = {
        "name": recipe["environment"],
        "rewards": [{"name": "length", "options": {"max_chars": 500}}],
    }
    recipe |= {"model": tiny_model(), "dialect": "mirau", "max_steps": 2, "batch_size": 2, "num_generations": 4}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"max_completion_length": 12, "eval_tasks": 2}))
    run_command("train", "recipe.yaml")
    run = Path(recipe["output_dir"])
    assert all(set(row["rewards"]) == {"reached", "length"} for row in read_episodes(run))
    assert {json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()} >= {1, 2}
    weights = load_file(run / "adapter/adapter_model.safetensors")
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)


def test_a_job_whose_judge_goes_down_keeps_its_episodes_and_finishes_later():
    tasks = write_rows(Path("judged.jsonl"), *({"prompt": f"Say {number}.", "answer": number} for number in range(6)))
    verdicts = iter([completion("CORRECT")] * 4 + [(503, "down")] * 2 + [completion("CORRECT")] * 2)
    with serve(lambda _: next(verdicts)) as judge, serve(lambda _: completion("Said.")) as teacher:
        environment = {"tasks": tasks, "rewards": [{"name": "judge", "options": endpoint(judge)}]}
        engine = {"name": "openai", "url": f"{teacher.url}/v1"}
        recipe = {"model": "any", "engine": engine, "environment": environment, "output_dir": "job", "concurrency": 1}
        Path("job.yaml").write_text(yaml.safe_dump(recipe))
        with pytest.raises(SystemExit, match="outage"):
            run_command("rollout", "job.yaml")
        assert [row["reward"] for row in read_episodes(Path("job"))] == [1] * 4
        run_command("rollout", "job.yaml")
    assert [row["reward"] for row in read_episodes(Path("job"))] == [1] * 6
