"""Whole runs in this process: the run folder, held-out evaluation, adapters and memory."""

import json
import math
import shutil
import weakref

import pytest
import torch
import yaml
from filelock import FileLock
from safetensors.torch import load_file

from support.training import (
    CHATTER,
    TOOLS,
    changed_model,
    column,
    conversation,
    distance,
    main,
    run,
    write_rows,
    write_trajectories,
)
from tooltune.data.errors import UserError
from tooltune.train import run as running


@pytest.fixture(scope="module")
def first(recipes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "run"
    run(recipes["sft"] | {"output_dir": folder, "lora": {"r": 4}, "save_steps": 1})
    return folder


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def test_a_finished_run_is_left_alone(first, capsys):
    before, command = snapshot(first), ["train", str(first / "recipe.yaml")]
    with pytest.raises(SystemExit, match="already holds a run"):
        main(command)
    with pytest.raises(SystemExit, match="`seed` was 0 and is now 1"):
        main([*command, "--seed", "1", "--resume"])
    main([*command, "--save_steps", "7", "--resume"])
    assert "is finished, so there is nothing to do" in capsys.readouterr().err
    assert snapshot(first) == before


@pytest.mark.parametrize("name", ["notes.txt", "recipe.yaml"])
def test_a_folder_with_other_files_is_refused(recipes, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        run(recipes["sft"] | {"output_dir": tmp_path}, resume=True)
    assert (tmp_path / name).read_text() == "mine"


def test_two_runs_cannot_share_a_folder(recipes, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another run is using"):
        run(recipes["sft"] | {"output_dir": tmp_path}, resume=True)


def test_a_run_that_never_started_needs_no_resume(recipes, tmp_path):
    with pytest.raises(UserError, match="absent"):
        run(recipes["sft"] | {"output_dir": tmp_path, "dataset": tmp_path / "absent.jsonl"})
    assert run(recipes["sft"] | {"output_dir": tmp_path, "max_steps": 1})["steps"] == 1


def test_resuming_is_refused_once_the_data_the_reference_or_the_layout_differs(recipes, first, tmp_path):
    pairs, start = shutil.copy(recipes["dpo"]["dataset"], tmp_path), shutil.copytree(first / "adapter", tmp_path / "a")
    keys = recipes["dpo"] | {"output_dir": tmp_path / "run", "dataset": pairs, "adapter": start, "max_steps": 1}
    run(keys)
    (tmp_path / "run/summary.json").unlink()
    origin = tmp_path / "run/checkpoint-1/origin.json"
    origin.write_text(json.dumps(json.loads(origin.read_text()) | {"layout": "ZeRO-2 on 8 ranks"}))
    with pytest.raises(UserError, match="saved under ZeRO-2 on 8 ranks"):
        run(keys, resume=True)
    shutil.copy(first / "checkpoint-1/adapter_model.safetensors", start)
    with pytest.raises(UserError, match="its reference has changed"):
        run(keys, resume=True)
    (tmp_path / "pairs.jsonl").write_text((tmp_path / "pairs.jsonl").read_text().replace("Yes", "Aye"))
    with pytest.raises(UserError, match="the data or the tasks have changed"):
        run(keys, resume=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reference_is_the_adapter_that_the_stage_started_from(recipes, first, tmp_path, dtype):
    continued = {"adapter": first, "dtype": dtype, "beta": 0.1}
    run(recipes["dpo"] | continued | {"output_dir": tmp_path / "dpo"})
    run(recipes["grpo"] | continued | {"output_dir": tmp_path / "grpo"})
    loss, kl = column(tmp_path / "dpo", "loss"), column(tmp_path / "grpo", "kl")
    assert loss[0] == pytest.approx(math.log(2), abs=1e-6) != loss[1]
    assert kl[0] < 1e-9 < kl[1]


def test_an_adapter_with_other_lora_settings_is_refused(recipes, first, tmp_path):
    with pytest.raises(UserError, match=r"lora\.r is 8, but the adapter .* has 4"):
        run(recipes["sft"] | {"output_dir": tmp_path, "adapter": first, "lora": {"r": 8}})


def test_short_and_long_rows_give_one_gradient_together_and_apart(recipes, tmp_path):
    rows = [{"messages": conversation(1, ending)[-4::3]} for ending in ("a", "the " * 200)]
    keys = recipes["sft"] | {"dataset": write_rows(tmp_path / "rows.jsonl", rows)}
    together, apart = tmp_path / "together", tmp_path / "apart"
    run(keys | {"output_dir": together})
    run(keys | {"output_dir": apart, "max_tree_tokens": 1, "activation_checkpointing": True})
    assert column(together, "tokens_saved")[0] > 0
    assert column(apart, "grad_norm") == pytest.approx(column(together, "grad_norm"), rel=1e-5)
    assert distance(together / "adapter", apart / "adapter") < 1e-5


@pytest.mark.parametrize("untrained", [torch.zeros_like, torch.clone])
def test_an_untrained_end_of_turn_is_caught_and_the_remedy_works(recipes, talker, tmp_path, untrained):
    def forget(weights):
        weights["lm_head.weight"][2] = untrained(weights["lm_head.weight"][1])

    keys = recipes["sft"] | {"model": changed_model(talker, tmp_path / "base", forget), "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"never trained to write <\|im_end\|>.*modules_to_save"):
        run(keys)
    run(keys | {"lora": {"modules_to_save": ["embed_tokens", "lm_head"]}})
    saved = load_file(tmp_path / "run/adapter/adapter_model.safetensors")["base_model.model.lm_head.weight"]
    assert not saved[2].equal(untrained(saved[1]))


def test_a_nan_stops_the_run_before_it_is_saved(recipes, talker, tmp_path):
    model = changed_model(talker, tmp_path / "base", lambda weights: weights["model.norm.weight"].fill_(math.nan))
    with pytest.raises(UserError, match="step 1: loss is nan"):
        run(recipes["sft"] | {"model": model, "output_dir": tmp_path / "run", "save_steps": 1})
    assert not [*tmp_path.glob("run/checkpoint-*"), *tmp_path.glob("run/adapter")]


def test_next_call_accuracy_rises_and_the_best_adapter_is_kept(recipes, tmp_path):
    def rows(name, requests):
        user = [{"role": "user", "content": request} for request in requests]
        call = conversation(1, "")[2]
        return write_rows(tmp_path / name, [{"messages": [message, call], "tools": TOOLS} for message in user])

    dataset = {"path": rows("train.jsonl", "abcdefgh"), "validation": rows("held.jsonl", "xy"), "system": "Call."}
    settings = {"max_steps": 30, "learning_rate": 1e-2, "eval_steps": 25, "max_completion_length": 80}
    summary = run(recipes["sft"] | settings | {"dataset": dataset, "output_dir": (folder := tmp_path / "run")})
    assert summary["before"]["eval_next_call_accuracy"] == 0 and summary["after"]["eval_next_call_accuracy"] == 1
    assert summary["after"]["eval_next_call_accuracy_tasks"] == 2
    assert len(column(folder, "eval_loss")) == 3
    assert distance(folder / "best-adapter", folder / f"checkpoint-{summary['best']['step']}") == 0


def test_the_best_adapter_can_be_an_earlier_one(recipes, tmp_path):
    dataset = {"path": recipes["sft"]["dataset"], "validation": 0.2}
    ruinous = {"learning_rate": 1, "warmup_steps": 1, "eval_steps": 1, "eval_tasks": 0}
    summary = run(recipes["sft"] | ruinous | {"dataset": dataset, "output_dir": tmp_path})
    assert summary["best"]["step"] == 1
    assert distance(tmp_path / "best-adapter", tmp_path / "checkpoint-1") == 0
    assert distance(tmp_path / "best-adapter", tmp_path / "adapter") > 0


def test_with_nothing_held_out_nothing_is_started(recipes, tmp_path, serve, talker):
    with serve(talker) as engine:
        closed = engine | {"retries": 0}
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"prompt": "Hello", "answer": "1"}])
    unused = {"engine": closed, "environment": {"tasks": tasks, "rewards": ["answer"]}}
    summary = run(recipes["sft"] | unused | {"output_dir": tmp_path / "run"})
    assert summary["before"] is summary["after"] is summary["best"] is None
    with pytest.raises(UserError, match="vllm engine cannot start"):
        run(recipes["grpo"] | unused | {"output_dir": tmp_path / "plays"})


def test_a_pipeline_frees_each_model_and_can_be_extended(recipes, tmp_path, monkeypatch):
    models, load = [], running.load_for_training

    def watched(*arguments, **options):
        assert not any(model() for model in models)
        models.append(weakref.ref((model := load(*arguments, **options)).get_input_embeddings().weight))
        return model

    monkeypatch.setattr(running, "load_for_training", watched)
    short = {"environment": CHATTER, "max_steps": 1, "eval_tasks": 1}
    stages = [recipes["sft"] | short | {"dataset": None}, recipes["dpo"] | short, recipes["grpo"] | short]
    for count in (2, 3):
        (tmp_path / "all.yaml").write_text(
            yaml.safe_dump({"output_dir": str(tmp_path / "run"), "stages": stages[:count]})
        )
        main(["train", str(tmp_path / "all.yaml"), "--resume"])
    assert len(models) == 3
    assert list(json.loads((tmp_path / "run/summary.json").read_text())["scores"]) == ["base", "sft", "dpo", "grpo"]
    assert distance(tmp_path / "run/adapter", tmp_path / "run/grpo/adapter") == 0


def test_a_dry_run_needs_no_weights_and_writes_nothing(recipes, talker, tmp_path, capsys):
    model = shutil.copytree(talker, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    # The sizes of Qwen2.5-14B, whose 14.77 billion weights take 27.5 GiB.
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48, "vocab_size": 152064}
    sizes |= {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | sizes))
    shared = {"model": str(model), "dtype": "bfloat16", "lora": {"r": 1, "target_modules": ["q_proj"]}}
    stages = [recipes["sft"] | shared, recipes["grpo"] | shared | {"load_in_4bit": True, "max_length": 4096}]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump({"output_dir": str(tmp_path / "run"), "stages": stages}))
    main(command := ["train", str(tmp_path / "all.yaml"), "--dry-run"])
    said = capsys.readouterr().err
    assert "27.5 GiB  weights (bfloat16)" in said and "9.3 GiB  weights (4-bit)" in said and "of 4096 tokens" in said
    assert not (tmp_path / "run").exists()
    with pytest.raises(SystemExit, match="Nothing is left to train on"):
        main([*command, "--sft.max_length", "8", "--sft.dataset", write_trajectories(tmp_path / "rows.jsonl")])
