"""A script: reads [answer, expected] a line, and prints whether they are equal. Each comparison runs in a fork."""

import json
import logging
import os
import signal
import sys

from math_verify import LatexExtractionConfig, parse, verify

# Processor time, so that a busy machine never turns a right answer into a wrong one.
CPU_SECONDS = 3


def equal(answer: str, expected: str) -> bool:
    # First match only: otherwise a number found somewhere inside an unreadable answer would count.
    given, wanted = (
        parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], "no_fallback", "first_match", 0)
        for text in (answer, expected)
    )
    return verify(wanted, given, timeout_seconds=0)


def equal_within_limit(answer: str, expected: str) -> bool:
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            status = 0 if equal(answer, expected) else 1
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    logging.disable()
    equal(r"\frac{\sqrt{2}}{2} + x^2", "1.5")  # Forks inherit the parser's caches and the lazy imports.
    for line in sys.stdin:
        print(json.dumps(equal_within_limit(*json.loads(line))), flush=True)
