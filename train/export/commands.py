"""The commands that serve an export."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .plugins import SWIFT_PLUGIN, VLLM_PLUGIN
from .servers.agent import AGENT_FILE, PLUGIN_NAME
from .source import read_json

BUILT_IN_DIALECTS = ("mirau", "mirothinker", "native")
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
# By the text that gives a native template's calls away: vLLM's parser for them, and SGLang's.
_NATIVE_PARSERS = {
    "<function=": ("qwen3_coder", "qwen3_coder"),
    "<arg_key>": ("glm45", "glm45"),
    "<tool_call>": ("hermes", "qwen25"),
    "<|start_header_id|>": ("llama3_json", "llama3"),
    "[TOOL_CALLS]": ("mistral", "mistral"),
}


@dataclass(frozen=True)
class Deployment:
    name: str
    """The model's name in the API."""
    commands: dict[str, str]
    """By server. One that cannot serve this export is left out."""
    notes: list[str]


def vllm_obstacle(adapter_config: dict[str, Any]) -> str | None:
    """Why vLLM will not load this adapter."""
    if trained := adapter_config.get("modules_to_save"):
        return f"it trains {' and '.join(sorted(trained))} in full"
    if adapter_config.get("trainable_token_indices"):
        return "it trains some of the embeddings"
    if adapter_config.get("use_dora"):
        return "it uses DoRA"
    if adapter_config.get("lora_bias") or adapter_config.get("bias", "none") != "none":
        return "it trains biases"
    return f"its rank is above {_VLLM_RANKS[-1]}" if _rank(adapter_config) > _VLLM_RANKS[-1] else None


def describe_deployment(export: Path, shown_as: Path | None = None, base_shown_as: str | None = None) -> Deployment:
    """The commands name the export as `shown_as`, and an adapter's model as `base_shown_as`, where those are given."""
    place, adapter = shown_as or export, read_json(export / "adapter_config.json")
    name = re.sub(r"[^\w.-]+", "-", export.resolve().name).strip("-.") or "agent"
    base = base_shown_as or adapter.get("base_model_name_or_path", "")
    # Spelt with its folder, so that no server takes a bare name for one on the Hub.
    folder = str(place) if place.is_absolute() else f"./{place}"
    dialect, sampling = read_json(export / AGENT_FILE)["dialect"], read_json(export / "generation_config.json")
    template = (export / "chat_template.jinja").read_text(encoding="utf-8")
    local = {"--host": "127.0.0.1", "--port": 8000}

    swift = {"--model": base, "--adapters": folder} if adapter else {"--model": folder}
    swift |= {"--external_plugins": f"{folder}/{SWIFT_PLUGIN}", "--model_type": PLUGIN_NAME, "--template": PLUGIN_NAME}
    swift |= {"--served_model_name": name, "--use_hf": "true", "--infer_backend": "transformers"}
    swift |= {"--verbose": "false"}  # or it logs every conversation
    swift |= {f"--{key}": sampling[key] for key in _SAMPLING}

    vllm: dict[str, Any] = {"--served-model-name": name}
    sglang: dict[str, Any] = {"--model-path": folder, "--served-model-name": name}
    obstacle = vllm_obstacle(adapter)
    if adapter and not obstacle:
        rank = next(rank for rank in _VLLM_RANKS if rank >= _rank(adapter))
        vllm = {"--served-model-name": f"{name}-base", "--enable-lora": None, "--lora-modules": f"{name}={folder}"}
        vllm |= {"--max-lora-rank": rank, "--tokenizer": folder, "--generation-config": folder}
        sglang = {"--model-path": base, "--served-model-name": "base", "--tokenizer-path": folder}
        sglang |= {"--enable-lora": None, "--lora-paths": f"{name}={folder}"}

    notes = []
    parsers = next((parsers for text, parsers in _NATIVE_PARSERS.items() if text in template), None)
    if (export / VLLM_PLUGIN).is_file():
        vllm |= {"--enable-auto-tool-choice": None}
        for kind, flag in (("tool", "--tool-call-parser"), ("reasoning", "--reasoning-parser")):
            vllm |= {f"--{kind}-parser-plugin": f"{folder}/{VLLM_PLUGIN}", flag: PLUGIN_NAME}
        notes.append(f"SGLang has no parser for the {dialect} dialect, and returns calls as text.")
    elif dialect == "native" and parsers:
        vllm |= {"--enable-auto-tool-choice": None, "--tool-call-parser": parsers[0]}
        sglang |= {"--tool-call-parser": parsers[1]}
    else:
        notes.append("vLLM and SGLang return calls as text until you add a --tool-call-parser for this model.")

    commands = {"tooltune": shlex.join(["tooltune", "serve", folder, "--name", name])}
    if dialect in BUILT_IN_DIALECTS:
        commands["ms-swift"] = _command(["swift", "deploy"], swift | local)
    if obstacle:
        notes = [
            f"vLLM will not load this adapter, because {obstacle}. Export with `--format merged` to use it or SGLang."
        ]
    else:
        commands["vLLM"] = _command(["vllm", "serve", base if adapter else folder], vllm | local)
        commands["SGLang"] = _command(["python", "-m", "sglang.launch_server"], sglang | local)
        if adapter:
            notes.append(f"On SGLang ask for the model `base:{name}`, and send the sampling values with each request.")
    return Deployment(name, commands, notes)


def _rank(adapter_config: dict[str, Any]) -> int:
    return max([adapter_config.get("r", 0), *(adapter_config.get("rank_pattern") or {}).values()])


def _command(program: list[str], options: dict[str, Any]) -> str:
    lines = [shlex.join(program)]
    for flag, value in options.items():
        words = flag if value is None else shlex.join([flag, str(value)])
        if len(lines[-1]) + len(words) < 96:
            lines[-1] += f" {words}"
        else:
            lines.append(f"  {words}")
    return " \\\n".join(lines)
