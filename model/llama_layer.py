"""The decoder layer that Llama, Mistral and Qwen have in common, with fewer passes over the activations.

It serves forward passes that bring an attention plan. Any other call runs the stock layer.
"""

from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .lora import gated_projection, project

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class LlamaLayer(nn.Module):
    self_attn: Any
    mlp: Any
    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **named: Any) -> Tensor:
        if (plan := named.get("attention_plan")) is None:
            return super().forward(hidden_states, *args, **named)
        attention, mlp, hidden = self.self_attn, self.mlp, hidden_states[0]
        projected = project(_normed(hidden, self.input_layernorm), attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (each.view(1, len(hidden), -1, attention.head_dim) for each in projected)
        if hasattr(attention, "q_norm"):
            query, key = _normed(query, attention.q_norm), _normed(key, attention.k_norm)
        cos, sin = (each[:, :, None] for each in named["position_embeddings"])
        heads: Any = _Rotation.apply(query, cos, sin), _Rotation.apply(key, cos, sin), value
        attended = plan(attention, *(each.transpose(1, 2) for each in heads), attention.scaling, _window(attention))
        attended = attended.transpose(1, 2).reshape(len(hidden), -1)
        if named["final_rows"] is not None and attention.layer_idx == attention.config.num_hidden_layers - 1:
            hidden, attended = hidden[named["final_rows"]], attended[named["final_rows"]]
        hidden = hidden + attention.o_proj(attended)
        gate, up = project(_normed(hidden, self.post_attention_layernorm), mlp.gate_proj, mlp.up_proj)
        return (hidden + gated_projection(gate, up, mlp.down_proj))[None]


def fuse_decoder_layers(model: Any) -> None:
    if model.config.model_type not in FAMILIES or model.config.hidden_act != "silu":
        return
    layers = model.get_decoder().layers
    parts = (getattr(layer, name, None) for layer in layers for name in ("self_attn", "mlp"))
    # Code that comes with a model may keep a family's name and change its layer. So may `modules_to_save`.
    if all(type(part).__module__.startswith("transformers.") for part in chain(layers, parts)):
        for layer in layers:
            layer.__class__ = _fused(type(layer))


def selects_final_rows(decoder: Any) -> bool:
    """Whether the last layer, past its attention, computes only the `final_rows` that it is given."""
    return any(isinstance(layer, LlamaLayer) for layer in getattr(decoder, "layers", ()))


@cache
def _fused(stock: type) -> type:
    return type(stock.__name__, (LlamaLayer, stock), {"__module__": __name__})


def _window(attention: Any) -> int | None:
    config = attention.config
    return config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)


def _normed(x: Tensor, norm: Any) -> Any:
    # A norm that is trained has a wrapper, and ZeRO-3 gathers a weight only when its module is called.
    if norm._modules or norm.weight.requires_grad or hasattr(norm.weight, "ds_id"):
        return norm(x)
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return torch.mul(x, factor, out=torch.empty_like(x)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        by_unit = gradients[0].float() * weight
        along_x = torch.linalg.vecdot(by_unit, x.float())[..., None].mul_(factor.square()).div_(x.shape[-1])
        return by_unit.addcmul_(x, along_x, value=-1).mul_(factor).to(x.dtype), None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _rotated(gradients[0], *ctx.saved_tensors, direction=-1), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    rotated, half = x * cos, x.shape[-1] // 2
    rotated[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    rotated[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return rotated
