"""A view of a model for sampling. It shares the weights but not the training state."""

import copy

import torch
from torch import Tensor, nn

from .hardware import free_bytes
from .lora import plain_factors


class PackedLinear(nn.Module):
    """A weight laid out once for oneDNN. A plain product repacks it at every call, which a few rows cannot repay."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
        self.offset = None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.offset, "none", [], "")


@torch.no_grad()
def snapshot(model: nn.Module) -> nn.Module:
    """Take a new one after each update: on a CPU it holds merged copies of the weights."""
    weight = next(model.parameters())
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # Merging into bfloat16 would round small updates away, and the sampler would drift from the trainer.
    packs = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return _view(model, packs and free_bytes(weight.device) > 3 * weight_bytes)


def _view(module: nn.Module, packs: bool) -> nn.Module:
    view = copy.copy(module)
    view.training = False
    if packs and (factors := plain_factors(view)):
        return PackedLinear(torch.addmm(factors.weight, factors.up, factors.down, alpha=factors.scale), factors.bias)
    if packs and isinstance(view, nn.Linear) and view.weight.dtype == torch.float32:
        return PackedLinear(view.weight, view.bias)
    # Adapter variants read their children's weights, so those stay as they are.
    packs = packs and not hasattr(module, "base_layer") and not hasattr(module, "original_module")
    view._modules = {name: None if child is None else _view(child, packs) for name, child in module._modules.items()}
    return view
