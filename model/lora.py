"""PEFT's LoRA layer with fewer passes over the activations. Weights, names and files stay PEFT's."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class FusedLoraLinear(lora.Linear):
    def plain_factors(self) -> tuple[Tensor, Tensor, float] | None:
        """(A, B, scale) when the layer is exactly `base(x) + scale * B A x`."""
        if self.disable_adapters or self.merged or len(self.active_adapters) != 1:
            return None
        name = self.active_adapters[0]
        if name not in self.lora_A or name in self.lora_variant:
            return None
        down: Any = self.lora_A[name]
        up: Any = self.lora_B[name]
        drops = self.training and not isinstance(self.lora_dropout[name], nn.Identity)
        # ZeRO-3 gathers a weight only when its own module is called.
        sharded = hasattr(down.weight, "ds_id")
        return None if drops or sharded or up.bias is not None else (down.weight, up.weight, self.scaling[name])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        factors = None if args or kwargs else self.plain_factors()
        if factors is None:
            return super().forward(x, *args, **kwargs)
        output: Any = _LoraProduct.apply(x, self.base_layer.weight, self.base_layer.bias, *factors)
        return output


def fuse_lora_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear and is_frozen_linear(layer.base_layer):
            layer.__class__ = FusedLoraLinear


def is_frozen_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(weight.requires_grad for weight in layer.parameters())


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        rows = x.reshape(-1, x.shape[-1])
        low_rank = (rows @ down.T).mul_(scale)
        output = nn.functional.linear(x, weight, bias)
        output.view(len(rows), -1).addmm_(low_rank, up.T)
        ctx.save_for_backward(rows, low_rank, weight, down, up)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        rows, low_rank, weight, down, up = ctx.saved_tensors
        by_output = gradients[0].reshape(len(rows), -1)
        by_low_rank = (by_output @ up).mul_(ctx.scale)
        by_input = None
        if ctx.needs_input_grad[0]:
            by_input = (by_output @ weight).addmm_(by_low_rank, down).view(*gradients[0].shape[:-1], -1)
        return by_input, None, None, by_low_rank.T @ rows, (low_rank.T @ by_output).T, None
