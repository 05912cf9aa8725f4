import logging
from itertools import chain

import numpy as np
import pytest
import torch

from support.segments import DEVICE, adapted_model, after_context, plain_logprobs, random_segments
from tooltune.model import head, partial_attention
from tooltune.model.checkpointing import enable_activation_checkpointing
from tooltune.model.flex_attention import BLOCK, FlexTreeAttention
from tooltune.model.head import Scoring
from tooltune.model.llama_layer import selects_final_rows
from tooltune.model.loading import as_tree_model
from tooltune.model.tree import build_tree, model_inputs
from tooltune.model.tree_model import trunk_step
from tooltune.model.trunk import Trunk

SHARING = ["llama", "qwen2", "qwen3", "qwen3_moe", "sliding", "mixed_sliding"]


def gradients(model, logprobs):
    coefficients = torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model.zero_grad()
    (logprobs * coefficients).mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_equals_plain(stock, model, segments, temperature=1.0):
    expected = torch.cat([plain_logprobs(stock, s.ids, temperature)[s.trained_positions - 1] for s in segments])
    found = []
    for group in [segments] if model.shares_prefixes else [[segment] for segment in segments]:
        tree = build_tree(group)
        found.append(model(tree=tree, scoring=Scoring(temperature))[0][np.concatenate(tree.predictions)])
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4, rtol=0)
    expected_gradients = gradients(stock, expected)
    assert max(gradient.abs().max() for gradient in expected_gradients.values()) > 1e-2
    torch.testing.assert_close(gradients(model, torch.cat(found)), expected_gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(30))
