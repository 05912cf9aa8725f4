"""The guide's commands and programs, run as written on a tiny model and made-up rows in tau-bench's layout."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.models import SMOLLM
from support.training import TOOLS, conversation, main

GUIDE = (Path(__file__).parent.parent / "docs/guide.md").read_text()


def blocks(language, model):
    return [block.replace(SMOLLM, model) for block in re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)]


def run(command):
    main(shlex.split(command)[1:])


@pytest.fixture
def airline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attempts = [(task, reward) for task in range(12) for reward in (0, 1)]
    rows = [
        {"task_id": task, "reward": reward, "traj": conversation(task, "Yes" * reward or "No")}
        for task, reward in attempts
    ]
    Path("airline.json").write_text(json.dumps(rows))
    Path("tools.json").write_text(json.dumps(TOOLS))


@pytest.mark.slow
def test_from_trajectories_to_an_export_and_on_to_rl(airline, tiny_model):
    for stage, recipe in zip(("sft", "dpo", "grpo"), blocks("yaml", tiny_model()), strict=True):
        Path(f"{stage}.yaml").write_text(recipe + "max_completion_length: 8\n")
    for command in "".join(blocks("bash", tiny_model())[1:]).splitlines():
        run(command)
    assert "eval_next_call_accuracy" in json.loads(Path("runs/sft/summary.json").read_text())["after"]
    assert Path("airline-agent/adapter_model.safetensors").exists()

    Path("tasks.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n} + 1?", "answer": n + 1}) + "\n" for n in range(20))
    )
    run("tooltune train grpo.yaml --max_steps 1 --batch_size 1")
    assert json.loads(Path("runs/grpo/summary.json").read_text())["continued_from"] == "runs/dpo"


def test_the_python_example(airline, tiny_model, capsys):
    (program,) = blocks("python", tiny_model())
    exec(program, names := {})
    assert "24 calls" in capsys.readouterr().out
    assert names["summary"]["steps"] == 2
    assert Path("from-python/adapter_config.json").exists()
