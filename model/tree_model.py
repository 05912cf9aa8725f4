"""A PEFT model whose forward pass scores the trained tokens of a tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModelForCausalLM
from torch import Tensor, nn

from .attention import run_decoder
from .branch_attention import BranchAttention
from .flex_attention import FlexTreeAttention
from .head import Scoring, TokenScores, score_hidden, score_logits
from .sharing import transforms_logits
from .tree import Tree

REFERENCE = "reference"


class TreeModel(PeftModelForCausalLM):
    shares_prefixes: bool = False
    """If not, every tree must be one unforked segment."""

    def forward(self, *args: Any, tree: Tree | None = None, scoring: Scoring | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Given a tree, the (log-probs, entropies) of its predictions. Otherwise PEFT's usual forward pass."""
        if tree is None:
            return super().forward(*args, **kwargs)
        # A plain tuple, because DeepSpeed rebuilds whatever a forward pass returns.
        return tuple(self._score(tree, scoring or Scoring()))

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Be the policy that this stage started from: the frozen copy of its adapter, or the base model."""
        if REFERENCE not in self.peft_config:
            with self.disable_adapter():
                yield
            return
        self.set_adapter(REFERENCE, inference_mode=True)
        try:
            yield
        finally:
            self.set_adapter("default")

    def _score(self, tree: Tree, scoring: Scoring) -> TokenScores:
        model: Any = self.get_base_model()
        device = model.get_input_embeddings().weight.device
        ids, depths, predictors, targets = (
            torch.as_tensor(array, device=device) for array in (tree.ids, tree.depths, tree.predictors, tree.targets)
        )
        if self.shares_prefixes:
            hidden = _run_tree(model.get_decoder(), tree, ids, depths)
        elif len(tree.branches) > 1:
            raise ValueError("This model cannot share prefixes, but the tree forks.")
        elif transforms_logits(model):
            logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=predictors).logits[0]
            return score_logits(logits if len(logits) == len(targets) else logits[predictors], targets, scoring)
        else:
            hidden = model.get_decoder()(input_ids=ids[None], use_cache=False).last_hidden_state[0]
        vocabulary = model.config.get_text_config().vocab_size
        return score_hidden(model.get_output_embeddings(), hidden[predictors], targets, scoring, vocabulary)


def _run_tree(decoder: nn.Module, tree: Tree, ids: Tensor, depths: Tensor) -> Tensor:
    if not ids.is_cuda:
        return run_decoder(decoder, ids, depths, BranchAttention(tree))
    plan = FlexTreeAttention(tree, ids.device)
    padding = (0, plan.padded_length - len(tree))
    return run_decoder(decoder, nn.functional.pad(ids, padding), nn.functional.pad(depths, padding), plan)
