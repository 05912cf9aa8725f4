"""Fetching a page that a model asked for, straight from its site."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import aclosing

import httpx

from ..errors import ToolError
from ..tool import call_function
from .addresses import parse_url, require_public

MAX_REDIRECTS = 5
MAX_BYTES = 4 * 2**20
MAX_PAGE_CHARS = 409_600


def html_to_text(html: str) -> str:
    import trafilatura

    return trafilatura.extract(html, favor_recall=True) or trafilatura.html2txt(html) or ""


async def read_start(response: httpx.Response) -> bytes:
    """The body, as far as it is of any use."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) >= MAX_BYTES:
            break
    return bytes(body[:MAX_BYTES])


class Fetcher:
    def __init__(self, blocked: Sequence[str], allowed_hosts: Sequence[str], timeout_seconds: float) -> None:
        self._blocked, self._allowed_hosts, self._timeout_seconds = blocked, allowed_hosts, timeout_seconds
        # A bare transport keeps no cookies. Connections are keyed by address, so none may be reused for another host.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def vet(self, address: str) -> tuple[httpx.URL, list[str]]:
        """The address and its host's IP addresses, or a ToolError if the rules forbid it."""
        url = parse_url(address, self._blocked)
        try:
            found = await call_function(socket.getaddrinfo, url.raw_host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            found = []
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        require_public(url, addresses, self._allowed_hosts)
        return url, addresses

    async def read(self, address: str, headers: dict[str, str]) -> str:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                for _ in range(MAX_REDIRECTS + 1):
                    url, addresses = await self.vet(address)
                    async with aclosing(await self._get(url, addresses, headers)) as response:
                        if not response.has_redirect_location:
                            return await _text_of(response)
                    address = str(url.join(response.headers["location"]))
        except TimeoutError:
            raise ToolError(f"The site did not answer within {self._timeout_seconds:g} s.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ToolError(f"The site could not be read: {str(error) or type(error).__name__}") from None
        raise ToolError("The site redirects too often.")

    async def _get(self, url: httpx.URL, addresses: list[str], headers: dict[str, str]) -> httpx.Response:
        failure: Exception = ToolError(f"There is no host {url.host}.")
        headers = {"user-agent": "tooltune"} | headers | {"host": url.netloc.decode()}
        # Connect to the very addresses that were vetted: a second look-up could give others.
        for address in addresses:
            extensions = {"sni_hostname": url.raw_host.decode()}
            request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
            try:
                return await self._transport.handle_async_request(request)
            except httpx.ConnectError as error:
                failure = error
        raise failure


async def _text_of(response: httpx.Response) -> str:
    if not response.is_success:
        raise ToolError(f"The site answered {response.status_code} {response.reason_phrase}.")
    kind = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
    if not (kind.startswith("text/") or kind.endswith(("json", "xml"))):
        raise ToolError(f"The page is {kind}, and only text and HTML can be read.")
    text = (await read_start(response)).decode(response.encoding or "utf-8", errors="replace")
    if not (text := (await call_function(html_to_text, text) if "html" in kind else text).strip()):
        raise ToolError("The page has no text.")
    return text[:MAX_PAGE_CHARS]
