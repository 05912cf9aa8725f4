"""A base model may never have been trained to write the token that ends a turn, and LoRA cannot teach it to."""

from typing import Any

import torch

from ..data.chat_format import ChatFormat
from ..data.errors import UserError
from .loading import gathered


@torch.no_grad()
def check_end_of_turn(model: Any, chat: ChatFormat) -> None:
    """A token that was never a target has a row of zeros in the LM head, or the same row as other such tokens."""
    head = model.get_output_embeddings()
    if any(parameter.requires_grad for parameter in head.parameters()):
        return
    with gathered([head.weight]):
        weight = head.weight
        rare = {*chat.tokenizer.added_tokens_decoder, *range(len(chat.tokenizer), len(weight))} - {chat.end_of_turn_id}
        row = weight[chat.end_of_turn_id].float()
        others = weight[sorted(token for token in rare if token < len(weight))].float()
        untrained = row.abs().max() < 1e-12 or (torch.cosine_similarity(others, row[None]) > 0.9999).any()
    if untrained:
        raise UserError(
            f"This model was never trained to write {chat.tokenizer.decode(chat.end_of_turn_id)}, so it would never "
            "end a turn. Use its Instruct version, or set lora.modules_to_save to [embed_tokens, lm_head]."
        )
