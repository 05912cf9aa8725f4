import pytest
import yaml

from support.agents import call, play
from support.commands import run_command
from support.serving import ChatService, running
from support.training import CHATTER, save_talker
from support.web import SCRIPT, obey
from tooltune.rollout.episode_files import RowWriter, episode_file


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A real pipeline, a rollout, an evaluation, and an episode with a sub-agent and a rollback."""
    folder = tmp_path_factory.mktemp("ui")
    runs, model = folder / "runs", save_talker(folder / "talker")
    shared = {"model": model, "dialect": "mirau", "environment": CHATTER, "max_completion_length": 12, "device": "cpu"}
    training = shared | {"batch_size": 2, "max_steps": 2, "eval_tasks": 2, "lora": {"r": 2}, "learning_rate": 0.05}
    stages = [
        training | {"stage": "sft", "num_tasks": 6, "eval_on_start": True},
        training | {"stage": "grpo", "num_generations": 4, "eval_on_start": False},
    ]
    (folder / "all.yaml").write_text(yaml.safe_dump({"stages": stages}))
    (folder / "play.yaml").write_text(yaml.safe_dump(shared | {"engine": {"name": "scripted"}}))
    run_command("train", folder / "all.yaml", "--output_dir", runs / "all")
    run_command("rollout", folder / "play.yaml", "--output_dir", runs / "rollout")
    run_command("eval", "run", folder / "play.yaml", "--output-dir", runs / "eval")
    turns = ["<tool_call>{", call("reader", subtask="Echo."), call("echo", text=SCRIPT), "Deep down.", SCRIPT]
    episode, _ = play(turns, rollback=True, sub_agents=["reader"], agents={"reader": {"description": "Reads."}})
    with RowWriter(episode_file(runs / "harness", "shard-0-of-1")) as writer:
        writer.write(episode.to_row() | {"task_id": SCRIPT})
    return runs


@pytest.fixture(scope="session")
def obedient(tmp_path_factory):
    """The recipe of an agent that runs what it is told to in a real sandbox."""
    with running(ChatService(obey).app) as url:
        environment = {"name": "support.web:Workbench", "sandbox": "monty"}
        recipe = {
            "model": "teacher",
            "engine": {"name": "openai", "url": url, "retries": 0},
            "environment": environment,
        }
        (file := tmp_path_factory.mktemp("agent") / "obedient.yaml").write_text(yaml.safe_dump(recipe))
        yield str(file)
