"""Forward passes that bring their own plan of who sees whom, and the attention function that follows it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..data.errors import UserError
from .llama_layer import fuse_decoder_layers, selects_final_rows

ATTENTION_NAME = "tooltune"

AttentionPlan = Callable[[nn.Module, Tensor, Tensor, Tensor, float, int | None], Tensor]
"""(layer, query, key, value, scale, sliding window) to output. Tensors are (1, heads, tokens, head size)."""


def accept_plans(model: PreTrainedModel) -> None:
    model.set_attn_implementation(ATTENTION_NAME)
    fuse_decoder_layers(model)


def run_decoder(
    decoder: nn.Module, ids: Tensor, positions: Tensor, plan: AttentionPlan, wanted: Tensor | None = None
) -> Tensor:
    """The final hidden state of each token in one flat row, or of the `wanted` ones."""
    selects = selects_final_rows(decoder)
    # transformers passes a 4-D mask through. Given none, it would build a dense one from the positions.
    unused_mask = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=ids.device)
    output = decoder(
        input_ids=ids[None],
        position_ids=positions[None],
        attention_mask=unused_mask,
        use_cache=False,
        attention_plan=plan,
        **({"final_rows": wanted} if selects else {}),
    )
    hidden = output.last_hidden_state[0]
    return hidden if selects or wanted is None else hidden[wanted]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_plan: AttentionPlan | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_plan is None:
        if attention_mask is not None and attention_mask.shape[-1] < key.shape[2]:
            raise UserError(f"{type(module).__name__} drops the attention plan. Set `share_prefixes: false`.")
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return attention_plan(module, query, key, value, scale, options.get("sliding_window")).transpose(1, 2), None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)
