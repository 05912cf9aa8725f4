"""Scorers that need no judge. Each gives an answer a mark from 0 to 1."""

import math
import re
import string
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..data.errors import UserError
from ..data.values import decoded, text_of
from ..rollout.rewards.answers import normalize
from ..rollout.rewards.maths import math_equal

_NUMBER = re.compile(r"(?<![\w.])-?\$?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
# A minus sign, a mark between digits and the marks of C++ or F# change what an answer says.
_IDLE_PUNCTUATION = re.compile(rf"(?!(?<!\w)-\d|(?<=\d)[./:-]\d|[+#]){_PUNCTUATION.pattern}")


@dataclass(frozen=True)
class Rule:
    name: str
    mark: Callable[[str, str], float]
    """Of an answer and the reference."""


def quasi_exact(answer: str, reference: str, ignored: re.Pattern[str] = _PUNCTUATION) -> bool:
    """GAIA's rule. The reference decides whether the answer is read as a number, a list or a text."""
    if _as_float(reference) is None and re.search("[,;]", reference):
        given, wanted = re.split("[,;]", answer), re.split("[,;]", reference)
        return len(given) == len(wanted) and all(map(_same_item, given, wanted))
    if _as_float(reference) is None and (bare := ignored.sub("", reference)).strip():
        return _squeezed(ignored.sub("", answer)) == _squeezed(bare)
    return _same_item(answer, reference)


def same_number(answer: str, reference: str) -> bool:
    """GSM8K's rule. Prose counts if its conclusion holds one number, and only one."""
    conclusion = re.split(r"(?i)####|=|\banswer\b|\n|\.\s+(?=\S)", answer.strip())[-1]
    numbers = {number.replace("$", "") for number in _NUMBER.findall(conclusion)}
    if re.search(r"\\[a-z]|\d\s*[/^]\s*\d", conclusion):
        return math_equal(conclusion, reference)
    return len(numbers) == 1 and math_equal(numbers.pop(), reference)


def forecast_mark(answer: str, reference: str) -> float:
    """FutureX's rules: F1 for choices, a squared error for a number, and overlap for a ranking."""
    wanted = _listed(reference) if reference.startswith("[") or _is_choice(_listed(reference)) else [reference]
    if len(wanted) == 1 and (truth := _as_amount(wanted[0])) is not None:
        guess, tolerance = _as_amount(answer.strip("[]")), 0.05 * abs(truth)
        if guess is None or abs(guess - truth) >= tolerance:
            return float(guess == truth)
        return 1 - ((guess - truth) / tolerance) ** 2
    given = _listed(answer)
    shared = len(set(given) & set(wanted))
    if len(wanted) == 1:
        return float(normalize(wanted[0]) in (normalize(answer), *(given if len(given) == 1 else ())))
    if _is_choice(wanted):
        return 2 * shared / (len(set(given)) + len(set(wanted)))
    return 1.0 if given == wanted else 0.8 * len(set(given[: len(wanted)]) & set(wanted)) / len(wanted)


GAIA = Rule("strict (GAIA's quasi-exact match)", quasi_exact)
STRICT = Rule("strict (equal number, list or text)", partial(quasi_exact, ignored=_IDLE_PUNCTUATION))
NUMBER = Rule("equal number", same_number)
FORECAST = Rule("FutureX's rules, with a tolerance of 5% on numbers", forecast_mark)


def _same_item(answer: str, reference: str) -> bool:
    number = _as_float(reference)
    return _squeezed(answer) == _squeezed(reference) if number is None else _as_amount(answer) == number


def _squeezed(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).lower().split())


def _as_amount(text: str) -> float | None:
    return _as_float(re.sub("[$%,]", "", text))


def _as_float(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _listed(text: str) -> list[str]:
    try:
        items = decoded(text, "A list") if text.startswith("[") else None
    except UserError:
        items = None
    parts = map(text_of, items) if isinstance(items, list) else re.split("[,，、]", text.strip("[]"))
    return [normalize(part) for part in parts if part.strip()]


def _is_choice(items: list[str]) -> bool:
    return all(len(item) == 1 and item in string.ascii_lowercase for item in items)
