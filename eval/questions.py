"""The declaration of a question-and-answer benchmark, and the reading of its rows."""

import base64
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import PurePosixPath
from typing import Any

from ..data.errors import UserError
from ..data.files import RowError, read_rows
from ..data.values import text_of
from ..rollout.environment import Task
from .attachments import InlineImage, NamedFile
from .rubrics import Rubric
from .rules import STRICT, Rule
from .summary import Outcome

Columns = tuple[str, ...]
"""The names that one column has in different copies of a data set. Case is ignored."""
Row = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Questions:
    """Every such benchmark also reads MiroFlow's `standardized_data.jsonl`."""

    hub: str | None = None
    """`org/name:split` or `org/name:config:split`."""
    id: Columns = ("id",)
    """Without such a column, a task's id is its row's index, from zero."""
    ids_repeat: bool = False
    """The set uses an id more than once, so the second task with it gets `#2`."""
    question: Columns = ("question",)
    answer: Columns = ("answer",)
    group: Columns = ()
    needs: Columns = ()
    """Further columns that every row must have."""
    key: Callable[[bytes], bytes] | None = None
    """For an encrypted set: the key, from a row's `canary`."""
    keep: Callable[[Row], bool] = lambda _: True
    graded: Callable[[Row], bool] = lambda _: True
    """False where the answer is private or lies in the future."""
    reference: Callable[[str], str] = str.strip
    """The answer itself, from the text of its column."""
    instruction: str = "Put your final answer in \\boxed{}."
    tools: tuple[str, ...] = ()
    rule: Rule | None = STRICT
    """Grades when there is no judge."""
    rubric: Rubric | None = None
    """Grades when there is one."""
    submission: Columns = ()
    """A leaderboard's names for the id and the answer."""
    metrics: Callable[[Sequence[Outcome]], dict[str, float]] = lambda _: {}

    def read(self, source: str) -> Iterator[Task]:
        seen: Counter[str] = Counter()
        for index, row in enumerate(read_rows(source)):
            columns = {name.casefold(): value for name, value in row.data.items()}
            if isinstance(metadata := columns.get("metadata"), dict):
                columns = {name.casefold(): value for name, value in metadata.items()} | columns
            if not self.keep(columns):
                continue
            try:
                task = self._task(columns, index, row.file)
            except UserError as error:
                raise RowError(row.file, row.number, str(error)) from None
            seen[task.id] += 1
            yield replace(task, id=f"{task.id}#{seen[task.id]}") if self.ids_repeat and seen[task.id] > 1 else task

    def _task(self, row: Row, index: int, origin: str) -> Task:
        standardized = "task_question" in row

        def plain(*names: str) -> str:
            text = _required(row, names)
            return _decrypt(text, self.key(_required(row, ("canary",)).encode())) if self.key else text

        if standardized:
            question = _required(row, ("task_question",))
            answer = _required(row, ("ground_truth",)) if self.graded(row) else None
        else:
            question, answer = plain(*self.question), plain(*self.answer) if self.graded(row) else None
        for name in self.needs:
            _required(row, (name,))
        group = _optional(row, self.group)
        attachment = _attachment(row, origin)
        parts = [question.strip(), attachment and f"Attached file: {attachment.name}", self.instruction]
        return Task(
            _optional(row, ("task_id",) if standardized else self.id) or str(index),
            "\n\n".join(filter(None, parts)),
            answer and self.reference(answer),
            {
                "question": question,
                "group": group and (f"level {group}" if group.isdigit() else group),
                "row": row,
                "attachment": attachment,
            },
        )


def cell_text(value: Any) -> str:
    """A table with a gap in a column holds its whole numbers as floats."""
    return text_of(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _optional(row: Row, names: Columns) -> str | None:
    values = (row.get(name.casefold()) for name in names)
    # A table writes an empty cell as NaN, which differs from itself.
    return next(filter(None, (cell_text(value) for value in values if value == value)), None)


def _required(row: Row, names: Columns) -> str:
    if (text := _optional(row, names)) is not None:
        return text
    wanted = " or ".join(f"'{name}'" for name in names)
    if any(name.casefold() in row for name in names):
        raise UserError(f"Its {wanted} is empty.")
    raise UserError(f"It has no column {wanted}. Its columns are: {', '.join(row):.300}.")


def _decrypt(text: str, key: bytes) -> str:
    try:
        return bytes(a ^ b for a, b in zip(base64.b64decode(text, validate=True), cycle(key))).decode()
    except ValueError:
        raise UserError("It cannot be decrypted with its canary. Give the file as published.") from None


def _attachment(row: Row, origin: str) -> NamedFile | InlineImage | None:
    if path := _optional(row, ("file_path", "file_name")):
        return NamedFile(PurePosixPath(path.replace("\\", "/")), origin)
    return InlineImage(image) if (image := _optional(row, ("image",))) else None
