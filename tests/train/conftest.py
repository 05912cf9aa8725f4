from contextlib import contextmanager

import pytest

from support.training import CHATTER, save_talker, write_pairs, write_trajectories


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def recipes(talker, tmp_path_factory):
    """The keys of a short run of each stage, without `output_dir`."""
    folder = tmp_path_factory.mktemp("data")
    shared = {"model": talker, "dialect": "mirau", "dtype": "float32", "device": "cpu", "learning_rate": 1e-3}
    shared |= {"max_steps": 2, "batch_size": 2, "max_completion_length": 16, "agent": {"system_prompt": "Talk."}}
    return {
        "sft": shared | {"stage": "sft", "dataset": write_trajectories(folder / "trajectories.jsonl")},
        "dpo": shared | {"stage": "dpo", "dataset": write_pairs(folder / "pairs.jsonl")},
        "grpo": shared | {"stage": "grpo", "environment": CHATTER, "num_generations": 4, "eval_tasks": 0},
    }


@pytest.fixture(scope="session")
def serve():
    """`with serve(model) as engine`: the `engine` block for a real `tooltune serve` on loopback."""

    @contextmanager
    def served(model):
        from support.serving import running
        from tooltune.ui.server.app import model_app
        from tooltune.ui.target import Target, find_target

        settings = find_target(model, ["--dialect", "mirau", "--dtype", "float32", "--device", "cpu"]).settings
        with running(model_app(Target(model, settings), key=None, adapter_loading=True, recorder=None)) as url:
            yield {"name": "vllm", "url": url}

    return served
