"""Peak memory of a merged export, against PEFT's `merge_and_unload`, on a random bfloat16 Llama. Linux only.

Memory is what the process holds beyond its imports, without pages mapped from files, which the kernel can drop.

    python bench/merge_memory.py [--layers 24] [--shard 250MB]
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tooltune.train.export import export_run


def build(folder: Path, layers: int, shard: str, tokenizer_name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 12, "num_hidden_layers": layers}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes), dtype=torch.bfloat16)
    model.save_pretrained(folder / "base", max_shard_size=shard)
    tokenizer.save_pretrained(folder / "base")
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder / "adapter", save_embedding_layers=False)


def with_tooltune(folder: Path) -> None:
    export_run(folder / "adapter", folder / "tooltune", "merged", model=str(folder / "base"), dialect="mirau")


def with_peft(folder: Path) -> None:
    model: Any = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "peft")


def peak_bytes(work: Callable[..., None], *arguments: Any) -> int:
    def held(process: psutil.Process) -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    watched, peak = psutil.Process(child.pid), 0
    while child.is_alive():
        peak = max(peak, held(watched))
        time.sleep(0.005)
    if child.exitcode:
        raise SystemExit(f"{work.__name__} failed")
    return peak - held(psutil.Process())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--shard", default="250MB")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it sets the vocabulary")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        peak_bytes(build, folder, options.layers, options.shard, options.tokenizer)
        shards = [file.stat().st_size for file in (folder / "base").glob("*.safetensors")]
        print(f"model: {sum(shards) / 1e6:.0f} MB in {len(shards)} shards of up to {max(shards) / 1e6:.0f} MB")
        for work in (with_tooltune, with_peft):
            print(f"{work.__name__}: {peak_bytes(work, folder) / 1e6:.0f} MB at the peak")


if __name__ == "__main__":
    main()
