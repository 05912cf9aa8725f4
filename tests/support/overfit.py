"""A tiny model that knows one tool conversation by heart, in each of the ways that clients hold it."""

from copy import deepcopy
from functools import cache
from importlib.resources import files

from support.adding import add
from support.models import build_tiny_model, tiny_tokenizer
from tooltune.data.chat_format import ChatFormat
from tooltune.data.dialects import load_dialect
from tooltune.data.trajectory import Message, ToolCall, Trajectory
from tooltune.rollout.tool import bind

QUESTION, THOUGHT, ANSWER = "Add 2 and 3.", "I will add.", "It is 5 ✓"
PLAIN_SYSTEM = "Call tools with <use_mcp_tool>."
TOOL = bind(add).schema


@cache
def chat_format(name):
    """One of our dialects, or `qwen3` for the native dialect on that template."""
    tokenizer = tiny_tokenizer()
    if name == "qwen3":
        tokenizer, name = deepcopy(tokenizer), "native"
        tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    return ChatFormat(tokenizer, load_dialect(name))


def save_overfitted(folder):
    import torch

    turns = [
        Message("user", QUESTION),
        Message("assistant", "Wait.", THOUGHT, tool_calls=(ToolCall("add", {"a": 2, "b": 3}),)),
        Message("tool", "5"),
        Message("assistant", ANSWER),
    ]
    lessons = [
        ("mirau", Trajectory(turns, [TOOL])),
        ("qwen3", Trajectory(turns, [TOOL])),
        ("mirothinker", Trajectory([Message("system", PLAIN_SYSTEM), *turns])),
    ]
    segments = [segment for name, lesson in lessons for segment in chat_format(name).segments(lesson)]
    model = build_tiny_model("llama", max_position_embeddings=8192)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(400):
        least_sure = 0.0
        for segment in segments:
            ids, trained = torch.tensor(segment.ids).long(), torch.tensor(segment.trained_positions)
            logits = model(ids[None], logits_to_keep=trained - 1).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, ids[trained], reduction="none")
            losses.mean().backward()
            least_sure = max(least_sure, losses.max().item())
        if least_sure < 0.1:
            break
        optimizer.step()
        optimizer.zero_grad()
    assert least_sure < 0.1
    model.save_pretrained(folder)
    chat_format("qwen3").tokenizer.save_pretrained(folder)
    return folder


def save_random_adapter(model, folder, seed):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return folder
