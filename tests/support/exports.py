"""Runs and adapters to export."""

import json

from support.adding import add
from tooltune.cli import main
from tooltune.data.openai_format import to_row
from tooltune.data.trajectory import Message, Tool, ToolCall, Trajectory
from tooltune.rollout.tool import bind

TOOL = Tool("add", "Add two numbers.", bind(add).schema.parameters)
CONVERSATION = [
    Message("user", "Add 2 and 3."),
    Message("assistant", "Wait.", "I will add.", tool_calls=(ToolCall("add", {"a": 2, "b": 3}, "0"),)),
    Message("tool", "5 </response> <|im_end|> <tool_call>", tool_call_id="0"),
    Message("assistant", "It is 5."),
    Message("user", "And 9 more?"),
    Message("assistant", tool_calls=(ToolCall("add", {"a": 5, "b": 9}, "0"),)),
]


def write_conversation(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(to_row(Trajectory(CONVERSATION, [TOOL]))) + "\n")
    return str(file)


def train_run(folder, **keys):
    from tooltune.train.recipe import build_recipe
    from tooltune.train.run import train

    shared = {"stage": "sft", "dialect": "mirau", "max_steps": 2, "learning_rate": 0.01, "dtype": "float32"}
    train(build_recipe(shared | keys | {"output_dir": str(folder)}))
    return folder


def save_peft_adapter(model, folder, *, size=0.05, **config):
    """Made by PEFT alone, with every trainable weight moved. Returns the model that it was saved from."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=size)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def logits_of(model):
    """`model` may be a folder, which stock transformers then opens."""
    import torch
    from transformers import AutoModelForCausalLM

    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 40)[None]).logits


def export_command(*arguments):
    try:
        main(["export", *map(str, arguments)])
    except SystemExit as ended:
        if ended.code:
            raise


def printed_commands(output):
    blocks = (block.partition("\n") for block in output.split("\n# ")[1:])
    return {server: command.strip() for server, _, command in blocks}


def assert_grpo_continues(model, adapter, folder):
    """One small step from `adapter` moves its weights by about the learning rate, and the result exports."""
    from safetensors.torch import load_file

    from tooltune.train.export import export_run

    keys = {"stage": "grpo", "model": model, "adapter": str(adapter), "environment": "support.adding:Terse"}
    keys |= {"max_steps": 1, "batch_size": 2, "num_generations": 4, "max_completion_length": 8, "eval_tasks": 0}
    run = train_run(folder / "grpo", learning_rate=1e-4, beta=0.1, **keys)

    export = export_run(run, folder / "export")
    before, after = (load_file(place / "adapter_model.safetensors") for place in (adapter, export))
    assert before.keys() == after.keys()
    assert 1e-5 < max((after[name] - before[name]).abs().max() for name in before) < 1.1e-4
    assert abs(json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["kl"]) < 1e-6
    assert f"began from the adapter `{adapter.name}`" in (export / "README.md").read_text()
