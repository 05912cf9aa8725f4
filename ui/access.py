"""Who may reach tooltune's servers: this machine's own programs, or whoever holds the key."""

import ipaddress
import socket
from secrets import compare_digest
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..data.errors import UserError
from ..rollout.endpoint import read_key

KEY_VARIABLE = "TOOLTUNE_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def required_key(host: str, variable: str | None) -> str | None:
    """The key that clients must send. Only loopback may go without one."""
    if variable is not None:
        return read_key(variable)
    if not is_loopback(host):
        raise UserError(
            f"Other machines can reach '{host}', so it needs an API key. "
            f"Put one in an environment variable and name that, as in --api-key-env {KEY_VARIABLE}."
        )
    return None


def error_response(status: int, message: str, code: str | None = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, code), status)


def error_body(status: int, message: str, code: str | None = None) -> dict[str, dict[str, str | None]]:
    """An error as OpenAI words it."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    message = message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Guard:
    """ASGI middleware. With a key, it wants `Authorization: Bearer KEY`.

    Without one, it keeps out the pages open in the user's browser, which can reach loopback too: by Origin when they
    call across sites, and by Host when their own name has been pointed at 127.0.0.1.
    """

    def __init__(self, app: ASGIApp, key: str | None = None) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return error_response(403, "Requests from other web pages are refused.")
        if self._key is None:
            return None if is_loopback(_host_name(host)) else error_response(403, "Use the address 127.0.0.1.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and compare_digest(given.encode(), self._key.encode()):
            return None
        return error_response(401, "The API key is missing or wrong.", "invalid_api_key")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a clash shows before a model loads. Port 0 takes a free one."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: ASGIApp) -> uvicorn.Server:
    """Run it with `.run([listener])`. There is no access log, since URLs can hold keys."""
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, timeout_keep_alive=75, timeout_graceful_shutdown=5, ws="none"
    )
    return uvicorn.Server(config)
