import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

from support.exports import (
    export_command,
    logits_of,
    printed_commands,
    save_peft_adapter,
    train_run,
    write_conversation,
)
from support.models import build_tiny_model, tiny_tokenizer
from tooltune.data.errors import UserError
from tooltune.train.export import export_run, merge
from tooltune.train.trainer import TreeTrainer

FULL = {"modules_to_save": ["embed_tokens", "lm_head"]}


def save_base(folder, architecture="llama", dtype=torch.float32, **config):
    build_tiny_model(architecture, **config).to(dtype).save_pretrained(folder, max_shard_size="100KB")
    tiny_tokenizer().save_pretrained(folder)
    return folder


def test_reopened_logits_equal_the_live_trainers_and_differ_from_the_base(tiny_model, tmp_path, monkeypatch):
    trainers, save = [], TreeTrainer.save_adapter_as
    monkeypatch.setattr(TreeTrainer, "save_adapter_as", lambda self, name: (trainers.append(self), save(self, name)))
    run = train_run(tmp_path / "run", model=tiny_model(), dataset=write_conversation(tmp_path / "rows.jsonl"))
    live = trainers[0].tree_model.get_base_model()
    live.set_attn_implementation("sdpa")
    trained = logits_of(live)

    adapter = AutoPeftModelForCausalLM.from_pretrained(export_run(run, tmp_path / "adapter"))
    torch.testing.assert_close(logits_of(adapter), trained, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits_of(export_run(run, tmp_path / "merged", "merged")), trained, atol=1e-4, rtol=0)
    assert (trained - logits_of(tiny_model())).abs().max() > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base_config", "lora", "by_shard"),
    [
        ({}, {}, True),
        ({"tie_word_embeddings": True}, {}, True),
        ({}, {"use_rslora": True, "rank_pattern": {"q_proj": 8}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}, True),
        ({}, FULL, True),
        ({"architecture": "qwen2"}, {"bias": "all"}, True),
        ({"architecture": "qwen3_moe"}, {"target_modules": ["q_proj", "v_proj"]}, True),
        ({"architecture": "qwen3_moe"}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}, False),
        ({}, {"use_dora": True}, False),
        ({"tie_word_embeddings": True}, FULL, False),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}, False),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "lm_head"]}, False),
    ],
)
def test_merged_logits_equal_pefts(tmp_path, caplog, base_config, lora, by_shard):
    base = save_base(tmp_path / "base", **base_config)
    before = {file.name: file.read_bytes() for file in base.iterdir()}
    adapted = save_peft_adapter(base, tmp_path / "adapter", **lora)

    merged = export_run(tmp_path / "adapter", tmp_path / "merged", "merged", dialect="mirau")

    torch.testing.assert_close(logits_of(merged), logits_of(adapted), atol=1e-4, rtol=0)
    assert ("whole model in memory" not in caplog.text) == by_shard
    assert {file.name: file.read_bytes() for file in base.iterdir()} == before
    assert not (merged / "adapter_config.json").exists()


@pytest.mark.parametrize(("size", "dtype"), [(0.05, torch.bfloat16), (1e-4, torch.float32)])
def test_a_merge_keeps_the_base_dtype_unless_rounding_would_undo_the_training(tmp_path, size, dtype):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    adapted = logits_of(save_peft_adapter(base, tmp_path / "adapter", size=size))

    merged = export_run(tmp_path / "adapter", tmp_path / "merged", "merged", dialect="mirau")

    weights = [weight for file in merged.glob("*.safetensors") for weight in load_file(file).values()]
    assert {weight.dtype for weight in weights} == {dtype}
    assert f"torch.{json.loads((merged / 'config.json').read_bytes())['dtype']}" == str(dtype)
    assert (logits_of(merged) - adapted).norm() < 0.1 * (logits_of(base) - adapted).norm()


def test_a_chosen_dtype_that_undoes_the_training_is_refused(tmp_path):
    save_peft_adapter(save_base(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "adapter", size=1e-4)
    with pytest.raises(UserError, match="--dtype float32"):
        export_run(tmp_path / "adapter", tmp_path / "merged", "merged", dialect="mirau", dtype="bfloat16")


def test_a_wrong_merge_is_caught_and_leaves_nothing(sft_run, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_scale", lambda *_, **__: 1.9)
    with pytest.raises(UserError, match="was not kept"):
        export_run(sft_run, tmp_path / "merged", "merged")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda name, weight: (name, weight * 0), "changes nothing"),
        (lambda name, weight: (name, weight * torch.nan), "NaN"),
        (lambda name, weight: (name.replace(".layers.", ".blocks."), weight), "does not fit"),
    ],
)
def test_an_adapter_that_would_not_work_is_refused(tiny_model, tmp_path, damage, message):
    save_peft_adapter(tiny_model(), tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(dict(damage(name, weight.clone()) for name, weight in load_file(file).items()), file)
    with pytest.raises(UserError, match=message):
        export_run(tmp_path / "adapter", tmp_path / "out", dialect="mirau")
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_trained_embeddings_are_said_not_to_load_in_vllm_and_the_merged_model_is_offered(tiny_model, tmp_path, capsys):
    rows = write_conversation(tmp_path / "rows.jsonl")
    run = train_run(tmp_path / "run", model=tiny_model(), dataset=rows, lora=FULL)
    capsys.readouterr()

    export_command(run, "-o", tmp_path / "adapter")
    printed = capsys.readouterr()
    for text in (printed.err, (tmp_path / "adapter" / "README.md").read_text()):
        assert "vLLM will not load this adapter, because it trains embed_tokens and lm_head" in text
        assert "--format merged" in text
    assert "vLLM" not in printed_commands(printed.out)

    export_command(run, "-o", tmp_path / "merged", "--format", "merged")
    assert "vLLM" in printed_commands(capsys.readouterr().out)
