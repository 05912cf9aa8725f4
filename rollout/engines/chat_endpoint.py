"""A chat endpoint as the agent, through its own tool calling: a teacher, or a model to evaluate."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from random import Random
from typing import Any

from ...data.dialects.mirau import think_type_for
from ...data.dialects.parsing import split_thinking
from ...data.errors import UserError
from ...data.openai_format import message_from_openai, message_to_openai, tool_to_openai
from ...data.trajectory import Message, ParsedTurn, Tool, ToolCall, Trajectory, match_results
from ...data.values import present
from ..endpoint import Endpoint, PromptTooLong
from ..environment import Environment, Task
from ..errors import ContextFull, Outage
from ..policy import Dialogue, Policy, Reply
from ..settings import PlaySettings
from .replicas import Replicas, open_replicas


class ChatPolicy(Policy):
    def __init__(self, replicas: Replicas, settings: PlaySettings) -> None:
        self._replicas = replicas
        self._settings = settings

    def open(self, task: Task, seed: int) -> Dialogue:
        return ChatDialogue(self._replicas, task.id, self._settings, seed)


class ChatDialogue(Dialogue):
    def __init__(self, replicas: Replicas, group: str, settings: PlaySettings, seed: int) -> None:
        self._replicas = replicas
        self._group = group
        self._settings = settings
        self._random = Random(seed)
        self._received: dict[int, tuple[Message, dict[str, Any]]] = {}
        """Turns go back as they came, since services sign their reasoning or want it in a field of their own."""

    async def reply(self, view: Trajectory, on_text: Callable[[str], None] | None = None) -> Reply:
        settings = self._settings
        parameters = {
            "tools": [_offer(tool) for tool in view.tools] or None,
            "max_completion_tokens": settings.max_completion_length,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "repetition_penalty": None if settings.repetition_penalty == 1 else settings.repetition_penalty,
            "seed": self._random.getrandbits(31),
        }
        history, parameters = self._history(view.messages), present(**parameters | settings.engine.extra_body)

        async def ask(endpoint: Endpoint) -> tuple[str, dict[str, Any]]:
            return endpoint.settings.url, await endpoint.chat(history, **parameters)

        try:
            url, answer = await self._replicas.send(self._group, ask)
        except PromptTooLong as error:
            raise ContextFull(str(error)) from None
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        if (finish := choice.get("finish_reason")) in ("content_filter", "error", "abort"):
            raise Outage(f"{url} ended the turn with '{finish}'.")
        try:
            turn = read_turn(choice["message"])
        except UserError as error:
            raise Outage(f"{url} gave a turn that cannot be read. {error}") from None
        message = turn.message
        if settings.engine.think_types:
            message = replace(message, think_type=think_type_for(len(message.reasoning or "")))
        if not turn.problem:
            self._received[id(message)] = message, choice["message"]
        if on_text and message.content:
            on_text(message.content)
        tokens = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        return Reply(message, turn.problem, finish == "length", *tokens)

    def _history(self, messages: list[Message]) -> list[dict[str, Any]]:
        sent = [self._as_sent(message, index) for index, message in enumerate(messages)]
        for result, (turn, position) in match_results(messages).items():
            sent[result] |= {"role": "tool", "tool_call_id": sent[turn]["tool_calls"][position]["id"]}
        return sent

    def _as_sent(self, message: Message, index: int) -> dict[str, Any]:
        if id(message) in self._received:
            _, given = self._received[id(message)]
            sent = {"content": ""} | {key: value for key, value in given.items() if value} | {"role": "assistant"}
        else:
            # The API refuses a result that answers no call, such as the complaint about a malformed one.
            role = "user" if message.role == "tool" else message.role
            calls = tuple(replace(call, server=None) for call in message.tool_calls)
            sent = message_to_openai(Message(role, message.content, tool_calls=calls))
        for position, call in enumerate(sent.get("tool_calls", ())):
            call["id"] = call.get("id") or f"call_{index}_{position}"
        return sent


def read_turn(given: dict[str, Any]) -> ParsedTurn:
    """An endpoint's reply. Arguments are read strictly, as a sampled call's are."""
    message = message_from_openai(given | {"role": "assistant", "tool_calls": None})
    if message.reasoning is None and message.content.lstrip().startswith("<think"):
        reasoning, _, rest = split_thinking(message.content, "<tool_call>")
        message = replace(message, reasoning=reasoning, content=rest.lstrip("\n"))
    calls = []
    for call in given.get("tool_calls") or ():
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = _read_arguments(function.get("arguments"))
            case _:
                raise UserError(f"A call must name its function, unlike {call!r:.80}.")
        if arguments is None:
            written = f"{message.content}\n{name}({function['arguments']})".lstrip()
            problem = f"The arguments of {name} must be one valid JSON object."
            return ParsedTurn(replace(message, content=written), problem)
        calls.append(ToolCall(name, arguments, call.get("id")))
    return ParsedTurn(replace(message, tool_calls=tuple(calls)) if calls else message)


def _read_arguments(given: Any) -> dict[str, Any] | None:
    try:
        arguments = json.loads(given) if given and isinstance(given, str) else given or {}
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _offer(tool: Tool) -> dict[str, Any]:
    return tool_to_openai(Tool(tool.name, tool.description, tool.parameters or {"type": "object", "properties": {}}))


@asynccontextmanager
async def provide(settings: PlaySettings, environment: Environment) -> AsyncIterator[Policy]:
    if settings.adapter and not settings.engine.model:
        raise UserError("The openai engine cannot load `adapter`. Serve it, and give its name there as engine.model.")
    async with open_replicas(settings.engine.endpoints(settings.model)) as replicas:
        yield ChatPolicy(replicas, settings)
