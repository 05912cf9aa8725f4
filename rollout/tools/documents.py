"""Search and scrape over a folder of documents, with no network and no keys."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ...data.errors import UserError
from ..errors import ToolError
from .fetch import html_to_text
from .ranking import Index, best_passages
from .research import Pages, Pairs, ResearchTools

SITE = "https://library.example/"
"""Models that learnt on the web expect links to look like this. The name is reserved, and nothing is fetched."""
TEXT, HTML = (".md", ".markdown", ".rst", ".txt"), (".htm", ".html")
SNIPPET_CHARS = 200

log = logging.getLogger(__name__)


class Library(Pages):
    """Texts by their relative paths."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._paths = list(texts)
        self._index = Index([f"{PurePosixPath(path).stem.replace('_', ' ')}\n{text}" for path, text in texts.items()])

    async def search(self, query: Pairs) -> list[dict[str, Any]]:
        asked = dict(query)
        skipped = (asked.get("page", 1) - 1) * asked["num"]
        found = [self._paths[place] for place in self._index.rank(asked["q"])[skipped : skipped + asked["num"]]]
        return [
            {
                "title": self._texts[path].partition("\n")[0].strip("# ")[:100],
                "link": SITE + path,
                "snippet": best_passages(self._texts[path], asked["q"], SNIPPET_CHARS),
            }
            for path in found
        ]

    async def read(self, url: str, headers: Pairs) -> str:
        path = url.removeprefix(SITE)
        if (text := self._texts.get(path) or self._texts.get(unquote(path))) is None:
            raise ToolError(f"There is no page at {url}. Use a link from google_search.")
        return text


class Documents(ResearchTools):
    folder: Path
    """Markdown, text and HTML files in UTF-8, at any depth."""

    @asynccontextmanager
    async def open_pages(self) -> AsyncIterator[Pages]:
        yield Library(read_folder(self.folder.expanduser()))


def read_folder(folder: Path) -> dict[str, str]:
    if not folder.is_dir():
        raise UserError(f"The documents folder {folder} does not exist.")
    texts, unread = {}, []
    for file in sorted(folder.rglob("*")):
        path, suffix = file.relative_to(folder), file.suffix.lower()
        if not file.is_file() or any(part.startswith(".") for part in path.parts):
            continue
        if suffix not in TEXT + HTML:
            unread.append(path)
            continue
        try:
            text = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {file} as UTF-8 text: {error}") from None
        if text := (html_to_text(text) if suffix in HTML else text).strip():
            texts[path.as_posix()] = text
    if not texts:
        raise UserError(f"{folder} holds no documents. These kinds are read: {', '.join(TEXT + HTML)}.")
    if unread:
        log.warning(
            "%s: %d files are not text or HTML and cannot be searched, such as %s.", folder, len(unread), unread[0]
        )
    return texts
