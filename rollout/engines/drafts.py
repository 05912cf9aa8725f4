"""Guesses at a sequence's next tokens, from what followed the same tokens before.

A pass reads all the weights and each sequence's keys, whatever its length, and the markup of calls is easy to guess.
Every token is still drawn from the model: a guess only saves a pass.
"""

from collections.abc import Container, Iterator

CONTEXTS = (4, 12)
MAX_ENTRIES = 2**17
# A token's chance after a context starts from its chance after a shorter one, which counts as this many sightings.
DOUBT = 2.0


class Drafter:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], dict[int, int]] = {}
        """How often each token has followed a context."""

    def learn(self, tokens: list[int]) -> None:
        """Note the last token."""
        if len(self._followers) >= MAX_ENTRIES:
            self._followers.clear()
        for length in CONTEXTS:
            counts = self._followers.setdefault(tuple(tokens[-length - 1 : -1]), {})
            counts[tokens[-1]] = counts.get(tokens[-1], 0) + 1

    def guesses(self, tokens: list[int], least_chance: float, stop_ids: Container[int]) -> Iterator[int]:
        """For as long as there is this chance that all are right."""
        recent, all_right = tokens[-CONTEXTS[-1] :], 1.0
        while known := [counts for length in CONTEXTS if (counts := self._followers.get(tuple(recent[-length:])))]:
            token, chance = max(known[-1], key=known[-1].__getitem__), 0.0
            for counts in known:
                chance = (counts.get(token, 0) + DOUBT * chance) / (sum(counts.values()) + DOUBT)
            if token in stop_ids or (all_right := all_right * chance) < least_chance:
                return
            recent.append(token)
            yield token
