"""Kills, signals and a full disk, each followed by --resume, against a run that nothing disturbed."""

import json
import signal
from random import Random
from types import SimpleNamespace

import pytest
import yaml

from support import forks
from support.training import distance, metrics
from tooltune.rollout.episode_files import read_episodes

pytestmark = pytest.mark.slow
STAGES = ("sft", "dpo", "grpo")
KILL = forks.send(signal.SIGKILL)


@pytest.fixture(scope="module")
def unbroken(recipes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    # Ten rows in batches of two for three epochs. With dropout, the random state has to be resumed too.
    sft = recipes["sft"] | {"max_steps": None, "num_train_epochs": 3, "save_steps": 7, "lora": {"lora_dropout": 0.1}}
    dataset = {"path": recipes["dpo"]["dataset"], "validation": 0.2}
    dpo = recipes["dpo"] | {"dataset": dataset, "max_steps": 4, "save_steps": 2, "eval_steps": 3}
    grpo = recipes["grpo"] | {"max_steps": 6, "save_steps": 2, "num_iterations": 2, "beta": 0.1, "eval_tasks": 2}
    (recipe := folder / "all.yaml").write_text(yaml.safe_dump({"stages": [sft, dpo, grpo]}))

    def train(output, *disturbance, resume=True):
        command = ["train", recipe, "--output_dir", output, "--save_total_limit", "1", *["--resume"] * resume]
        return forks.tooltune(command, output.with_name("log.txt"), *disturbance)

    code, log = train(folder / "run", resume=False)
    assert code == 0, log
    return SimpleNamespace(folder=folder / "run", train=train)


def assert_finishes_as_unbroken(unbroken, folder):
    code, log = unbroken.train(folder)
    assert code == 0, log
    assert distance(folder / "sft/adapter", unbroken.folder / "sft/adapter") == 0
    for stage in STAGES:
        ours, theirs = folder / stage, unbroken.folder / stage
        # Which episodes share a sampling batch depends on timing, and that moves the rounding of GRPO's weights.
        assert distance(ours / "adapter", theirs / "adapter") < (1e-4 if stage == "grpo" else 1e-5)
        assert [(row["step"], *row) for row in metrics(ours)] == [(row["step"], *row) for row in metrics(theirs)]
        for our_row, their_row in zip(metrics(ours), metrics(theirs), strict=True):
            kept = [name for name in their_row if not name.startswith("time/")]
            assert [our_row[name] for name in kept] == pytest.approx([their_row[name] for name in kept], 1e-3, 1e-5)
        assert [row["messages"] for row in read_episodes(ours)] == [row["messages"] for row in read_episodes(theirs)]
        assert sorted(file.name for file in ours.glob("[!.]*")) == sorted(file.name for file in theirs.glob("[!.]*"))
    assert distance(folder / "adapter", folder / "grpo/adapter") == 0
    assert "grpo" in json.loads((folder / "summary.json").read_text())["scores"]


def test_kills_at_the_worst_moments(unbroken, tmp_path):
    moments = [
        ("open .*/sft/metrics.jsonl", 3),  # before any checkpoint
        ("open .*/checkpoint-14/trainer_state.json", 1),  # inside one, so that step 7 is resumed
        ("os.rename .*/sft/checkpoint-7", 1),  # before an old one is removed
        ("os.rename .*/sft/.partial/adapter", 1),  # after the last
        ("os.rename .*/dpo/.partial/checkpoint-2", 1),
        ("os.rename .*/dpo/.partial/best-adapter", 2),
        ("os.rename .*/dpo/.partial/summary.json", 1),
        ("open .*/checkpoint-4/origin.json", 1),
        ("score test", 1),  # in the evaluation that follows the last checkpoint
        ("os.rename .*/run/.partial/summary.json", 1),
    ]
    for moment, count in moments:
        code, log = unbroken.train(tmp_path / "run", moment, KILL, count)
        assert code == -signal.SIGKILL, f"{moment}: {log}"
    assert_finishes_as_unbroken(unbroken, tmp_path / "run")


def test_kills_at_random_moments(unbroken, tmp_path):
    random, codes = Random(0), []
    while 0 not in codes:
        code, log = unbroken.train(tmp_path / "run", f"{tmp_path}|^score", KILL, random.randint(30, 110))
        assert code in (0, -signal.SIGKILL) and len(codes) < 40, log
        codes.append(code)
    assert len(codes) > 3
    assert_finishes_as_unbroken(unbroken, tmp_path / "run")


def test_signals_a_full_disk_and_no_memory(unbroken, tmp_path):
    folder = tmp_path / "run"

    def newest(stage):
        return [checkpoint.name for checkpoint in folder.glob(f"{stage}/checkpoint-*")]

    code, log = unbroken.train(folder, "open .*/sft/metrics.jsonl", forks.send(signal.SIGINT), 2)
    assert (code, newest("sft")) == (130, ["checkpoint-2"]) and "Add --resume" in log, log

    code, log = unbroken.train(folder, "open .*/sft/metrics.jsonl", forks.fill_disk)
    assert (code, newest("sft")) == (1, ["checkpoint-2"]) and "If the disk is full" in log and "Traceback" not in log
    assert not (folder / "sft/.partial").exists()

    code, log = unbroken.train(folder, "open .*/sft/metrics.jsonl", forks.exhaust_memory)
    assert code == 1 and "Out of memory. Lower max_tree_tokens" in log and "Traceback" not in log

    # A signal in a stage's last step stops the pipeline too.
    code, log = unbroken.train(folder, "open .*/checkpoint-15/origin.json", forks.send(signal.SIGTERM))
    assert (code, newest("sft"), newest("dpo")) == (143, ["checkpoint-15"], []), log

    # One in the second batch's episodes does not wait for their step.
    code, log = unbroken.train(folder, "score train", forks.send(signal.SIGTERM), 9)
    assert (code, newest("grpo")) == (143, ["checkpoint-2"]), log
    assert_finishes_as_unbroken(unbroken, folder)
