"""Standing in front of another endpoint: requests and replies pass unchanged, and chats are recorded."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.types import ASGIApp

from ...data.errors import UserError
from ...data.openai_format import from_row
from ...rollout.engines.chat_endpoint import read_turn
from .http import ApiError, Write, build_app, read_json, route, streamed
from .recording import Recorder, keys_of

logger = logging.getLogger(__name__)
_ONE_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
_NOT_SENT = _ONE_HOP | {"host", "origin", "cookie", "accept-encoding", "expect", "proxy-authorization"}
_NOT_RETURNED = _ONE_HOP | {"content-encoding", "date", "server", "set-cookie", "access-control-allow-origin"}


def proxy_app(upstream: str, recorder: Recorder, *, key: str | None, upstream_key: str | None) -> Starlette:
    """A client's key goes upstream only where it is not the proxy's own `key` and there is no `upstream_key`."""
    client = httpx.AsyncClient(timeout=httpx.Timeout(None, connect=30), limits=httpx.Limits(max_connections=None))
    passed_by: set[str] = set()

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with client:
            yield

    async def forward(request: Request, body: bytes) -> ASGIApp:
        path = request.path_params["path"]
        if ".." in path or not re.fullmatch(r"[\w./:@+-]+", path):
            raise ApiError(404, "There is no such route.")
        if path in ("responses", "messages", "completions") and path not in passed_by:
            passed_by.add(path)
            logger.warning(f"/v1/{path} passes through unrecorded: only /v1/chat/completions is saved.")
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
        if key:
            headers = {name: value for name, value in headers.items() if value.split()[-1:] != [key]}
        if upstream_key:
            headers["authorization"] = f"Bearer {upstream_key}"
        url = f"{upstream}/{path}?{request.url.query}".removesuffix("?")
        raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        outgoing = client.build_request(request.method, url, headers=raw, content=body)
        try:
            reply = await client.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            raise ApiError(502, f"{upstream} did not answer ({type(error).__name__}).") from None
        recorded = path == "chat/completions" and request.method == "POST" and reply.is_success

        async def relay(write: Write) -> None:
            seen = bytearray()
            try:
                async for piece in reply.aiter_bytes():
                    seen += piece if recorded else b""
                    await write(piece)
            finally:
                # Clients may hang up as soon as they have the last event.
                if recorded:
                    _record(recorder, body, bytes(seen), keys_of(request.headers) + keys_of(headers))
                await reply.aclose()

        returned = {name: value for name, value in reply.headers.items() if name not in _NOT_RETURNED}
        return streamed(reply.status_code, returned, relay)

    return build_app([route("/v1/{path:path}", forward, "GET", "POST", "DELETE")], key, lifespan)


def _record(recorder: Recorder, request_body: bytes, reply_body: bytes, keys: list[str]) -> None:
    try:
        asked = read_json(request_body)
        row = {name: asked.get(name) for name in ("messages", "chat_template_kwargs")}
        history = from_row(row | {"tools": asked.get("tools") or asked.get("functions")})
        choices = _join_chunks(reply_body) if asked.get("stream") else json.loads(reply_body)["choices"]
        for choice in choices:
            turn = read_turn(choice["message"])
            sound = choice.get("finish_reason") not in ("length", "content_filter", "error") and not turn.problem
            recorder.record(history, replace(turn.message, train=sound), keys)
    except (UserError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error)
        for key in keys:
            cause = cause.replace(key, "[key]")
        logger.warning(f"A conversation was not recorded: {cause}")


def _join_chunks(stream: bytes) -> list[dict[str, Any]]:
    """The choices of a streamed reply, as they would have come in one piece."""
    choices: dict[int, dict[str, Any]] = defaultdict(lambda: {"message": {}, "calls": {}})
    events = [line[5:].strip() for line in stream.splitlines() if line.startswith(b"data:")]
    for event in (json.loads(event) for event in events if event not in (b"", b"[DONE]")):
        for part in event.get("choices") or ():
            choice, delta = choices[part.get("index") or 0], part.get("delta") or {}
            choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
            _extend(choice["message"], delta, "content", "reasoning_content", "reasoning", "refusal", "think_type")
            if delta.get("function_call"):
                _extend(choice["message"].setdefault("function_call", {}), delta["function_call"], "name", "arguments")
            for piece in delta.get("tool_calls") or ():
                call = choice["calls"].setdefault(piece.get("index", len(choice["calls"])), {"function": {}})
                call["id"] = call.get("id") or piece.get("id")
                function = piece.get("function") or {}
                call["function"]["name"] = call["function"].get("name") or function.get("name")
                _extend(call["function"], function, "arguments")
    if not choices or not all(choice["finish_reason"] for choice in choices.values()):
        raise UserError("the stream ended before its turn did.")
    for choice in choices.values():
        choice["message"]["tool_calls"] = list(choice["calls"].values())
    return list(choices.values())


def _extend(whole: dict[str, Any], delta: dict[str, Any], *fields: str) -> None:
    for field in fields:
        if delta.get(field):
            whole[field] = whole.get(field, "") + delta[field]
