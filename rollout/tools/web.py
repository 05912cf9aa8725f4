"""Search through Serper, and scrape through Jina's reader or a direct fetch."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal
from urllib.parse import unquote

import httpx
from aiolimiter import AsyncLimiter
from pydantic import Field
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from ...data.errors import UserError
from ..endpoint import BaseUrl, KeyVariable, read_key
from ..errors import Outage, ToolError
from .addresses import is_blocked
from .fetch import MAX_PAGE_CHARS, Fetcher, read_start
from .research import Pages, Pairs, ResearchTools

ANSWER_SITES = ("huggingface.co/datasets", "huggingface.co/spaces", "hf.co/datasets", "hf.co/spaces", "unifuncs")
"""Where the benchmarks' answers can be found."""
PASSING_FAILURES = (408, 409, 425, 429)


class Web(ResearchTools):
    serper_url: BaseUrl = "https://google.serper.dev"
    """The search service."""
    serper_key_env: KeyVariable = "SERPER_API_KEY"
    """The variable that holds its key."""
    reader: Literal["jina", "direct"] = "jina"
    """`jina` falls back to a direct fetch when it fails. `direct` needs no key."""
    jina_url: BaseUrl = "https://r.jina.ai"
    """The reader service."""
    jina_key_env: KeyVariable = "JINA_API_KEY"
    """The variable that holds its key."""
    blocked: list[str] = Field(default_factory=list)
    """Addresses that contain one of these are never listed or read. Added to the sites that hold benchmarks."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """Hosts on a private network that may be fetched, as `host` or `host:port`."""
    requests_per_second: float = Field(5, gt=0)
    """To each of Serper, Jina and the sites together, from one process."""
    retries: int = Field(3, ge=0, le=10)
    """Further attempts after a lost connection, a rate limit or a server error at Serper or Jina."""
    retry_seconds: float = Field(1, ge=0)
    """The pause before the first of them. It doubles each time."""
    timeout_seconds: float = Field(45, gt=0)
    """The wait for one answer."""

    @asynccontextmanager
    async def open_pages(self) -> AsyncIterator[Pages]:
        blocked = [*ANSWER_SITES, *self.blocked]
        async with (
            httpx.AsyncClient(timeout=self.timeout_seconds, limits=httpx.Limits()) as client,
            aclosing(Fetcher(blocked, self.allowed_hosts, self.timeout_seconds)) as fetcher,
        ):
            yield WebPages(self, client, fetcher, blocked)


class Service:
    """A paid service, asked at a steady pace and again after a passing failure."""

    def __init__(self, name: str, key_variable: str, settings: Web, client: httpx.AsyncClient) -> None:
        self.key = read_key(key_variable)
        self._name, self._key_variable, self._settings, self._client = name, key_variable, settings, client
        self._pace = AsyncLimiter(1, 1 / settings.requests_per_second)

    async def request(self, method: str, url: str, **details: Any) -> tuple[int, str]:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Outage),
            stop=stop_after_attempt(self._settings.retries + 1),
            wait=wait_exponential(self._settings.retry_seconds),
            reraise=True,
        )
        return await retrying(self._request_once, method, url, **details)

    async def _request_once(self, method: str, url: str, **details: Any) -> tuple[int, str]:
        try:
            async with self._pace, self._client.stream(method, url, **details) as response:
                status, body = response.status_code, (await read_start(response)).decode(errors="replace")
        except httpx.HTTPError as error:
            raise Outage(f"{self._name} could not be reached: {type(error).__name__}") from None
        if status >= 500 or status in PASSING_FAILURES:
            raise self.outage(status, body)
        return status, body

    def outage(self, status: int, body: str) -> Outage:
        return Outage(f"{self._name} answered {status}: {body.replace(self.key, '[key]')[:200]}")

    def wrong_key(self) -> UserError:
        return UserError(f"{self._name} refused the key in {self._key_variable}.")


class WebPages(Pages):
    def __init__(self, settings: Web, client: httpx.AsyncClient, fetcher: Fetcher, blocked: list[str]) -> None:
        self._settings, self._fetcher, self._blocked = settings, fetcher, blocked
        self._serper = Service("Serper", settings.serper_key_env, settings, client)
        self._jina = Service("Jina", settings.jina_key_env, settings, client) if settings.reader == "jina" else None
        self._direct_pace = AsyncLimiter(1, 1 / settings.requests_per_second)

    async def search(self, query: Pairs) -> list[dict[str, Any]]:
        url, headers = f"{self._settings.serper_url}/search", {"X-API-KEY": self._serper.key}
        status, body = await self._serper.request("POST", url, json=dict(query), headers=headers)
        if status in (401, 403):
            raise self._serper.wrong_key()
        if status == 400 and "credit" not in body.lower():
            raise ToolError("The search service did not accept these arguments.")
        if status != 200 or (reply := _json_object(body)) is None:
            raise self._serper.outage(status, body)
        results = [result | {"link": unquote(result.get("link", ""))} for result in reply.get("organic", [])]
        return [result for result in results if not is_blocked(result["link"], self._blocked)]

    async def read(self, url: str, headers: Pairs) -> str:
        url = url.removeprefix(f"{self._settings.jina_url}/")
        outage = None
        if self._jina:
            vetted, _ = await self._fetcher.vet(url)
            try:
                if text := await self._read_with(self._jina, str(vetted), dict(headers)):
                    return text
            except Outage as error:
                outage = error
        try:
            async with self._direct_pace:
                return await self._fetcher.read(url, dict(headers))
        except ToolError as error:
            # With the reader down, there is no telling whether the model chose a bad page.
            raise outage or error from None

    async def _read_with(self, jina: Service, url: str, headers: dict[str, str]) -> str | None:
        headers = headers | {"authorization": f"Bearer {jina.key}"}
        status, body = await jina.request("GET", f"{self._settings.jina_url}/{url}", headers=headers)
        if status == 401:
            raise jina.wrong_key()
        if status == 402 or (_json_object(body) or {}).get("name") == "InsufficientBalanceError":
            raise jina.outage(status, body)
        return body.strip()[:MAX_PAGE_CHARS] if status == 200 else None


def _json_object(body: str) -> dict[str, Any] | None:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
