"""The steps of an export."""

import logging
from pathlib import Path
from typing import Literal, get_args

import torch
from peft import load_peft_weights
from safetensors.torch import save_file

from ...data.chat_format import ChatFormat
from ...data.dialects import load_dialect
from ...data.errors import UserError, suggest
from .card import write_card
from .check import Reference, load_tokenizer
from .commands import BUILT_IN_DIALECTS
from .defaults import write_defaults
from .destination import new_folder
from .merge import merge
from .plugins import write_plugins
from .source import Source, find_source, read_json, write_json

logger = logging.getLogger(__name__)

Format = Literal["adapter", "merged"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]

# How far an export's logits may be from the trained ones, as a share of how far training moved them.
_EXACT, _ROUNDED = 0.01, 0.1


def export_run(
    run: Path,
    output: Path,
    format: Format = "adapter",
    *,
    model: str | None = None,
    dialect: str | None = None,
    dtype: Dtype = "auto",
) -> Path:
    """Write and check the export, and return `output`. `model` and `dialect` stand in for the run's own."""
    if format not in get_args(Format):
        raise UserError(f"There is no format '{format}'. {suggest(format, get_args(Format))}")
    if format == "adapter" and dtype != "auto":
        raise UserError("--dtype is for --format merged. An adapter is written as it was trained.")
    source = find_source(Path(run), model, dialect)
    with new_folder(Path(output).expanduser().resolve()) as folder:
        chat = ChatFormat(load_tokenizer(source), load_dialect(source.dialect))
        reference = Reference(source, chat)
        if format == "adapter":
            error = _write_adapter(source, folder, reference)
        else:
            error = _write_merged(source, folder, reference, dtype)
        write_defaults(source, chat, folder)
        reference.check_prompt(folder)
        if source.dialect in BUILT_IN_DIALECTS:
            write_plugins(folder, chat.dialect.name)
        write_card(source, folder, effect=reference.effect, error=error)
    return Path(output)


def _write_adapter(source: Source, folder: Path, reference: Reference) -> float:
    weights = load_peft_weights(str(source.adapter), device="cpu")
    # Copied, because safetensors refuses the shared tensors that a .bin file may hold.
    weights = {name: weight.clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    naming = {"base_model_name_or_path": source.model, "task_type": "CAUSAL_LM", "inference_mode": True}
    write_json(folder / "adapter_config.json", source.adapter_config | naming)
    return _accepted(reference.error_of(folder), reference, _EXACT)


def _write_merged(source: Source, folder: Path, reference: Reference, dtype: Dtype) -> float:
    merge(source, folder, None if dtype == "auto" else getattr(torch, dtype))
    error = reference.error_of(folder)
    config = read_json(folder / "config.json")
    if (config.get("dtype") or config.get("torch_dtype")) == "float32":
        return _accepted(error, reference, _EXACT)
    if dtype == "auto" and not error <= _ROUNDED * reference.effect:
        logger.warning(
            f"Rounding to the base model's dtype changes the logits by {error / reference.effect:.0%} of what "
            "training did, so the merged model is written in float32. Serve it in float32, or export the adapter."
        )
        for file in folder.iterdir():
            file.unlink()
        return _write_merged(source, folder, reference, "float32")
    return _accepted(error, reference, _ROUNDED, " Use --dtype float32, or export the adapter.")


def _accepted(error: float, reference: Reference, share: float, remedy: str = "") -> float:
    # The constant is float32's own noise.
    if not error <= share * reference.effect + 1e-4:
        raise UserError(
            f"The export was not kept: its logits differ from the trained adapter's by {error:.2g}, "
            f"and training moved them by {reference.effect:.2g}.{remedy}"
        )
    return error
