"""POST /v1/chat/completions."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from starlette.requests import Request
from starlette.types import ASGIApp

from ...data.chat_format import ChatFormat
from ...data.openai_format import from_row, message_to_openai
from ...data.trajectory import Message, Trajectory
from ...data.turn_text import Markers, TurnStream, markup_of, opens_thinking, present_turn
from ...rollout.engines.base import Engine, Sampling
from ...rollout.errors import ContextFull
from ...rollout.seeds import derive_seed
from ...rollout.token_policy import text_stream
from ..target import Target
from .catalogue import Catalogue
from .http import event_stream, json_response, read_as
from .protocol import ChatRequest
from .recording import Recorder, keys_of


@dataclass(frozen=True)
class _Exchange:
    asked: ChatRequest
    history: Trajectory
    engine: Engine
    prompt: list[int]
    sampling: Sampling
    keys: list[str]


@dataclass(frozen=True)
class _Choice:
    message: dict[str, Any]
    finish_reason: str
    tokens: int


class _StopString(Exception):
    """Ends sampling from inside the engine's callback."""


class ChatCompletions:
    def __init__(
        self, target: Target, chat: ChatFormat, catalogue: Catalogue, recorder: Recorder | None, *, any_name: bool
    ) -> None:
        self._target, self._chat, self._catalogue, self._recorder = target, chat, catalogue, recorder
        self._any_name = any_name
        self._markup = markup_of(chat)
        # A long conversation is rendered off the event loop, and ChatFormat's cache wants one thread.
        self._renderer = ThreadPoolExecutor(1, thread_name_prefix="render")

    async def __call__(self, request: Request, body: bytes) -> ASGIApp:
        asked = read_as(ChatRequest, body)
        served = self._catalogue.find(None if self._any_name else asked.model)
        history = self._history(asked)
        prompt = await asyncio.get_running_loop().run_in_executor(self._renderer, self._chat.prompt, history)
        limit = self._catalogue.context_length(served)
        if len(prompt) >= limit:
            raise ContextFull(f"The conversation has {len(prompt)} tokens, and the limit is {limit}.")
        room = min(asked.max_completion_tokens or asked.max_tokens or limit, limit - len(prompt))
        sampling = asked.sampling(self._target.sampling_defaults, room, self._chat.stop_ids)
        exchange = _Exchange(asked, history, served.engine, prompt, sampling, keys_of(request.headers))
        head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": served.name}
        if asked.stream:
            return event_stream(lambda emit: self._stream(exchange, head, emit))
        choices = await asyncio.gather(*(self._choose(exchange, index, None) for index in range(asked.n)))
        listed = [
            {"index": index, "message": choice.message, "logprobs": None, "finish_reason": choice.finish_reason}
            for index, choice in enumerate(choices)
        ]
        counts = usage(len(prompt), sum(choice.tokens for choice in choices))
        return json_response(head | {"object": "chat.completion", "choices": listed, "usage": counts})

    def _history(self, asked: ChatRequest) -> Trajectory:
        """The conversation as training would have begun it, where the client has not said otherwise."""
        agent = self._target.settings.agent
        variables = agent.variables | asked.chat_template_kwargs
        history = from_row({"messages": asked.messages, "tools": asked.tools, "chat_template_kwargs": variables})
        if agent.system_prompt is not None and history.messages[0].role != "system":
            history.messages.insert(0, Message("system", agent.system_prompt))
        return history

    async def _stream(self, exchange: _Exchange, head: dict[str, Any], emit: Callable[[Any], None]) -> None:
        head = head | {"object": "chat.completion.chunk"}

        async def stream_choice(index: int) -> int:
            def send(delta: dict[str, Any], finish_reason: str | None = None) -> None:
                emit(head | {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]})

            send({"role": "assistant"})
            choice = await self._choose(exchange, index, lambda field, text: send({field: text}))
            if think_type := choice.message.get("think_type"):
                send({"think_type": think_type})
            for position, call in enumerate(choice.message.get("tool_calls", ())):
                send({"tool_calls": [{"index": position, **call}]})
            send({}, choice.finish_reason)
            return choice.tokens

        tokens = await asyncio.gather(*map(stream_choice, range(exchange.asked.n)))
        if exchange.asked.stream_options.get("include_usage"):
            emit(head | {"choices": [], "usage": usage(len(exchange.prompt), sum(tokens))})

    async def _choose(self, exchange: _Exchange, index: int, emit: Callable[[str, str], None] | None) -> _Choice:
        asked, thinking = exchange.asked, opens_thinking(self._chat, exchange.prompt)
        stream = TurnStream(self._markup, emit, thinking=thinking) if emit else None
        text, tokens, ending = await self._sample(exchange, index, stream)
        tools = exchange.history.tools if asked.tool_choice == "auto" else []
        turn = present_turn(self._chat, text, tools, thinking=thinking)
        # The model numbers its calls from zero in each turn, and clients need ids that never repeat.
        calls = turn.message.tool_calls if asked.parallel_tool_calls else turn.message.tool_calls[:1]
        message = replace(
            turn.message, tool_calls=tuple(replace(call, id=f"call_{uuid4().hex[:24]}") for call in calls)
        )
        if stream:
            stream.finish(message)
        if self._recorder:
            sound = ending == "stop" and not turn.problem
            self._recorder.record(exchange.history, replace(message, train=sound), exchange.keys)
        given = message_to_openai(message) | {"content": message.content or (None if calls else "")}
        return _Choice(given, "length" if ending == "length" else "tool_calls" if calls else "stop", tokens)

    async def _sample(self, exchange: _Exchange, index: int, stream: TurnStream | None) -> tuple[str, int, str]:
        """The text, its count of tokens, and what ended it: `stop`, `stop_string` or `length`."""
        stops, passed, pending, count = Markers(exchange.asked.stop), [], "", 0

        def on_text(text: str) -> None:
            nonlocal pending
            plain, pending, found = stops.cut(pending + text)
            passed.append(plain)
            if stream:
                stream.add(plain)
            if found:
                raise _StopString

        decode = text_stream(self._chat, on_text)

        def on_token(token: int) -> None:
            nonlocal count
            count += 1
            decode(token)

        sampling = replace(exchange.sampling, seed=derive_seed(exchange.sampling.seed, index))
        try:
            completion = await exchange.engine.generate(exchange.prompt, sampling, on_token=on_token)
        except _StopString:
            return "".join(passed), count, "stop_string"
        return self._chat.decode(completion.ids), count, "length" if completion.truncated else "stop"


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}
