"""Two real ranks on the CPU, through `accelerate launch` with the shipped configs. One launch runs many jobs."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import ranks_main
from support.training import CHATTER, adapter_weights, column, distance, run, save_talker
from tooltune.cli.init import LAUNCHERS

pytestmark = pytest.mark.slow

# DeepSpeed keeps small weights whole, so without these a tiny model would hardly be sharded.
RELEASE_EVERY_WEIGHT = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


@pytest.fixture(scope="module")
def alone(recipes, tmp_path_factory):
    """Each job's recipe, and its result in one process."""
    folder = tmp_path_factory.mktemp("alone")
    continued = {"adapter": str(folder / "sft")}
    # Of nine rows, a batch of eight gives the ranks unequal numbers of trees, and the last leaves one rank with none.
    uneven = {"batch_size": 8, "max_steps": 3, "max_tree_tokens": 420, "eval_tasks": 0}
    jobs = {
        "sft": recipes["sft"] | uneven | {"dataset": {"path": recipes["sft"]["dataset"], "validation": 0.1}},
        "dpo": recipes["dpo"] | continued | {"batch_size": 5, "max_tree_tokens": 300, "max_grad_norm": 0.1},
        "grpo": recipes["grpo"] | continued | {"beta": 0.1, "eval_tasks": 3, "overlap": False, "batch_size": 3},
        # An odd batch gives the ranks' trunks different numbers of trees.
        "trunk": recipes["sft"] | uneven | {"batch_size": 5, "max_tree_tokens": 1},
        "half": recipes["dpo"] | continued | {"dtype": "bfloat16", "activation_checkpointing": True},
        "experts": recipes["sft"]
        | {"model": save_talker(folder / "moe", "qwen3_moe"), "activation_checkpointing": True}
        | {"lora": {"target_modules": ["q_proj", "v_proj"]}},
    }
    for name, keys in jobs.items():
        run(keys | {"output_dir": folder / name})
    return SimpleNamespace(jobs=jobs, folder=folder)


@pytest.fixture(scope="module", params=["ddp", "zero2", "zero3"])
def launch(request, alone, serve, talker, tmp_path_factory):
    launcher, folder = request.param, tmp_path_factory.mktemp(request.param)
    if launcher != "ddp":
        pytest.importorskip("deepspeed")

    def job(name, like, changes=None, **options):
        return {"recipe": alone.jobs[like] | {"output_dir": str(folder / name)} | (changes or {})} | options

    (folder / "sharded.json").write_text(json.dumps({"zero_optimization": RELEASE_EVERY_WEIGHT}))
    sharded = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(folder / "sharded.json"), "ACCELERATE_CONFIG_DS_FIELDS": ""}
    with serve(talker) as server:
        engine = {"engine": server} if launcher == "zero3" else {}
        failing = {"environment": {"name": CHATTER, "options": {"failing_rank": "1"}}}
        stop = {"rank": "0", "action": "terminate", "moment": "open .*/stopped/metrics.jsonl"}
        jobs = {
            "sft": job("sft", "sft"),
            "dpo": job("dpo", "dpo", environ=sharded if launcher == "zero3" else {}),
            "grpo": job("grpo", "grpo", engine),
            "trunk": job("trunk", "trunk"),
            "half": job("half", "half"),
            "experts": job("experts", "experts"),
            "stopped": job("stopped", "dpo", **stop),
            "resumed": job("stopped", "dpo", resume=True),
            "occupied": job("sft", "sft"),
            "failing": job("failing", "grpo", engine | failing),
            "crashing": job("crashing", "sft", rank="0", action="crash", moment="open .*/crashing/metrics.jsonl"),
        }
        (folder / "jobs.json").write_text(json.dumps(jobs))
        options = ["--config_file", LAUNCHERS / f"{launcher}.yaml", "--num_processes", "2", "--main_process_port", "0"]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environ = {"PYTHONPATH": str(Path(__file__).parent.parent), "PATH": path, "OMP_NUM_THREADS": "1"}
        ended = subprocess.run(
            ["accelerate", "launch", *options, "--mixed_precision", "no", ranks_main.__file__, folder / "jobs.json"],
            env=os.environ | environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""},
            cwd=folder,
            stdout=(log := folder / "log.txt").open("w"),
            stderr=subprocess.STDOUT,
        )
    outcomes = [json.loads(file.read_text()) for file in sorted(folder.glob("outcomes-*.json"))]
    assert len(outcomes) == 2 and all("failing" in outcome for outcome in outcomes), log.read_text()[-6000:]
    return SimpleNamespace(
        launcher=launcher, folder=folder, outcomes=outcomes, code=ended.returncode, log=log.read_text()
    )


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "trunk", "experts"])
def test_two_ranks_give_the_adapter_of_one_process(launch, alone, name):
    assert [outcome[name] for outcome in launch.outcomes] == [alone.jobs[name]["max_steps"]] * 2
    ours, theirs = launch.folder / name, alone.folder / name
    # Which episodes share a sampling batch depends on timing, and that moves the rounding of GRPO's weights.
    assert distance(ours / "adapter", theirs / "adapter") < (1e-4 if name == "grpo" else 1e-5)
    # AdamW would hide a gradient that is wrong by a factor.
    for metric in ("loss", "grad_norm", "eval_loss", "eval_success"):
        assert column(ours, metric) == pytest.approx(column(theirs, metric), rel=1e-3, abs=1e-6)


def test_trees_of_one_row_share_their_trunk_except_under_deepspeed(launch):
    assert (column(launch.folder / "trunk", "tokens_saved")[0] > 0) == (launch.launcher == "ddp")


def test_the_launcher_was_really_used(launch):
    assert "on 2 x cpu" in launch.log
    shards = list(launch.folder.glob("sft/checkpoint-3/global_step3/*optim_states.pt"))
    assert len(shards) == (0 if launch.launcher == "ddp" else 2)


def test_bfloat16_weights_keep_a_float32_adapter(launch, alone):
    assert "on 2 x cpu, bfloat16" in launch.log
    for weight in adapter_weights(launch.folder / "half/adapter").values():
        assert weight.dtype == torch.float32 and not weight.equal(weight.bfloat16().float())
    assert column(launch.folder / "half", "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    norms = [column(folder / "half", "grad_norm")[0] for folder in (launch.folder, alone.folder)]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)


def test_a_signal_to_one_rank_saves_and_the_run_resumes(launch):
    assert [(outcome["stopped"], outcome["resumed"]) for outcome in launch.outcomes] == [("exit 143", 2)] * 2
    assert (launch.folder / "stopped/checkpoint-1").is_dir()
    assert distance(launch.folder / "stopped/adapter", launch.folder / "dpo/adapter") < 1e-7


def test_an_error_on_one_rank_stops_both_with_its_cause(launch):
    assert all("already holds a run" in outcome["occupied"] for outcome in launch.outcomes)
    assert all("The verifier is broken here" in outcome["failing"] for outcome in launch.outcomes)
    assert launch.code != 0 and "A bug on one rank" in launch.log
