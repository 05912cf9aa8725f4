"""Random trees of segments, and the plain computation that ours must equal."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from support.models import build_tiny_model
from tooltune.data.segment import Segment

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_segments(seed, count=6, longest_branch=20):
    """Each continues a prefix of an earlier one, or starts afresh. Some are prefixes or copies of others."""
    random = np.random.default_rng(seed)
    sequences = [np.empty(0, np.int32)]
    for _ in range(count):
        stem = sequences[random.integers(len(sequences))]
        stem = stem[: random.choice([len(stem), random.integers(len(stem) + 1)])]
        fresh = random.integers(0 if len(stem) > 1 else 2, longest_branch) * (len(stem) < 2 or random.random() < 0.8)
        sequences.append(np.concatenate([stem, random.integers(3, 512, fresh, dtype=np.int32)]))
    segments = []
    for ids in sequences[1:]:
        weights = (random.random(len(ids)) < 0.5).astype(np.float32)
        weights[random.integers(1, len(ids))], weights[0] = 1, 0
        segments.append(Segment(ids, weights))
    return segments


def after_context(segments, length):
    """The same segments, behind one untrained prefix."""
    ids, weights = np.random.default_rng(length).integers(3, 512, length, dtype=np.int32), np.zeros(length, np.float32)
    return [Segment(np.concatenate([ids, s.ids]), np.concatenate([weights, s.weights])) for s in segments]


def adapted_model(architecture, base_config=None, **lora):
    """A stock PEFT model whose adapter, norms and biases do something."""
    base = build_tiny_model(architecture, attn_implementation="eager", **base_config or {})
    for weight in base.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    config = LoraConfig(
        task_type="CAUSAL_LM", r=4, **{"target_modules": "all-linear", "init_lora_weights": False} | lora
    )
    return get_peft_model(base, config).to(DEVICE)


def plain_logprobs(model, ids, temperature=1.0):
    """The log-prob of every token but the first, from one ordinary forward pass."""
    ids = torch.as_tensor(np.array(ids), dtype=torch.long, device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
