"""The application: the API under /api, the page beside it, and the rules that guard both."""

import asyncio
import mimetypes
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...data.errors import UserError
from ..access import Guard, error_response
from .agents import Agents
from .conversations import Conversations
from .data_sets import DataSets, data_routes
from .episodes import episode_routes
from .folder import RunsFolder
from .playground import Busy, Playground
from .playground_routes import playground_routes
from .reading import NotFound
from .runs import Runs, run_routes

HEADERS = {
    # Trusted Types make the browser refuse to parse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def web_app(
    runs_folder: Path,
    playground_folder: Path,
    *,
    key: str | None = None,
    agents: Sequence[str] = (),
    overrides: Sequence[str] = (),
    data: Sequence[str] = (),
    tools: str | None = None,
    max_upload_mb: int = 32,
) -> ASGIApp:
    runs, conversations = Runs(RunsFolder(runs_folder)), Conversations(playground_folder)
    playground = Playground(Agents(runs, agents, overrides), conversations)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(playground.close)

    # FastAPI's own documentation pages load scripts from the internet, so the page draws the schema itself.
    api = FastAPI(
        title="tooltune",
        version=version("tooltune"),
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    for router in (
        run_routes(runs),
        episode_routes(runs.folder),
        data_routes(DataSets(runs.folder, playground.agents, data, tools, conversations.trajectories)),
        playground_routes(playground),
    ):
        api.include_router(router, prefix="/api")
    for kind in (UserError, OSError, RequestValidationError):
        api.add_exception_handler(kind, _explain)
    mimetypes.add_type("text/javascript", ".js")  # Windows may say otherwise, and a module would then not load.
    page = Starlette(routes=[Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))])
    # The page's own files are the same for everyone, and they must load before it can ask for the key.
    return _Front(Guard(_limited(api, max_upload_mb), key), page if key else Guard(page))


class _Front:
    def __init__(self, api: ASGIApp, page: ASGIApp) -> None:
        self._api, self._page = api, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        for_api = scope["type"] == "lifespan" or scope["path"].startswith("/api/")
        await (self._api if for_api else self._page)(scope, receive, send_with_headers)


def _limited(app: ASGIApp, megabytes: int) -> ASGIApp:
    """Refuses a large body before any of it is read."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(raw=scope.get("headers", [])), app
        if "transfer-encoding" in headers:
            answer = error_response(411, "A request with a body needs a Content-Length.")
        elif int(headers.get("content-length", 0)) > megabytes * 2**20:
            answer = error_response(413, f"A message and its files may take {megabytes} MB. See --max-upload-mb.")
        await answer(scope, receive, send)

    return limited


def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(422, " ".join(f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors()))
    statuses = {NotFound: 404, FileNotFoundError: 404, Busy: 409, UserError: 400}
    return error_response(next((code for kind, code in statuses.items() if isinstance(error, kind)), 500), str(error))
