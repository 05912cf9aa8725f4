"""Whether two answers are the same mathematically.

math-verify limits its time with signals, which work in a main thread only and cannot be relied on while a huge
power is being computed. So it runs in worker processes, where the kernel enforces the limit.
"""

import atexit
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from ..errors import Outage

MAX_ANSWER_CHARS = 1000
_NUMBER = re.compile(r"(?:\\?\$)?(-?(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?)\.?", re.ASCII)
# Lists that math-verify reads as one number: `10 8` (as a sum), `17 = 18`, `18 \text{ or 17}`, and `18} or 17`.
_SEVERAL = re.compile(r"^[\d.-]+(?:(?:[\s=]|\\[ ;]|\\q?quad)+[\d.-]+)+$|\d\s*\\text\w*\{[^{}]*\d|^[^{]*\}")

_slots = threading.Semaphore(4)
_idle: list[subprocess.Popen[str]] = []


def math_equal(answer: str | None, expected: str) -> bool:
    """Compare numbers or LaTeX. It blocks, and may be called from any thread."""
    if not answer or len(answer) > MAX_ANSWER_CHARS:
        return False
    answer, expected = answer.strip(), expected.strip()
    if answer == expected:
        return bool(answer)
    if (given := _plain_number(answer)) is not None and (wanted := _plain_number(expected)) is not None:
        # Relative below 1, where math-verify's rounding would make all tiny numbers equal.
        return given == wanted or abs(given - wanted) < min(1, abs(wanted)) * Decimal("1e-6")
    if _SEVERAL.search(answer):
        return False
    with _slots:
        return _ask_worker(answer, expected)


def _plain_number(text: str) -> Decimal | None:
    number = _NUMBER.fullmatch(text.replace("\\,", ",").replace("{,}", ","))
    return Decimal(re.sub("[, ]", "", number[1])) if number else None


def _ask_worker(answer: str, expected: str) -> bool:
    try:
        worker = _idle.pop()
    except IndexError:
        command = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))]
        # Its own session keeps Ctrl-C from it while a run saves.
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        print(json.dumps([answer, expected]), file=worker.stdin, flush=True)
    if not (verdict := worker.stdout.readline()):
        worker.communicate()
        raise Outage(f"The maths checker ended with status {worker.returncode}.")
    _idle.append(worker)
    return json.loads(verdict)


@atexit.register
def _stop_workers() -> None:
    while _idle:
        worker = _idle.pop()
        worker.kill()
        worker.communicate()
