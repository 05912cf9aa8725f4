"""MiroThinker's search and scrape tools, over any source of pages."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from async_lru import alru_cache
from pydantic import Field

from ..endpoint import EndpointSettings, PromptTooLong
from ..environment import Session
from ..errors import ToolError
from ..rewards.judge import Judge
from ..tool import BoundTool, bind, call_function
from .ranking import best_passages
from .settings import ToolSet, ToolSource

EXTRACTION = (
    "From `page`, report what `wanted` asks for. Keep names, figures and dates exactly as they are written, add "
    "nothing from memory, and say plainly if the page does not have it."
)
MAX_RESULTS = 100
Pairs = tuple[tuple[str, Any], ...]
"""A dictionary that can be a cache key."""


class Pages(ABC):
    @abstractmethod
    async def search(self, query: Pairs) -> list[dict[str, Any]]:
        """Results with `title`, `link` and `snippet`, for a query in Serper's terms."""

    @abstractmethod
    async def read(self, url: str, headers: Pairs) -> str:
        """A page's text. A page that cannot be had raises ToolError, and a failing service Outage."""


class ResearchTools(ToolSet):
    extractor: EndpointSettings | None = None
    """The model that reads each page. Without one, the passages that best match the request are returned."""
    max_result_chars: int = Field(default=4000, ge=200)
    """The length of those passages together."""
    cache_size: int = Field(default=512, ge=1)
    """The searches, the pages and the extracts that a run remembers, of each."""

    def open_pages(self) -> AbstractAsyncContextManager[Pages]:
        raise NotImplementedError

    @asynccontextmanager
    async def open(self) -> AsyncIterator[ToolSource]:
        async with AsyncExitStack() as stack:
            pages = await stack.enter_async_context(self.open_pages())
            extractor = await stack.enter_async_context(Judge(self.extractor)) if self.extractor else None
            researcher = Researcher(self, pages, extractor)
            stack.push_async_callback(researcher.aclose)
            bound = [
                bind(researcher.google_search, server="search_and_scrape_webpage"),
                bind(researcher.scrape_and_extract_info, server="jina_scrape_llm_summary"),
            ]

            async def tools(session: Session) -> Sequence[BoundTool]:
                return bound

            yield tools


class Researcher:
    def __init__(self, settings: ResearchTools, pages: Pages, extractor: Judge | None) -> None:
        self._settings = settings
        self._extractor = extractor
        # A group's episodes often ask the same at once, and share one request. Failures are not kept.
        cached = alru_cache(settings.cache_size)
        self._search, self._read, self._extract = cached(pages.search), cached(pages.read), cached(self._extract_from)

    async def aclose(self) -> None:
        for cache in (self._search, self._read, self._extract):
            await cache.cache_close()

    async def google_search(
        self,
        q: str,
        gl: str = "us",
        hl: str = "en",
        location: str | None = None,
        num: int | None = None,
        tbs: str | None = None,
        page: int | None = None,
        autocorrect: bool | None = None,
    ) -> dict[str, Any]:
        """Search for pages. Each result has a title, a link and a snippet.

        Args:
            q: What to look for.
            gl: A two-letter country code.
            hl: A two-letter language code.
            location: A place to search from.
            num: How many results are wanted. Ten by default.
            tbs: Recent pages only: qdr:h, qdr:d, qdr:w, qdr:m or qdr:y, for the last hour, day, week, month or year.
            page: Which page of results, from 1.
            autocorrect: Whether to fix the spelling of q.
        """
        if not q.strip():
            raise ToolError("q is empty.")
        if (num is not None and not 1 <= num <= MAX_RESULTS) or (page is not None and page < 1):
            raise ToolError(f"num must be from 1 to {MAX_RESULTS}, and page at least 1.")
        optional = {"location": location, "tbs": tbs, "page": page, "autocorrect": autocorrect}
        query: dict[str, Any] = {"q": q.strip(), "gl": gl, "hl": hl, "num": num or 10}
        query |= {key: value for key, value in optional.items() if value is not None}
        results = await self._search(tuple(query.items()))
        if not results and '"' in q and (unquoted := q.replace('"', "").strip()):
            query["q"] = unquoted
            results = await self._search(tuple(query.items()))
        return {"organic": results, "searchParameters": query}

    async def scrape_and_extract_info(
        self, url: str, info_to_extract: str, custom_headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """Read a page, and return what it says about a question.

        Args:
            url: The page's address.
            info_to_extract: What you want to learn from it.
            custom_headers: Accept, Accept-Language, Referer or User-Agent headers for the request.
        """
        text = await self._read(url.strip(), _harmless(custom_headers or {}))
        extracted = await self._extract(text, info_to_extract)
        statistics = {"line_count": text.count("\n") + 1, "char_count": len(text)}
        return {"success": True, "url": url, "extracted_info": extracted, "error": "", "scrape_stats": statistics}

    async def _extract_from(self, text: str, wanted: str) -> str:
        if self._extractor is None:
            return await call_function(best_passages, text, wanted, self._settings.max_result_chars)
        while True:
            try:
                return await self._extractor.ask(EXTRACTION, {"wanted": wanted, "page": text})
            except PromptTooLong:
                if len(text) <= self._settings.max_result_chars:
                    raise
                text = await call_function(best_passages, text, wanted, len(text) // 2)


def _harmless(headers: dict[str, str]) -> Pairs:
    """Other headers could replace our key, or steer the reader service to another host."""
    allowed = ("accept", "accept-language", "referer", "user-agent")
    cleaned = {name.lower(): value.strip() for name, value in headers.items()}
    return tuple((name, cleaned[name]) for name in allowed if re.fullmatch("[ -~]{1,500}", cleaned.get(name, "")))