def test_a_node_sees_exactly_the_tokens_before_it(seed):
    segments = random_segments(seed)
    tree = build_tree(segments)
    prefixes = {tuple(model_inputs(s)[:end]) for s in segments for end in range(1, len(model_inputs(s)) + 1)}
    assert len(tree) == len(prefixes)
    for segment, predictions in zip(segments, tree.predictions, strict=True):
        for position, prediction in zip(segment.trained_positions, predictions, strict=True):
            node = tree.predictors[prediction]
            seen = [key for key in range(node + 1) if node < tree.subtree_ends[key]]
            assert [*tree.ids[seen], tree.targets[prediction]] == segment.ids[: position + 1].tolist()
            assert tree.depths[seen].tolist() == list(range(position))


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("trunk", [0, 256, 512])
def test_the_blocks_for_cuda_hide_nothing_that_a_node_sees(trunk, window):
    tree = build_tree(after_context(random_segments(trunk, longest_branch=400), trunk + 5))
    plan = FlexTreeAttention(tree, trunk, torch.device("cpu"))
    mask = plan._block_mask(window)
    assert mask.seq_lengths == (plan.padded_length - trunk, plan.padded_length)
    seen = mask.mask_mod(0, 0, torch.arange(mask.seq_lengths[0])[:, None], torch.arange(mask.seq_lengths[1]))
    nodes = np.arange(len(tree))
    expected = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_ends)
    expected &= tree.depths[:, None] - tree.depths < (window or len(tree))
    assert (seen[: len(tree) - trunk, : len(tree)].numpy() == expected[trunk:]).all()
    blocks = seen.view(-1, BLOCK, plan.padded_length // BLOCK, BLOCK).transpose(1, 2).flatten(2)
    assert mask.to_dense()[0, 0][blocks.any(-1)].all()
    for row, count, unmasked in zip(blocks, mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True):
        assert row[unmasked[:count]].all()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", SHARING)
def test_tree_logprobs_and_gradients_equal_unshared(architecture, checkpointing):
    stock, model = adapted_model(architecture).train(), as_tree_model(adapted_model(architecture)).train()
    assert model.shares_prefixes
    if checkpointing:
        enable_activation_checkpointing(model)
    for seed in range(5):
        assert_equals_plain(stock, model, random_segments(seed))
    # Branches longer than the kernels' blocks.
    assert_equals_plain(stock, model, random_segments(7, count=4, longest_branch=700))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("architecture", "lora"), [*((name, {}) for name in SHARING), ("llama", {"target_modules": ["down_proj"]})]
)
def test_trees_on_one_trunk_equal_unshared(architecture, lora, checkpointing):
    stock, model = adapted_model(architecture, **lora), as_tree_model(adapted_model(architecture, **lora)).train()
    if checkpointing:
        enable_activation_checkpointing(model)
    embedded = []
    model.get_input_embeddings().register_forward_hook(lambda *_: embedded.append(True))
    for seed in range(3):
        trunk = Trunk(trunk_step(DEVICE), trees=3)
        segments = after_context(random_segments(seed, longest_branch=20 + 150 * seed), trunk.length + seed)
        for group in segments[:3], segments[3:4], segments[4:]:
            tree = build_tree(group)
            expected = torch.cat([plain_logprobs(stock, s.ids)[s.trained_positions - 1] for s in group])
            found = model(tree=tree, trunk=trunk)[0][np.concatenate(tree.predictions)]
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
            for logprobs in found, expected:
                logprobs.mean().backward()
    assert len(embedded) == 3 * (1 + 3)
    found, expected = ([weight.grad for weight in each.parameters() if weight.requires_grad] for each in (model, stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_devices_without_a_fused_kernel_get_the_same(architecture, monkeypatch):
    monkeypatch.setattr(partial_attention, "_has_fused_kernel", lambda query: False)
    assert_equals_plain(adapted_model(architecture), as_tree_model(adapted_model(architecture)), random_segments(1))


@pytest.mark.parametrize("threads", [1, 3, 4, 8])
@pytest.mark.parametrize("architecture", ["llama", "mixed_sliding"])
def test_any_number_of_threads_gets_the_same(architecture, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    segments = after_context(random_segments(threads, count=3, longest_branch=100), 900)
    assert_equals_plain(adapted_model(architecture), as_tree_model(adapted_model(architecture)), segments)


@pytest.mark.parametrize(
    ("architecture", "config", "fused"),
    [
        *((name, {}, name != "qwen3_moe") for name in SHARING),
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, True),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_the_fused_layer_is_used_where_it_equals_the_stock_one(architecture, config, fused):
    stock, model = adapted_model(architecture, config), as_tree_model(adapted_model(architecture, config))
    assert selects_final_rows(model.get_decoder()) == fused
    (segment,) = segments = random_segments(5, count=1)
    assert_equals_plain(stock, model, segments)
    torch.testing.assert_close(*(plain_logprobs(each, segment.ids) for each in (model, stock)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_in_bfloat16_the_gradient_is_as_near_the_true_one_as_the_stock_models(architecture):
    def flat_gradient(model, logprobs):
        return torch.cat([gradient.flatten() for gradient in gradients(model, logprobs).values()])

    segments = random_segments(6, longest_branch=200)
    exact, stock, model = (adapted_model(architecture) for _ in range(3))
    for weight in chain(stock.parameters(), model.parameters()):
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    true, plain = (
        flat_gradient(each, torch.cat([plain_logprobs(each, s.ids)[s.trained_positions - 1] for s in segments]))
        for each in (exact, stock)
    )
    tree = build_tree(segments)
    ours = flat_gradient(model, as_tree_model(model)(tree=tree)[0][np.concatenate(tree.predictions)])
    assert (ours - true).norm() < 1.25 * (plain - true).norm() < 0.1 * true.norm()


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["input_layernorm"]},
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["mlp"]},
        {"target_modules": ["q_proj", "v_proj", "up_proj"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 3, "gate_proj": 5}},
        {"use_dora": True},
        {"use_rslora": True},
    ],
)
def test_chunks_temperature_and_adapter_variants(lora, monkeypatch):
    monkeypatch.setattr(head, "DEFAULT_LOGITS_PER_CHUNK", 512 * 5)
    stock, model = adapted_model("llama", **lora), as_tree_model(adapted_model("llama", **lora))
    assert_equals_plain(stock, model, random_segments(2), temperature=0.6)


@pytest.mark.parametrize(("architecture", "reason"), [("softcapped", "soft-capping"), ("recurrent", "conv")])
def test_a_model_that_cannot_share_takes_the_unshared_path_and_says_why(architecture, reason, caplog):
    with caplog.at_level(logging.WARNING):
        model = as_tree_model(adapted_model(architecture))
    assert reason in caplog.text
    assert_equals_plain(adapted_model(architecture), model, random_segments(3))
    with pytest.raises(ValueError, match="forks"):
        model(tree=build_tree(random_segments(3)))


def test_dropout_is_not_shared(caplog):
    assert not as_tree_model(adapted_model("llama", lora_dropout=0.1)).shares_prefixes
    assert "dropout" in caplog.text


def test_entropy_is_that_of_the_whole_distribution():
    (segment,) = random_segments(4, count=1)
    _, entropies = as_tree_model(adapted_model("llama"))(tree=build_tree([segment]), scoring=Scoring(entropy=True))
    logits = adapted_model("llama")(input_ids=torch.tensor(segment.ids[None], device=DEVICE).long()).logits[0]
    expected = torch.distributions.Categorical(logits=logits).entropy()[segment.trained_positions - 1]
    torch.testing.assert_close(entropies, expected.detach(), atol=1e-4, rtol=0)
