"""Times reading and tokenising trajectories, beside TRL's preparation of the same rows.

    python bench/data_preparation.py --corpus FOLDER --rows 100000

The rows are the drone, glaive and (one in a hundred) tau-bench files, repeated. Every message but the system
prompt is made unique, so only what real data repeats can be reused. Both sides use Qwen2.5's tokenizer, and
`native` its template, as TRL does. Each measurement runs in a fresh process and leaves imports out.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from tooltune.data.chat_format import ChatFormat
from tooltune.data.dataset import DatasetSettings, prepare
from tooltune.data.openai_format import message_to_openai, tool_to_openai
from tooltune.data.reading import read_trajectories
from tooltune.data.trajectory import Message, Tool, ToolCall, Trajectory

TOKENIZER = "qwen2.5-0.5b-instruct"


def write_rows(corpus: Path, path: Path, rows: int) -> None:
    files = ("openai/drone_training.jsonl", "llamafactory/glaive_toolcall_en_demo.json")
    short = [cycle(read_trajectories(corpus / file)) for file in files]
    long = cycle(read_trajectories(corpus / "tau_bench/gpt-4o-airline.json", corpus / "tau_bench/airline_tools.json"))
    with path.open("w", encoding="utf-8") as stream:
        for number in range(rows):
            trajectory = next(long if number % 100 == 99 else short[number % 2])
            unique = [
                m if m.role == "system" else replace(m, content=f"{number} {m.content}") for m in trajectory.messages
            ]
            # Object arguments and tools as text are the form that TRL reads correctly.
            messages = [message_to_openai(message, object_arguments=True) for message in unique]
            tools = json.dumps([tool_to_openai(tool) for tool in trajectory.tools])
            stream.write(json.dumps({"messages": messages, "tools": tools}) + "\n")


def tooltune_job(corpus: Path, path: Path, dialect: str) -> Callable[[], int]:
    chat, settings = ChatFormat.load(str(corpus / TOKENIZER), dialect), DatasetSettings.model_validate(path)
    return lambda: prepare(settings, chat, pairs=False, max_length=None, tools=None, seed=0).counts["tokens"]


def trl_job(corpus: Path, path: Path) -> Callable[[], int]:
    import pyarrow.compute as pc
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(corpus / TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = AutoModelForCausalLM.from_config(Qwen2Config(num_hidden_layers=1, **sizes))
    config = SFTConfig(str(path.parent / "trl"), use_cpu=True, max_length=None, assistant_only_loss=True, report_to=[])

    def run() -> int:
        rows = load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "datasets"))
        prepared = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
        return pc.sum(pc.list_value_length(prepared.data["input_ids"])).as_py()

    return run


def long_episode_job(corpus: Path, dialect: str, turns: int) -> Callable[[], int]:
    chat, messages = ChatFormat.load(str(corpus / TOKENIZER), dialect), [Message("user", "Find it.")]
    for turn in range(turns):
        messages.append(Message("assistant", tool_calls=(ToolCall("search", {"query": f"clue {turn}"}),)))
        messages.append(Message("tool", f"Page {turn} says little of use. " * 40))
    chat.segments(Trajectory([Message("user", "Warm up."), Message("assistant", "Ready.")]))
    return lambda: sum(map(len, chat.segments(Trajectory(messages, [Tool("search")]))))


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def measure(job: Callable[[], int]) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak memory
    memory, wall, cpu = resident_mb(), time.perf_counter(), time.process_time()
    tokens = job()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([wall, cpu, tokens, int(peak.split()[1]) / 1024 - memory]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, default=os.environ.get("TOOLTUNE_CORPUS"), help="the public data sets")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", help="run the measurements whose names hold one of these words")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (corpus := options.corpus):
        parser.error("give --corpus or set TOOLTUNE_CORPUS")
    jobs: dict[str, Callable[[Path], Callable[[], int]]] = {
        "TRL": lambda path: trl_job(corpus, path),
        "tooltune native": lambda path: tooltune_job(corpus, path, "native"),
        "tooltune native, cached": lambda path: tooltune_job(corpus, path, "native"),
        "tooltune mirau": lambda path: tooltune_job(corpus, path, "mirau"),
        "one episode of 30 turns": lambda _: long_episode_job(corpus, "native", 30),
        "one episode of 300 turns": lambda _: long_episode_job(corpus, "native", 300),
    }
    if options.measure:
        return measure(jobs[options.measure[0]](Path(options.measure[1])))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        write_rows(corpus, path, options.rows)
        print(f"{options.rows:,} rows, {path.stat().st_size / 2**20:,.0f} MB\n")
        print("| Work | Wall s | CPU s | Tokens | Peak memory added, MB |\n|---|---|---|---|---|")
        environment = os.environ | {"TOOLTUNE_CACHE": folder, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
        for name in jobs:
            if not options.only or any(word in name for word in options.only):
                command = [sys.executable, __file__, "--corpus", str(corpus), "--measure", name, str(path)]
                output = subprocess.check_output(command, env=environment, text=True)
                wall, cpu, tokens, memory = json.loads(output.splitlines()[-1])
                print(f"| {name} | {wall:.3f} | {cpu:.3f} | {tokens:,} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
