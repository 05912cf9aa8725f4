"""Finding the texts, and the parts of a text, that match a query."""

import logging
import re
import textwrap
from collections.abc import Sequence

import bm25s

# Chinese and Japanese put no spaces between words, so each of their characters is a term.
_TERM = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
PASSAGE_CHARS = 500
GAP = "\n...\n"

logging.getLogger("bm25s").setLevel(logging.WARNING)


def terms(text: str) -> list[str]:
    return _TERM.findall(text.casefold())


class Index:
    def __init__(self, texts: Sequence[str]) -> None:
        self._bm25 = bm25s.BM25()
        self._bm25.index([terms(text) or ["-"] for text in texts], show_progress=False)

    def rank(self, query: str) -> list[int]:
        """The places of the texts that share a term with the query, best first."""
        if not (known := [term for term in terms(query) if term in self._bm25.vocab_dict]):
            return []
        scores = self._bm25.get_scores(known)
        return (-scores).argsort(kind="stable")[: (scores > 0).sum()].tolist()


def best_passages(text: str, query: str, max_chars: int) -> str:
    """The whole text if it fits, or else the parts that best match the query, in their order."""
    if len(text) <= max_chars:
        return text
    width = min(PASSAGE_CHARS, max_chars - len(GAP))
    passages = textwrap.wrap(text, width, expand_tabs=False, replace_whitespace=False, break_on_hyphens=False) or [""]
    ranked = Index(passages).rank(query) or range(len(passages))
    return GAP.join(passages[place] for place in sorted(ranked[: max_chars // (width + len(GAP))]))
