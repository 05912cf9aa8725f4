"""What the routes share: bounded bodies, OpenAI's errors, event streams, and stopping when the client has left."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from ...data.errors import UserError
from ...data.settings import describe_invalid
from ...data.values import check_nesting
from ...rollout.errors import ContextFull
from ..access import Guard, error_body, error_response

MAX_BODY_BYTES = 16 << 20
Handler = Callable[[Request, bytes], Awaitable[ASGIApp]]
Write = Callable[[bytes], Awaitable[None]]
Body = TypeVar("Body", bound=BaseModel)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def build_app(routes: Sequence[Route], key: str | None, lifespan: Lifespan[Starlette] | None = None) -> Starlette:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(*_describe(error))

    # Starlette logs only what reaches the handler of Exception itself.
    kinds = (ApiError, UserError, ContextFull, HTTPException, Exception)
    handlers: Mapping[Any, Any] = dict.fromkeys(kinds, respond)
    return Starlette(
        routes=routes, middleware=[Middleware(Guard, key=key)], exception_handlers=handlers, lifespan=lifespan
    )


def _describe(error: Exception) -> tuple[int, str, str | None]:
    match error:
        case ApiError():
            return error.status, str(error), error.code
        case HTTPException():
            return error.status_code, f"{error.detail}. Chat is at POST /v1/chat/completions.", None
        case ContextFull():
            return 400, f"The request exceeds the model's context length. {error}", "context_length_exceeded"
        case UserError():
            return 400, str(error), None
    return 500, f"The server failed with {type(error).__name__}. Its log has the cause.", None


def route(path: str, handler: Handler, *methods: str) -> Route:
    return Route(path, _UntilDisconnect(handler), methods=list(methods))


class _UntilDisconnect:
    """Cancels the handler when its client leaves, which frees the request's place in the engine."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await _read_body(request)
        except ClientDisconnect:
            return

        async def answer() -> None:
            response = await self._handler(request, body)
            await response(scope, receive, send)

        tasks = work, _ = asyncio.create_task(answer()), asyncio.ensure_future(receive())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not work.cancelled():
            work.result()


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
    return bytes(body)


def read_json(body: bytes) -> dict[str, Any]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The request is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise UserError("The request must be a JSON object.")
    check_nesting(given)
    return given


def read_as(kind: type[Body], body: bytes) -> Body:
    """Null means unset, as it does to OpenAI."""
    try:
        return kind.model_validate({key: value for key, value in read_json(body).items() if value is not None})
    except ValidationError as error:
        raise UserError(describe_invalid(error)[:2000]) from None


def json_response(content: Any) -> Response:
    return Response(json.dumps(content), media_type="application/json")


def streamed(status: int, headers: Mapping[str, str], produce: Callable[[Write], Awaitable[None]]) -> ASGIApp:
    """A response that `produce` writes piece by piece. Unlike a generator, it is unwound as soon as it is cancelled."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        raw = [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": raw})
        await produce(lambda piece: send({"type": "http.response.body", "body": piece, "more_body": True}))
        await send({"type": "http.response.body", "body": b""})

    return respond


def event_stream(produce: Callable[[Callable[[Any], None]], Awaitable[None]]) -> ASGIApp:
    """Server-sent events. `produce` gets a function that queues one, and never waits for a slow client."""

    async def relay(write: Write) -> None:
        events: asyncio.Queue[bytes] = asyncio.Queue()
        work = asyncio.ensure_future(produce(lambda event: events.put_nowait(_event(event))))
        work.add_done_callback(lambda _: events.put_nowait(b""))
        try:
            while event := await events.get():
                await write(event)
        finally:
            work.cancel()
        try:
            await work
        except Exception as error:
            await write(_event(error_body(*_describe(error))))
            raise
        await write(b"data: [DONE]\n\n")

    return streamed(200, {"content-type": "text/event-stream", "cache-control": "no-cache"}, relay)


def _event(content: Any) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()
