"""Text to token ids: fast on repeated text, and able to keep a control token's spelling as plain text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

# A Unicode noncharacter. Inside a token's spelling it says "this is text" until the text is encoded.
_MARK = "\ufdd0"
_CACHED_CHARACTERS = 8_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


def control_tokens(tokenizer: Any) -> list[str]:
    """The added tokens that structure a conversation and never belong in its text."""
    added = tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if token.special or token.content.startswith("<|")]


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def mark_as_text(value: Any, tokens: re.Pattern[str]) -> Any:
    """JSON data in which `Encoder` reads the spellings of `tokens` as ordinary text."""
    if not tokens.search(value if isinstance(value, str) else repr(value)):
        return value
    if isinstance(value, str):
        return tokens.sub(lambda found: found[0][0] + _MARK + found[0][1:], value)
    if isinstance(value, dict):
        return {mark_as_text(key, tokens): mark_as_text(item, tokens) for key, item in value.items()}
    return [mark_as_text(item, tokens) for item in value] if isinstance(value, list) else value


class Encoder:
    """Encodes a render turn by turn. No token spans an end of turn, so a repeated turn is encoded only once."""

    def __init__(self, tokenizer: Any, end_of_turn: str) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
        self._end_of_turn = end_of_turn
        self._cache: dict[tuple[bool, str], Ids] = {}
        self._cached_characters = 0

    def encode(self, pieces: Sequence[str], *, continuing: bool = False) -> list[Ids]:
        """The ids of each piece of one text. `continuing` says that the first piece follows an end of turn."""
        chunked = []
        for number, piece in enumerate(pieces):
            *closed, last = piece.split(self._end_of_turn)
            texts = [text + self._end_of_turn for text in closed] + ([last] if last or not closed else [])
            chunked.append([(continuing or number + place > 0, text) for place, text in enumerate(texts)])
        if self._cached_characters > _CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0
        cache = self._cache
        missing = list({chunk: None for chunks in chunked for chunk in chunks if chunk not in cache})
        cache.update(zip(missing, self._encode_chunks(missing), strict=True))
        self._cached_characters += sum(len(text) + 100 for _, text in missing)
        return [np.concatenate([cache[chunk] for chunk in chunks]) for chunks in chunked]

    def _encode_chunks(self, chunks: list[tuple[bool, str]]) -> list[Ids]:
        # SentencePiece puts a space before a text's start, so later chunks are encoded behind a token.
        texts = [self._end_of_turn * inside + text for inside, text in chunks]
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except TypeError:  # half of a surrogate pair, as left by cutting an emoji in two
            texts = [_SURROGATE.sub("\ufffd", text) for text in texts]
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            np.array(self._encode_marked(text) if _MARK in text else encoding.ids, dtype=np.int32)[int(inside) :]
            for (inside, _), text, encoding in zip(chunks, texts, encodings, strict=True)
        ]

    def _encode_marked(self, text: str) -> list[int]:
        plain, added, marked = self._plain
        ids = []
        for place, part in enumerate(added.split(text)):
            if place % 2:
                ids.append(self._added[part])
            else:
                unmarked = marked.sub(lambda found: found[0].replace(_MARK, ""), part)
                ids += plain.encode(unmarked, add_special_tokens=False).ids
        return ids

    @cached_property
    def _plain(self) -> tuple[Any, re.Pattern[str], re.Pattern[str]]:
        """A tokenizer without added tokens, and patterns for their real and their marked spellings."""
        description = json.loads(self._backend.to_str()) | {"added_tokens": []}
        return (
            type(self._backend).from_str(json.dumps(description)),
            re.compile(f"({any_of(self._added).pattern})"),
            any_of(token[0] + _MARK + token[1:] for token in self._added),
        )
