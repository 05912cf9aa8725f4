"""Wall time and peak memory of each command, as a user types it, on a usual input and on one ten times its size.

    python bench/commands.py [WORD ...]    # only the commands that hold one of the words

Where a model plays or trains, it is a random one with a single narrow layer, so that the time is tooltune's own.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALES = (1, 10)
ROWS, LONG_ROWS, EPISODES, TASKS, STEPS, MILLION_WEIGHTS = 1000, 200, 500, 130, 20, 135
LARGER_SHAPE = {"hidden_size": 1728, "intermediate_size": 6592, "num_attention_heads": 27, "num_key_value_heads": 9}
QUESTIONS = "--benchmark gsm8k --data questions.jsonl"
PLAYING = f"{QUESTIONS} --model tiny --dialect mirau --sandbox monty --max_completion_length 32 --agent.max_turns 1"
COMMANDS = [
    ("--help", 0, ""),
    ("doctor", 0, ""),
    ("init project", 0, ""),
    ("data inspect rows.jsonl", ROWS, "rows"),
    ("data inspect long.jsonl --model tiny --dialect mirau", LONG_ROWS, "long rows"),
    ("data render rows.jsonl --model tiny --dialect mirau --json", ROWS, "rows"),
    ("data convert rows.jsonl -o swift.jsonl --to ms-swift", ROWS, "rows"),
    ("data pairs long.jsonl -o pairs.jsonl", LONG_ROWS, "long rows"),
    ("train sft.yaml --dry-run", ROWS, "rows"),
    ("train sft.yaml", STEPS, "steps"),
    ("rollout rollout.yaml", EPISODES, "episodes"),
    (f"eval run {PLAYING} --output-dir first", TASKS, "tasks"),
    (f"eval score {QUESTIONS} --predictions wrong.jsonl --output-dir wrong", TASKS, "tasks"),
    (f"eval score {QUESTIONS} --predictions right.jsonl --output-dir right", TASKS, "tasks"),
    ("eval compare wrong right -o report.html", TASKS, "tasks"),
    (f"eval overlap rows.jsonl {QUESTIONS}", ROWS, "rows"),
    ("export adapter -o exported --model base --dialect mirau", MILLION_WEIGHTS, "million weights"),
    ("export adapter -o merged --model base --dialect mirau --format merged", MILLION_WEIGHTS, "million weights"),
]


def write_inputs(folder: Path, corpus: Path, scale: int) -> None:
    # Imported in a process of its own, since a child's peak memory starts from its parent's.
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from tooltune.data.openai_format import to_row
    from tooltune.data.reading import read_trajectories

    embeddings = AutoModelForCausalLM.from_pretrained(SMOLLM).get_input_embeddings().weight.detach()

    def write(name: str, rows: Iterable[Any]) -> None:
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def save_model(name: str, **sizes: int) -> Any:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOLLM, **sizes), dtype=torch.bfloat16)
        # Training refuses an end-of-turn token whose embedding is random.
        model.get_input_embeddings().weight.data = (
            embeddings.repeat(1, 3)[:, : model.config.hidden_size].clone().bfloat16()
        )
        model.save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder / name)
        return model

    def repeated(file: str, count: int) -> list[dict[str, Any]]:
        """Each round of the file gets its own opening and task ids, so that no row is dropped as a copy."""
        distinct = list(map(to_row, read_trajectories(corpus / file)))
        rows = []
        for number, row in enumerate(islice(cycle(distinct), count)):
            (first, *rest), lap = row["messages"], number // len(distinct)
            opening = first | {"content": f"{first['content']} ({lap})"}
            rows.append(row | {"messages": [opening, *rest], "task_id": f"{row.get('task_id', number)}-{lap}"})
        return rows

    write("rows.jsonl", repeated("xlam/hammer_toolalpaca.json", scale * ROWS))
    write("long.jsonl", repeated("tau_bench/gpt-4o-airline.json", scale * LONG_ROWS))
    questions = list(map(json.loads, (corpus / "gsm8k/test.jsonl").read_text().splitlines()))[: scale * TASKS]
    write("questions.jsonl", questions)
    answers = [row["answer"].split()[-1] for row in questions]
    for name, given in {"right": answers, "wrong": reversed(answers)}.items():
        write(f"{name}.jsonl", ({"id": str(at), "prediction": f"\\boxed{{{each}}}"} for at, each in enumerate(given)))
    model = {"model": "tiny", "dialect": "mirau"}
    training = {"stage": "sft", "dataset": "rows.jsonl", "batch_size": 4, "max_steps": scale * STEPS}
    write("sft.yaml", [model | training | {"output_dir": "sft"}])
    shop = {"name": "shop", "sandbox": "monty", "options": {"train_size": scale * EPISODES}}
    write(
        "rollout.yaml", [model | {"engine": "scripted", "environment": shop, "num_generations": 1, "output_dir": "out"}]
    )
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_model("tiny", num_hidden_layers=1, **narrow)
    base = save_model("base", **(LARGER_SHAPE if scale > 1 else {}))
    adapted = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)


def timed(command: str, folder: Path) -> str:
    environment = os.environ | {"TOOLTUNE_CACHE": str(folder / "cache")}
    with (log := folder / "log").open("w") as errors:
        started = time.perf_counter()
        words = [sys.executable, "-m", "tooltune.cli", *shlex.split(command)]
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tooltune {command} failed:\n{log.read_text()[-2000:]}")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    corpus, words = Path(os.environ["TOOLTUNE_CORPUS"]), sys.argv[1:] or [""]
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(scale)) for scale in SCALES]
        for folder, scale in zip(folders, SCALES, strict=True):
            folder.mkdir()
            with ProcessPoolExecutor(1) as child:
                child.submit(write_inputs, folder, corpus, scale).result()
        print("| Command | Usual input | Usual | Ten times |\n|---|---|---|---|")
        for command, size, unit in COMMANDS:
            if any(word in command for word in words):
                cells = [timed(command, folder) for folder in folders]
                print(f"| `{command}` | {f'{size:,} {unit}' if size else ''} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
