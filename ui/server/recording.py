"""Saving the conversations that pass through, one row each, in a file that is whole at every moment.

Every request repeats its history, so a new row often continues an old one. It is appended, and the old one is then
overwritten with spaces, newline included, which JSON reads as the start of the next line. The spaces are squeezed
out when they outweigh the rows.
"""

import hashlib
import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from ...data.errors import UserError
from ...data.openai_format import from_row, to_row
from ...data.trajectory import Message, Trajectory
from ...rollout.episode_files import RowWriter, row_line

logger = logging.getLogger(__name__)
# Anything shorter is a placeholder such as "EMPTY", which may well be an ordinary word of the conversation.
_SHORTEST_KEY = 8


def keys_of(headers: Mapping[str, str]) -> list[str]:
    """The credentials of a request, to be kept out of the record even where its messages quote them."""
    values = [headers.get(name, "") for name in ("authorization", "api-key", "x-api-key", "x-goog-api-key")]
    return [value.split()[-1] for value in values if value.strip()]


class Recorder:
    def __init__(self, file: Path) -> None:
        self.file = file.expanduser().resolve()
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.file.with_name(f".{self.file.name}.lock"), blocking=False, thread_local=False)
        self._places: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        """The start and size of each row, by the digest of its conversation."""
        self._blank = 0

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another server is recording to {self.file}. Choose another file.") from None
        try:
            self._index()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._blank:
                self._squeeze()
        finally:
            self._lock.release()

    @property
    def conversations(self) -> int:
        return sum(map(len, self._places.values()))

    def record(self, history: Trajectory, reply: Message, keys: Sequence[str]) -> None:
        """A failure here is logged, and never costs the client its answer."""
        try:
            row = to_row(replace(history, messages=[*history.messages, reply]))
            self._append(from_row(_without(row, [key for key in keys if len(key) >= _SHORTEST_KEY])))
        except (OSError, UserError) as error:
            logger.warning(f"A conversation was not recorded: {error}")

    def _append(self, conversation: Trajectory) -> None:
        *earlier, digest = _digests(conversation)
        continued = next((known for known in reversed(earlier) if self._is_recorded(known)), None)
        # Opening a RowWriter ends the last line, or drops what a full disk left of it.
        with RowWriter(self.file), self.file.open("r+b") as stream:
            if continued:
                old_start, old_size = self._places[continued][-1]
                stream.seek(old_start)
                _carry_over(from_row(json.loads(stream.read(old_size))), conversation)
            start, line = stream.seek(0, 2), row_line(to_row(conversation))
            stream.write(line)
            stream.flush()
            self._places[digest].append((start, len(line)))
            if continued:
                old_start, old_size = self._places[continued].pop()
                stream.seek(old_start)
                stream.write(b" " * old_size)
                self._blank += old_size
        if 2 * self._blank > start + len(line):
            self._squeeze()

    def _is_recorded(self, digest: bytes) -> bool:
        """Looks at the file too, which its owner may have moved or edited meanwhile."""
        if not self._places.get(digest):
            return False
        start, size = self._places[digest][-1]
        try:
            with self.file.open("rb") as stream:
                stream.seek(start)
                if _digest_of(stream.read(size)) == digest:
                    return True
        except (OSError, ValueError, AttributeError, UserError):
            pass
        self._index()
        return bool(self._places.get(digest))

    def _index(self) -> None:
        """The file may be anyone's, so even a last line that looks torn is refused and left as it is."""
        self.file.touch()
        self._places.clear()
        self._blank = start = 0
        with self.file.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                blank = len(line) - len(line.lstrip())
                try:
                    if line.strip():
                        self._places[_digest_of(line[blank:])].append((start + blank, len(line) - blank))
                except (ValueError, AttributeError, UserError) as error:
                    raise UserError(
                        f"{self.file}, line {number}: not a conversation ({error}). Mend it, or record to another file."
                    ) from None
                self._blank += blank
                start += len(line)

    def _squeeze(self) -> None:
        draft, moved, old_start = self.file.with_name(f".{self.file.name}.draft"), {}, 0
        with self.file.open("rb") as old, draft.open("wb") as new:
            shutil.copymode(self.file, draft)
            for line in old:
                kept = line.lstrip()
                moved[old_start + len(line) - len(kept)] = new.tell()
                new.write(kept)
                old_start += len(line)
        draft.replace(self.file)
        self._blank = 0
        for places in self._places.values():
            places[:] = [(moved.get(start, start), size) for start, size in places]


def _digest_of(line: bytes) -> bytes:
    return list(_digests(from_row(json.loads(line))))[-1]


def _digests(conversation: Trajectory) -> Iterator[bytes]:
    """One for each beginning of the conversation, blind to what clients drop or respell when they send a turn back."""
    # With its reward and metadata in, a row that someone has annotated is never taken for a beginning and replaced.
    digest = hashlib.sha256(ascii(replace(conversation, messages=[])).encode())
    yield digest.digest()
    for message in conversation.messages:
        calls = [(call.name, call.arguments) for call in message.tool_calls]
        digest.update(json.dumps([message.role, message.content.strip(), calls], sort_keys=True).encode())
        yield digest.digest()


def _carry_over(old: Trajectory, new: Trajectory) -> None:
    for index, known in enumerate(old.messages):
        kept = {"reasoning": known.reasoning, "think_type": known.think_type, "train": known.train}
        new.messages[index] = replace(new.messages[index], **kept)


def _without(row: dict[str, Any], keys: Sequence[str]) -> Any:
    def scrub(value: Any) -> Any:
        if isinstance(value, str):
            for key in keys:
                value = value.replace(key, "[key]")
        elif isinstance(value, dict):
            return {scrub(name): scrub(item) for name, item in value.items()}
        return [scrub(item) for item in value] if isinstance(value, list) else value

    return scrub(row) if keys else row
