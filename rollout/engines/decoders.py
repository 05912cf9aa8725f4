"""One forward pass of the local engine: the next-token logits of its sequences."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...model.attention import accept_plans, run_decoder
from ...model.hardware import free_bytes
from ...model.snapshot import snapshot
from .cache_attention import CacheAttention, Chunk
from .prefix_cache import CachedPath, PrefixCache

TOKENS_PER_STEP = 1024


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    draft: list[int] = field(default_factory=list)
    """Guesses at what follows `tokens`."""
    path: CachedPath = field(default_factory=CachedPath)
    stock_cache: dict[str, Any] = field(default_factory=dict)


class SharedDecoder:
    """Computes each distinct prefix once: across a group, across turns, and while samples still agree."""

    def __init__(self, model: PreTrainedModel, cache_tokens: int | None) -> None:
        accept_plans(model)
        self._model = model
        self._cache = PrefixCache(cache_tokens or _tokens_that_fit(model))
        self.capacity = self._cache.capacity
        self.computed_tokens = 0
        self.refresh()

    def refresh(self) -> None:
        """The weights have changed."""
        self._cache.clear()
        self._view: Any = None

    def step(self, sequences: list[Sequence]) -> tuple[dict[Sequence, list[int]], Tensor]:
        """Logits, and for each sequence read to its end the rows after its last token and after each guess."""
        if self._view is None:
            self._view = snapshot(self._model)
        self._cache.begin_step()
        chunks: list[Chunk] = []
        ids: list[int] = []
        rows: dict[Sequence, list[int]] = {}
        last_slots: dict[int, int] = {}
        for sequence in sequences:
            tokens, path = sequence.tokens + sequence.draft, sequence.path
            # The newest token was drawn, so it may not be the one that was guessed in its place.
            path.slots = path.slots[: len(sequence.tokens) - 1]
            count = self._cache.extend(path, tokens, max(0, TOKENS_PER_STEP - len(ids)))
            if count:
                chunks.append(Chunk(path.slots, count, len(ids)))
                ids += tokens[len(path.slots) - count : len(path.slots)]
            if predicting := path.slots[len(sequence.tokens) - 1 :].tolist():
                rows[sequence] = [last_slots.setdefault(slot, len(last_slots)) for slot in predicting]
        if chunks:
            device = self._model.device
            plan = CacheAttention(self._cache, chunks, device)
            hidden = run_decoder(self._view.get_decoder(), torch.tensor(ids, device=device), plan.depths, plan)
            # With its hidden state kept too, a prompt that is wholly cached needs only the LM head.
            self._cache.write("hidden", plan.new_slots, hidden)
            self.computed_tokens += len(ids)
        if not rows:
            return rows, torch.empty(0)
        return rows, self._view.get_output_embeddings()(self._cache.read("hidden", list(last_slots)))


class StockDecoder:
    """For models that cannot share: each sequence alone, on the model's own cache."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.capacity = 2**31
        self.computed_tokens = 0
        self.refresh()

    def refresh(self) -> None:
        self._view: Any = snapshot(self._model)

    def step(self, sequences: list[Sequence]) -> tuple[dict[Sequence, list[int]], Tensor]:
        # A few at a time, since each holds a whole cache.
        running = sequences[:8]
        logits = torch.stack([self._next_logits(sequence) for sequence in running])
        return {sequence: [row] for row, sequence in enumerate(running)}, logits

    def _next_logits(self, sequence: Sequence) -> Tensor:
        state = sequence.stock_cache
        if state.get("view") is not self._view:
            state.update(view=self._view, read=0, caches={})
        ids = torch.tensor([sequence.tokens[state["read"] :]], device=self._model.device)
        output = self._view(input_ids=ids, use_cache=True, logits_to_keep=1, **state["caches"])
        # The cache's name depends on the model and on the version of transformers.
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in output]
        state["caches"] = {name: output[name] for name in names[:1]}
        state["read"] = len(sequence.tokens) if state["caches"] else 0
        self.computed_tokens += ids.shape[1]
        return output.logits[0, -1]


def _tokens_that_fit(model: PreTrainedModel) -> int:
    config: Any = model.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    values_per_token = 2 * config.num_hidden_layers * key_heads * head_size + config.hidden_size
    return min(2**20, free_bytes(model.device) // 2 // (values_per_token * model.dtype.itemsize))
