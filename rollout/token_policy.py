"""A model on an engine. Sampled ids are kept as they are, and only what the environment adds is tokenised."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import TypeAlias

import numpy as np
from tokenizers.decoders import DecodeStream

from ..data.chat_format import ChatFormat
from ..data.segment import Segment
from ..data.trajectory import Message, Trajectory
from .engines.base import Completion, Engine, Sampling
from .environment import Task
from .errors import ContextFull
from .policy import Dialogue, Policy, Reply

Ids: TypeAlias = "array[int]"
"""Each turn copies and compares its whole context, which lists make many times slower."""


@dataclass(frozen=True)
class TokenPolicy(Policy):
    engine: Engine
    chat: ChatFormat
    sampling: Sampling
    max_length: int | None = None

    def open(self, task: Task, seed: int) -> Dialogue:
        return TokenDialogue(self, task.id, seed)


class TokenDialogue(Dialogue):
    def __init__(self, policy: TokenPolicy, group: str, seed: int) -> None:
        self._policy = policy
        self._group = group
        self._random = Random(seed)
        self._encoder = _Encoder(policy.chat)
        self._recorder = _Recorder()

    async def reply(self, view: Trajectory, on_text: Callable[[str], None] | None = None) -> Reply:
        policy, chat = self._policy, self._policy.chat
        prompt = self._encoder.prompt(view)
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
        self._recorder.add(prompt, completion)
        if not completion.truncated:  # The template must close a turn that has no end.
            self._encoder.remember(turn.message, completion.ids)
        out_of_room = completion.truncated and room < policy.sampling.max_tokens
        return Reply(turn.message, turn.problem, completion.truncated, len(prompt), len(completion.ids), out_of_room)

    def withdraw(self) -> None:
        self._recorder.withdraw()

    def segments(self) -> list[Segment]:
        return self._recorder.segments()


class _Encoder:
    """Views to prompts. Only what follows the first message that changed since the last view is encoded again."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._sampled: dict[int, tuple[Message, list[int]]] = {}
        """By the identity of the message, since equal turns may have been spelt with different ids."""
        self._messages: list[Message] = []
        self._prompt: Ids = array("i")
        self._starts: dict[int, int] = {}
        """For a turn's index in the view, where it starts in the last prompt."""

    def remember(self, turn: Message, ids: list[int]) -> None:
        self._sampled[id(turn)] = (turn, ids)

    def prompt(self, view: Trajectory) -> Ids:
        messages = view.messages
        pairs = enumerate(zip(messages, self._messages, strict=False))
        same = next((index for index, (new, old) in pairs if new is not old), min(len(messages), len(self._messages)))
        # Step back a turn at a time, to a prompt that is known or that the template writes afresh.
        end, pieces = len(messages), []
        while not (known := end <= same and end in self._starts) and (piece := self._last_piece(view, end)):
            pieces.append((end, piece[1]))
            end = piece[0]
        if known:
            prompt = self._prompt[: self._starts[end]]
            starts = {index: start for index, start in self._starts.items() if index <= end}
        else:
            prompt = array("i", self._chat.prompt(replace(view, messages=messages[:end])))
            starts = {end: len(prompt)}
        for end, ids in reversed(pieces):
            prompt.extend(ids)
            starts[end] = len(prompt)
        self._messages, self._prompt, self._starts = list(messages), prompt, starts
        return prompt

    def _last_piece(self, view: Trajectory, end: int) -> tuple[int, list[int]] | None:
        """The last turn before `end`, and the ids that lead from its prompt to the prompt at `end`, if any do."""
        turn = next((index for index in reversed(range(end)) if view.messages[index].role == "assistant"), None)
        if turn is None or (sampled := self._sampled.get(id(view.messages[turn]))) is None:
            return None
        added = self._chat.continuation(replace(view, messages=view.messages[:end]), turn)
        return None if added is None else (turn, sampled[1] + added)


class _Recorder:
    """Sampled turns to segments. A turn joins the open segment only if its prompt starts with those very ids."""

    def __init__(self) -> None:
        self._closed: list[Segment] = []
        self._ids: Ids = array("i")
        self._turns: list[tuple[int, Completion]] = []
        """Each turn of the open segment, with the position where it starts."""

    def add(self, prompt: Ids, completion: Completion) -> None:
        if prompt[: len(self._ids)] != self._ids:
            self._closed, self._turns = self.segments(), []
        self._ids = prompt + array("i", completion.ids)
        self._turns.append((len(prompt), completion))

    def withdraw(self) -> None:
        self._closed.append(_segment(self._ids, [self._turns.pop()], rolled_back=True))
        del self._ids[max((start + len(completion.ids) for start, completion in self._turns), default=0) :]

    def segments(self) -> list[Segment]:
        return [*self._closed, _segment(self._ids, self._turns)] if self._turns else self._closed


def _segment(ids: Ids, turns: list[tuple[int, Completion]], *, rolled_back: bool = False) -> Segment:
    weights, logprobs = np.zeros((2, len(ids)), np.float32)
    for start, completion in turns:
        weights[start : start + len(completion.ids)] = 1
        logprobs[start : start + len(completion.ids)] = completion.logprobs
    oldest = min(completion.policy_version for _, completion in turns)
    return Segment(np.array(ids, np.int32), weights, logprobs, oldest, rolled_back)


def text_stream(chat: ChatFormat, on_text: Callable[[str], None]) -> Callable[[int], None]:
    """Turn a stream of sampled ids into text, holding back the halves of characters."""
    decoder = DecodeStream(skip_special_tokens=False)

    def on_token(token: int) -> None:
        if token not in chat.stop_ids and (text := decoder.step(chat.tokenizer.backend_tokenizer, token)):
            on_text(text)

    return on_token
