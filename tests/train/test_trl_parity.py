"""Whole runs beside TRL's trainers, on batches that both can express."""

import json
import math

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel, load_peft_weights
from transformers import AutoModelForCausalLM

from support.models import build_tiny_model, tiny_tokenizer
from support.segments import DEVICE, adapted_model
from tooltune.data.chat_format import ChatFormat
from tooltune.data.openai_format import from_row
from tooltune.data.registry import register
from tooltune.rollout.environment import Environment, Score, Task
from tooltune.train import grpo
from tooltune.train.recipe import build_recipe
from tooltune.train.run import train

SHARED = {"learning_rate": 2e-3, "max_steps": 3, "lr_scheduler_type": "constant"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


@register("environment", "two_questions")
class TwoQuestions(Environment):
    def tasks(self, split):
        return [Task(str(number), f"Say something about {number}.") for number in range(2 * (split == "train"))]

    async def user_reply(self, session, trajectory):
        return "And then?" if len(trajectory.messages) == 2 else None

    async def score(self, session, trajectory):
        return Score(len(trajectory.messages[-1].content) % 5 / 4, True)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A model that ends its turns often, and an adapter that already does something."""
    folder = tmp_path_factory.mktemp("start")
    model = build_tiny_model("llama")
    model.lm_head.weight.data[tiny_tokenizer().eos_token_id] *= 6
    model.save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    adapted_model("llama").save_pretrained(folder / "first")
    return {"model": str(folder / "model"), "adapter": str(folder / "first"), "dialect": "mirau", "dtype": "float32"}


def run_ours(start, folder, **keys):
    train(build_recipe(start | SHARED | {"output_dir": str(folder / "ours")} | keys))
    return [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]


def assert_same_run(ours, start, folder, trainer_class, config, dataset, **options):
    base = AutoModelForCausalLM.from_pretrained(start["model"])
    model = PeftModel.from_pretrained(base, start["adapter"], is_trainable=True)
    trainer = trainer_class(
        model=model, args=config, train_dataset=Dataset.from_list(dataset), processing_class=tiny_tokenizer(), **options
    )
    trainer.train()
    theirs = [row for row in trainer.state.log_history if "loss" in row]
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in ours] == pytest.approx([row[name] for row in theirs], rel=1e-3, abs=1e-5)
    model.save_pretrained(folder / "theirs")
    first, our_weights, their_weights = (
        torch.cat([weight.flatten() for _, weight in sorted(load_peft_weights(str(path), device="cpu").items())])
        for path in (start["adapter"], folder / "ours/adapter", folder / "theirs")
    )
    assert (our_weights - their_weights).norm() < 0.01 * (their_weights - first).norm()


def trl_config(kind, folder, **options):
    fixed = {"use_cpu": DEVICE == "cpu", "bf16": False, "logging_steps": 1, "report_to": [], "save_strategy": "no"}
    return kind(output_dir=str(folder / "trl"), **fixed | SHARED | options)


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def conversation(number):
    call = {"id": "0", "type": "function", "function": {"name": "add", "arguments": {"n": number}}}
    return [
        {"role": "user", "content": f"Add {number}."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "0", "content": "ok " * number},
    ]


def segment_of(start, messages):
    (segment,) = ChatFormat.load(start["model"], "mirau").segments(from_row({"messages": messages, "tools": TOOLS}))
    return segment


def test_sft(start, tmp_path):
    rows = [[*conversation(n), {"role": "assistant", "content": "done " * n * n}] for n in range(1, 5)]
    dataset = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": TOOLS} for messages in rows])
    ours = run_ours(start, tmp_path, stage="sft", dataset=dataset, batch_size=4)
    segments = [segment_of(start, messages) for messages in rows]
    tokenised = [
        {"input_ids": s.ids.tolist(), "labels": ((s.ids + 100) * (s.weights > 0) - 100).tolist()} for s in segments
    ]
    config = trl_config(trl.SFTConfig, tmp_path, per_device_train_batch_size=4, max_length=None)
    assert_same_run(ours, start, tmp_path, trl.SFTTrainer, config, tokenised)


class TokenisedDpo(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


@pytest.mark.parametrize(("sft_weight", "max_tree_tokens"), [(0.0, None), (0.5, 8)])
def test_dpo(start, tmp_path, sft_weight, max_tree_tokens):
    rows, tokenised = [], []
    for n in range(1, 4):
        endings = {"chosen": "It is done. " * n, "rejected": "It is not"}
        sides = {side: [*conversation(n), {"role": "assistant", "content": text}] for side, text in endings.items()}
        rows.append(sides | {"tools": TOOLS})
        prompt = ChatFormat.load(start["model"], "mirau").prompt(
            from_row({"messages": conversation(n), "tools": TOOLS})
        )
        completions = {f"{side}_ids": segment_of(start, sides[side]).ids[len(prompt) :].tolist() for side in sides}
        tokenised.append({"prompt_ids": prompt} | completions)
    dataset = write_rows(tmp_path / "pairs.jsonl", rows)
    ours = run_ours(
        start,
        tmp_path,
        stage="dpo",
        dataset=dataset,
        batch_size=3,
        sft_weight=sft_weight,
        max_tree_tokens=max_tree_tokens,
    )
    assert sft_weight or ours[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, sft_weight]}
    config = trl_config(trl.DPOConfig, tmp_path, per_device_train_batch_size=3, max_length=None, **losses)
    assert_same_run(ours, start, tmp_path, TokenisedDpo, config, tokenised)


@pytest.mark.parametrize(
    ("loss_type", "options", "their_names"),
    [
        ("dapo", {"temperature": 0.6}, {}),
        ("grpo", {"beta": 0.2, "scale_rewards": "group"}, {}),
        ("dr_grpo", {}, {}),
        (
            "gspo",
            {"epsilon": 0.01, "epsilon_high": 0.02},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
        ("cispo", {"epsilon_high": 1.2}, {}),
    ],
)
def test_grpo(start, tmp_path, monkeypatch, loss_type, options, their_names):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    played, make_groups = [], grpo.make_groups
    monkeypatch.setattr(
        grpo, "make_groups", lambda episodes, *rest: played.extend(episodes) or make_groups(episodes, *rest)
    )
    defaults = {"epsilon_high": 0.28, "scale_rewards": "none", "beta": 0.0, "loss_type": loss_type}
    settings = defaults | {"num_generations": 4, "num_iterations": 3, "max_completion_length": 40} | options
    ours = run_ours(start, tmp_path, stage="grpo", environment="two_questions", batch_size=2, **settings)
    assert ours[0]["sampler_logprob_gap"] < 1e-4
    assert ours[0]["turns"] > 1 and ours[0]["clip_ratio"] == 0 < ours[2]["clip_ratio"]

    def replay(prompts, trainer):
        parts = [(segment, segment.trained_positions[0]) for episode in played for segment in episode.segments]
        assert len(parts) == len(prompts)
        return {
            "prompt_ids": [segment.ids[:at].tolist() for segment, at in parts],
            "completion_ids": [segment.ids[at:].tolist() for segment, at in parts],
            "logprobs": [segment.sampler_logprobs[at:].tolist() for segment, at in parts],
            "env_mask": [segment.weights[at:].astype(int).tolist() for segment, at in parts],
        }

    def reward(**_):
        return [episode.score.reward for episode in played]

    config = trl_config(trl.GRPOConfig, tmp_path, per_device_train_batch_size=8, **settings | their_names)
    prompts = [{"prompt": "0"}, {"prompt": "1"}]
    assert_same_run(ours, start, tmp_path, trl.GRPOTrainer, config, prompts, reward_funcs=reward, rollout_func=replay)
