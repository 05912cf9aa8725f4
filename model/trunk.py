"""A prefix that several trees have in common. It goes through the model once, forwards and backwards."""

import torch
from torch import Tensor, nn

from .attention import AttentionPlan


class Trunk:
    """The first `length` tokens of the next `trees` trees. None of them may predict a trained token.

    Each tree's backward pass stops at the trunk's keys and values, and leaves its gradient there. The last tree's goes
    on through the trunk with their sum. So memory holds the trunk and one tree, however many share it.
    """

    def __init__(self, length: int, trees: int) -> None:
        self.length, self._trees_left = length, trees
        self._states: dict[nn.Module, Tensor] = {}
        self._detached: dict[nn.Module, Tensor] = {}

    @property
    def computed(self) -> bool:
        return bool(self._states)

    def recording(self, plan: AttentionPlan) -> AttentionPlan:
        """For the trunk's own forward pass."""

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            # Activation checkpointing comes here a second time.
            if self._trees_left:
                self._states[layer] = torch.stack([key, value])
            return plan(layer, query, key, value, scale, window)

        return attend

    def preceding(self, plan: AttentionPlan) -> AttentionPlan:
        """For the rest of the next tree. `plan` gets the trunk's keys and values in front of the tree's own."""
        self._trees_left -= 1
        states = self._detached_states() if self._trees_left else self._attached_states()

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            keys, values = states[layer].to(key.dtype)
            return plan(layer, query, torch.cat([keys, key], 2), torch.cat([values, value], 2), scale, window)

        return attend

    def _detached_states(self) -> dict[nn.Module, Tensor]:
        # In float32, so that summing their gradients does not round.
        self._detached = self._detached or {
            layer: state.detach().float().requires_grad_(state.requires_grad) for layer, state in self._states.items()
        }
        return self._detached

    def _attached_states(self) -> dict[nn.Module, Tensor]:
        states = dict(self._states)
        for layer, detached in self._detached.items():
            if detached.grad is not None:
                states[layer].register_hook(lambda own, earlier=detached.grad: (own + earlier).to(own.dtype))
        self._states.clear()
        self._detached = {}
        return states
