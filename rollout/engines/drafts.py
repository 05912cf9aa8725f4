"""Guesses at a sequence's next tokens, from what followed the same tokens before.

A small batch leaves the hardware waiting for weights, so checking a few guesses in the same pass is nearly free, and
the markup of calls is easy to guess. Every token is still drawn from the model: a guess only saves a pass.
"""

CONTEXT = 3
MAX_ENTRIES = 2**18


class Drafter:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], tuple[int, bool]] = {}
        """What followed last time, and whether it had also the time before."""

    def learn(self, tokens: list[int]) -> None:
        """Note the last token."""
        if len(self._followers) >= MAX_ENTRIES:
            self._followers.clear()
        context = tuple(tokens[-CONTEXT - 1 : -1])
        before, _ = self._followers.get(context, (None, False))
        self._followers[context] = tokens[-1], before == tokens[-1]

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        recent = tokens[-CONTEXT:]
        guessed: list[int] = []
        while len(guessed) < limit:
            token, repeated = self._followers.get(tuple((recent + guessed)[-CONTEXT:]), (0, False))
            if not repeated:
                break
            guessed.append(token)
        return guessed
