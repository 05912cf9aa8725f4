"""What every engine offers: token ids in, token ids and log-probs out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Sampling:
    """Every sampling value is explicit, so that a model's generation config cannot bias the log-probs."""

    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 1.0
    """Zero picks the likeliest token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """As sampled, with the stop token if there was one."""
    logprobs: list[float]
    """Under the distribution that was sampled from."""
    truncated: bool
    policy_version: int = 0


class Engine(ABC):
    context_length: int

    @abstractmethod
    async def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        group: str = "",
        on_token: Callable[[int], None] | None = None,
    ) -> Completion:
        """Sample one completion. Requests of one `group` share a prefix. Cancelling the call frees its place."""

    @abstractmethod
    async def update(self, policy_version: int, save_adapter: Callable[[Path], None]) -> None:
        """Sample from the newly trained adapter from now on. An engine that needs it as files calls `save_adapter`."""
