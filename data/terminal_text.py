"""Text from data, models and tools, made safe to print."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """It cannot steer the terminal: its control characters are spelled out, like those that cannot be shown."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
