"""Finding a model's answer in its text."""

import re
import unicodedata
from itertools import pairwise

from ...data.trajectory import Trajectory

_BOX = re.compile(r"\\boxed\s*\{")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_NON_ANSWERS = {"", "?", "??", "???", "？", "…", "……", "..."}
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm)\s*\{([^{}]*)\}")


def extract_boxed(text: str) -> str | None:
    """The content of the last `\\boxed{}`. An unclosed box runs to the end; `?` or `unknown` is None."""
    box = _last_box(text)
    return None if box == "unknown" else box


def final_reply(trajectory: Trajectory) -> str:
    """The assistant's closing words, without its reasoning. Empty if the episode stopped in mid-work."""
    last = trajectory.messages[-1]
    return last.content if last.role == "assistant" and not last.tool_calls else ""


def final_answer(trajectory: Trajectory) -> str | None:
    """What an output processor extracted, or else the closing reply's last box, or all of a reply without one."""
    if "final_answer" in trajectory.metadata:
        return trajectory.metadata["final_answer"] or None
    reply = final_reply(trajectory)
    # To a verifier `unknown` is an answer like any other, and for some tasks the right one.
    return _last_box(reply) if _BOX.search(reply) else reply.strip() or None


def sole_answer(trajectory: Trajectory) -> str | None:
    """The final answer, unless the closing reply boxes several different ones. Rewards must not pay for hedging."""
    boxed = {normalize(box) for box in _boxes(final_reply(trajectory)) if box not in _NON_ANSWERS}
    return final_answer(trajectory) if len(boxed) <= 1 else None


def normalize(answer: str) -> str:
    """The answer without differences of case, spacing, `\\text{}`, a closing full stop or a whole number's `.0`."""
    plain = _TEXT_COMMAND.sub(r"\1", unicodedata.normalize("NFC", answer)).replace("\\ ", " ")
    plain = " ".join(plain.casefold().split()).removesuffix(".")
    # A table with one fraction in a column holds all its numbers as floats.
    return re.sub(r"^(-?\d+)\.0+$", r"\1", plain)


def _last_box(text: str) -> str | None:
    boxes = _boxes(text)
    return boxes[-1] if boxes and boxes[-1] not in _NON_ANSWERS else None


def _boxes(text: str) -> list[str]:
    # Each scan stops at the next box, so a text of nothing but openings still takes linear time.
    spans = [box.span() for box in _BOX.finditer(text)] + [(len(text), len(text))]
    return [_until_closed(text[start:stop]).strip() for (_, start), (stop, _) in pairwise(spans)]


def _until_closed(text: str) -> str:
    depth = 1
    for mark in _BRACE_OR_ESCAPE.finditer(text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return text[: mark.start()]
    return text
