"""A model on an engine. Sampled ids are kept as they are, and only what the environment adds is tokenised."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random

import numpy as np
from tokenizers.decoders import DecodeStream

from ..data.chat_format import ChatFormat
from ..data.segment import Segment
from ..data.trajectory import Message, Trajectory
from .engines.base import Completion, Engine, Sampling
from .environment import Task
from .errors import ContextFull
from .policy import Dialogue, Policy, Reply


@dataclass(frozen=True)
class TokenPolicy(Policy):
    engine: Engine
    chat: ChatFormat
    sampling: Sampling
    max_length: int | None = None

    def open(self, task: Task, seed: int) -> Dialogue:
        return TokenDialogue(self, task.id, seed)


@dataclass
class _Context:
    """A growing segment, and the messages that its ids stand for."""

    ids: list[int] = field(default_factory=list)
    turns: list[tuple[int, Completion]] = field(default_factory=list)
    """Each sampled turn, with the position where it starts."""
    messages: list[Message] = field(default_factory=list)

    def segment(self) -> Segment:
        weights, logprobs = np.zeros((2, len(self.ids)), np.float32)
        for start, completion in self.turns:
            weights[start : start + len(completion.ids)] = 1
            logprobs[start : start + len(completion.ids)] = completion.logprobs
        oldest = min(completion.policy_version for _, completion in self.turns)
        return Segment(np.array(self.ids, np.int32), weights, logprobs, oldest)


class TokenDialogue(Dialogue):
    def __init__(self, policy: TokenPolicy, group: str, seed: int) -> None:
        self._policy = policy
        self._group = group
        self._random = Random(seed)
        self._closed: list[Segment] = []
        self._context = _Context()

    async def reply(self, view: Trajectory, on_text: Callable[[str], None] | None = None) -> Reply:
        policy, chat = self._policy, self._policy.chat
        added = self._continuation(view)
        if added is None:
            self._closed, self._context = self.segments(), _Context()
            added = chat.prompt(view)
        context = self._context
        prompt = context.ids + added
        room = min(policy.max_length or policy.engine.context_length, policy.engine.context_length) - len(prompt)
        if room <= 0:
            raise ContextFull(f"The conversation is {len(prompt)} tokens long, which leaves no room to reply.")
        sampling = replace(
            policy.sampling,
            max_tokens=min(policy.sampling.max_tokens, room),
            stop_ids=chat.stop_ids,
            seed=self._random.getrandbits(63),
        )
        on_token = text_stream(chat, on_text) if on_text else None
        completion = await policy.engine.generate(prompt, sampling, group=self._group, on_token=on_token)
        turn = chat.parse(completion.ids, view.tools)
        context.ids = prompt + completion.ids
        context.turns.append((len(prompt), completion))
        context.messages = [*view.messages, turn.message]
        return Reply(turn.message, turn.problem, completion.truncated, len(prompt), len(completion.ids))

    def segments(self) -> list[Segment]:
        return [*self._closed, self._context.segment()] if self._context.turns else self._closed

    def _continuation(self, view: Trajectory) -> list[int] | None:
        """The ids that bring the context up to `view`, or None where `view` is not its extension."""
        seen = self._context.messages
        if not seen or view.messages[: len(seen)] != seen or self._context.turns[-1][1].truncated:
            return None
        return self._policy.chat.continuation(view, len(seen) - 1)


def text_stream(chat: ChatFormat, on_text: Callable[[str], None]) -> Callable[[int], None]:
    """Turn a stream of sampled ids into text, holding back the halves of characters."""
    decoder = DecodeStream(skip_special_tokens=False)

    def on_token(token: int) -> None:
        if token not in chat.stop_ids and (text := decoder.step(chat.tokenizer.backend_tokenizer, token)):
            on_text(text)

    return on_token
