"""Every shipped recipe takes two steps, on a tiny model of its own architecture."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.sandboxes import require
from support.training import column, distance, main, save_talker, write_rows
from tooltune.cli.init import shipped_recipes
from tooltune.train.recipe import load_training, stages_of

pytestmark = pytest.mark.slow
ARCHITECTURES = {"mirau-14b": "qwen2", "mirothinker": "qwen3_moe", "single-gpu": "qwen3", "research": "qwen3"}
SMALL = "--max_steps 2 --batch_size 2 --eval_tasks 1 --max_completion_length 8 --device cpu --warmup_steps 0"


@pytest.mark.parametrize("name", [name for name, file in shipped_recipes().items() if file.parent.name == name])
def test_a_recipe_for_a_real_model(name, recipes, serve, tmp_path, monkeypatch):
    main(["init", str(tmp_path), "--from", name])
    monkeypatch.chdir(tmp_path)
    file, model = shipped_recipes()[name].name, save_talker(tmp_path / "tiny", ARCHITECTURES[name])
    stages = stages_of(load_training(file))
    last, overrides = stages[-1], {"model": model}
    if last.dialect == "native":
        # The tiny tokenizer's own template has no tools.
        overrides["dialect"] = "mirau"
    require(last.environment.sandbox.name)
    if last.load_in_4bit:
        pytest.importorskip("bitsandbytes")
    for stage in stages:
        prefix = f"{stage.stage}." if len(stages) > 1 else ""
        if stage.stage == "grpo":
            overrides |= {f"{prefix}num_generations": 2, f"{prefix}max_refills": 0}
        elif stage.dataset or stage.stage == "dpo":
            # A random model gets nothing right, so it cannot make its own pairs.
            overrides[f"{prefix}dataset.sources"] = recipes[stage.stage]["dataset"]
        else:
            overrides[f"{prefix}num_tasks"] = 4
    with ExitStack() as stack:
        if last.engine.name == "vllm":
            overrides["engine.url"] = url = stack.enter_context(serve(model))["url"]
        if name == "mirothinker":
            questions = [{"question": f"What is {number} + 1?", "answer": number + 1} for number in range(100)]
            (tmp_path / "data").mkdir()
            write_rows(tmp_path / last.environment.tasks, questions)
            tools = [tool.model_dump(exclude_unset=True) for tool in last.environment.tools]
            tools[0]["options"] = {"serper_url": url, "jina_url": url}
            overrides["grpo.environment.tools"] = json.dumps(tools)
            monkeypatch.setenv("SERPER_API_KEY", "unused")
            monkeypatch.setenv("JINA_API_KEY", "unused")
        command = ["train", file, *SMALL.split(), *(f"--{key}={value}" for key, value in overrides.items())]
        main([*command, "--dry-run"])
        main(command)
    for stage in stages:
        assert len(column(Path(stage.output_dir), "loss")) == 2
        assert stage.stage == "grpo" or all(column(Path(stage.output_dir), "grad_norm"))
    assert column(Path(last.output_dir), "sampler_kl")[0] < 0.01


def test_the_learning_recipe(talker, tmp_path):
    small = [*SMALL.split(), "--max_length=8192", "--sft.num_tasks=4", "--grpo.max_refills=0"]
    main(["train", str(shipped_recipes()["learning"]), *small, "--model", talker, "--output_dir", str(tmp_path)])
    assert [len(column(tmp_path / stage, "loss")) for stage in ("sft", "grpo")] == [2, 2]


def test_accelerate_launch_runs_the_three_stages_in_turn(recipes, talker, tmp_path):
    main(["init", str(tmp_path / "recipes")])
    environ = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    particular = {"sft": ["--num_tasks=4"], "dpo": ["--dataset", recipes["dpo"]["dataset"]], "grpo": []}
    for stage, overrides in particular.items():
        command = ["accelerate", "launch", f"recipes/{stage}.yaml", *SMALL.split(), "--max_length=8192", *overrides]
        ended = subprocess.run(
            [*command, "--model", talker], cwd=tmp_path, env=os.environ | environ, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
    summaries = [json.loads((tmp_path / "runs" / stage / "summary.json").read_text()) for stage in particular]
    assert [(summary["continued_from"], summary["steps"]) for summary in summaries] == [
        (None, 2),
        ("runs/sft", 2),
        ("runs/dpo", 2),
    ]
    assert 0 < distance(tmp_path / "runs/sft/adapter", tmp_path / "runs/dpo/adapter") < 1e-3
