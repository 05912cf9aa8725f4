"""PEFT's LoRA layer with fewer passes over the activations. Weights, names and files stay PEFT's."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn


class Factors(NamedTuple):
    """Of a layer that is exactly `x W' + bias + scale * x A' B'`."""

    weight: Tensor
    bias: Tensor | None
    down: Tensor
    up: Tensor
    scale: float


class FusedLoraLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        factors = None if args or kwargs else plain_factors(self)
        if factors is None:
            return super().forward(x, *args, **kwargs)
        (output,) = _products(x.reshape(-1, x.shape[-1]), [factors])
        return output.view(*x.shape[:-1], -1)


def fuse_lora_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear and is_frozen_linear(layer.base_layer):
            layer.__class__ = FusedLoraLinear


def is_frozen_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(weight.requires_grad for weight in layer.parameters())


def plain_factors(layer: nn.Module) -> Factors | None:
    if not isinstance(layer, FusedLoraLinear) or layer.disable_adapters or layer.merged:
        return None
    name, *others = layer.active_adapters or [""]
    if others or name not in layer.lora_A or name in layer.lora_variant:
        return None
    base: Any = layer.base_layer
    down: Any = layer.lora_A[name]
    up: Any = layer.lora_B[name]
    drops = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
    # ZeRO-3 gathers a weight only when its own module is called.
    if drops or hasattr(down.weight, "ds_id") or up.bias is not None:
        return None
    return Factors(base.weight, base.bias, down.weight, up.weight, layer.scaling[name])


def project(rows: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Several layers' outputs for one input, which their adapters then read once between them."""
    factors = list(filter(None, map(plain_factors, layers)))
    return _products(rows, factors) if len(factors) == len(layers) else [layer(rows) for layer in layers]


def gated_projection(gate: Tensor, rows: Tensor, layer: nn.Module) -> Tensor:
    """`layer(silu(gate) * rows)`. The backward pass finds that input again, which saves a third of the activations."""
    factors = plain_factors(layer)
    output: Any = _GatedProduct.apply(gate, rows, *factors) if factors else layer(nn.functional.silu(gate) * rows)
    return output


def _products(rows: Tensor, layers: list[Factors]) -> Any:
    return _Products.apply(rows, *chain(*layers))


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *factors: Any) -> tuple[Tensor, ...]:
        size = len(Factors._fields)
        layers = [Factors(*factors[start : start + size]) for start in range(0, len(factors), size)]
        return _forward(ctx, rows, layers, kept=[rows])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return _backward(ctx, saved[0], saved[1:], gradients, ctx.needs_input_grad[0])


class _GatedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, rows: Tensor, *factors: Any) -> Tensor:
        return _forward(ctx, nn.functional.silu(gate).mul_(rows), [Factors(*factors)], kept=[gate, rows])[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        gate, rows, *saved = ctx.saved_tensors
        opened = nn.functional.silu(gate)
        by_product, *by_factors = _backward(ctx, opened * rows, saved, gradients, by_rows_needed=True)
        by_rows = opened.mul_(by_product)
        by_gate = torch.ops.aten.silu_backward(by_product.mul_(rows), gate, grad_input=by_product)
        return by_gate, by_rows, *by_factors


def _forward(ctx: Any, rows: Tensor, layers: list[Factors], kept: Iterable[Tensor]) -> tuple[Tensor, ...]:
    downs = torch.cat([layer.down for layer in layers]).to(rows.dtype)
    ups = [layer.up.to(rows.dtype) for layer in layers]
    low_ranks = rows @ downs.T
    ctx.ranks, ctx.scales = [len(layer.down) for layer in layers], [layer.scale for layer in layers]
    ctx.save_for_backward(*kept, low_ranks, downs, *ups, *(layer.weight for layer in layers))
    return tuple(
        nn.functional.linear(rows, layer.weight, layer.bias).addmm_(low_rank, up.T, alpha=layer.scale)
        for layer, low_rank, up in zip(layers, low_ranks.split(ctx.ranks, 1), ups, strict=True)
    )


def _backward(
    ctx: Any, rows: Tensor, saved: Sequence[Tensor], gradients: Sequence[Tensor], by_rows_needed: bool
) -> tuple[Any, ...]:
    """The gradient of the rows, then those of each layer's factors."""
    low_ranks, downs, *matrices = saved
    ups, weights = matrices[: len(gradients)], matrices[len(gradients) :]
    by_low_ranks = torch.cat([by @ (up * scale) for by, up, scale in zip(gradients, ups, ctx.scales, strict=True)], 1)
    by_downs = (rows.T @ by_low_ranks).T.split(ctx.ranks)
    by_ups = (by.T @ low_rank for by, low_rank in zip(gradients, low_ranks.split(ctx.ranks, 1), strict=True))
    by_factors = [
        (None, None, by_down, by_up.mul_(scale), None)
        for by_down, by_up, scale in zip(by_downs, by_ups, ctx.scales, strict=True)
    ]
    by_rows = None
    if by_rows_needed:
        by_rows = by_low_ranks @ downs
        for by, weight in zip(gradients, weights, strict=True):
            by_rows.addmm_(by, weight)
    return by_rows, *chain(*by_factors)
