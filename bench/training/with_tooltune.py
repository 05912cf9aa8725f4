"""tooltune's side: a recipe, run as `tooltune train` runs it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import trainer

from tooltune.data.chat_format import ChatFormat
from tooltune.data.trajectory import Message, ToolCall
from tooltune.rollout.engines.base import Completion, Sampling
from tooltune.rollout.engines.local import LocalEngine
from tooltune.train.passes import Passes
from tooltune.train.recipe import build_recipe
from tooltune.train.run import train

from .job import LEARNING_RATE, TURN_TOKENS, Job, StepTimer, run


def train_with_tooltune(job: Job, timer: StepTimer) -> None:
    trainer.DEFAULT_CALLBACKS.append(timer)
    if job.stage == "dpo":
        _forget_references()
    if job.stage == "grpo":
        _fix_turns()
    keys = {"stage": job.stage, "model": job.model, "device": job.device, "dtype": job.dtype, "max_steps": job.steps}
    keys |= {"lora": job.lora, "learning_rate": LEARNING_RATE, "output_dir": str(Path(job.folder) / "run")}
    train(build_recipe(keys | job.recipe | job.options))


def _forget_references() -> None:
    """The batch repeats, so the cache of reference log-probs would hide the reference pass."""
    score_reference = Passes.score_reference

    def afresh(passes: Passes) -> None:
        for term in passes._terms:
            term.reference_logprobs = None
        score_reference(passes)

    Passes.score_reference = afresh


def _fix_turns() -> None:
    """An untrained model makes no calls. Let every turn sample TURN_TOKENS tokens, and count as a call."""
    generate, parse = LocalEngine.generate, ChatFormat.parse

    async def whole_turn(engine: LocalEngine, prompt: Sequence[int], sampling: Sampling, **named: Any) -> Completion:
        endless = replace(sampling, max_tokens=TURN_TOKENS, stop_ids=frozenset())
        return replace(await generate(engine, prompt, endless, **named), truncated=False)

    def as_call(chat: ChatFormat, ids: Sequence[int], tools: Any) -> Any:
        message = Message("assistant", chat.decode(ids), tool_calls=(ToolCall("look_up", {}, "0"),))
        return replace(parse(chat, ids, tools), message=message, problem=None)

    LocalEngine.generate, ChatFormat.parse = whole_turn, as_call


if __name__ == "__main__":
    run(train_with_tooltune)
