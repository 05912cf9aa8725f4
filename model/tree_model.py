"""A PEFT model whose forward pass scores the trained tokens of a tree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModelForCausalLM
from torch import Tensor, nn

from .attention import AttentionPlan, run_decoder
from .branch_attention import BranchAttention
from .flex_attention import SHORTEST_ROW, FlexTreeAttention
from .head import Scoring, TokenScores, score_hidden, score_logits
from .sharing import transforms_logits
from .tree import Tree
from .trunk import Trunk

REFERENCE = "reference"


class TreeModel(PeftModelForCausalLM):
    shares_prefixes: bool = False
    """If not, every tree must be one unforked segment."""

    def forward(  # type: ignore[override]
        self,
        *args: Any,
        tree: Tree | None = None,
        scoring: Scoring | None = None,
        trunk: Trunk | None = None,
        **kwargs: Any,
    ) -> Any:
        """Given a tree, the (log-probs, entropies) of its predictions. Otherwise PEFT's usual forward pass."""
        if tree is None:
            return super().forward(*args, **kwargs)
        # A plain tuple, because DeepSpeed rebuilds whatever a forward pass returns.
        return tuple(self._score(tree, scoring or Scoring(), trunk))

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

    def _score(self, tree: Tree, scoring: Scoring, trunk: Trunk | None) -> TokenScores:
        model: Any = self.get_base_model()
        device = model.get_input_embeddings().weight.device
        ids, predictors, targets = (
            torch.as_tensor(array, device=device) for array in (tree.ids, tree.predictors, tree.targets)
        )
        if self.shares_prefixes:
            hidden = _run_tree(model.get_decoder(), tree, trunk, device)
        elif len(tree.branches) > 1:
            raise ValueError("This model cannot share prefixes, but the tree forks.")
        elif transforms_logits(model):
            logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=predictors).logits[0]
            return score_logits(logits if len(logits) == len(targets) else logits[predictors], targets, scoring)
        else:
            hidden = model.get_decoder()(input_ids=ids[None], use_cache=False).last_hidden_state[0, predictors]
        vocabulary = model.config.get_text_config().vocab_size
        return score_hidden(model.get_output_embeddings(), hidden, targets, scoring, vocabulary)


def trunk_step(device_type: str) -> int:
    """A trunk's length must be a multiple of this."""
    return SHORTEST_ROW if device_type == "cuda" else 8


def _run_tree(decoder: nn.Module, tree: Tree, trunk: Trunk | None, device: torch.device) -> Tensor:
    """The hidden state that makes each prediction."""
    start = trunk.length if trunk else 0
    if trunk and not trunk.computed:
        ids, depths, plan = _row(tree.trunk(start), 0, device)
        run_decoder(decoder, ids, depths, trunk.recording(plan), wanted=depths[:1])
    ids, depths, plan = _row(tree, start, device)
    predictors = torch.as_tensor(tree.predictors - start, device=device)
    return run_decoder(decoder, ids, depths, trunk.preceding(plan) if trunk else plan, predictors)


def _row(tree: Tree, start: int, device: torch.device) -> tuple[Tensor, Tensor, AttentionPlan]:
    """The ids, depths and attention of the nodes from `start` on."""
    ids, depths = (torch.as_tensor(array[start:], device=device) for array in (tree.ids, tree.depths))
    if device.type != "cuda":
        return ids, depths, BranchAttention(tree, start)
    plan = FlexTreeAttention(tree, start, device)
    padding = (0, plan.padded_length - len(tree))
    return nn.functional.pad(ids, padding), nn.functional.pad(depths, padding), plan
