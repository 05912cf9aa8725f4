"""Time an optimiser step in tooltune, TRL and ms-swift, in turn. Run it from the checkout, on a quiet machine."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import cyclopts
from transformers import AutoConfig, AutoTokenizer

from tooltune.data.chat_format import ChatFormat
from tooltune.data.segment import distinct_tokens
from tooltune.model.hardware import choose_device, choose_dtype

from .job import Job
from .work import matrix_rate, needed_flops
from .workloads import NAMES, Workload, make_workload

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
PEERS = ("trl", "swift")
LONGEST_RETRIED_S = 300
SHAPES = {
    "qwen2.5-7b": {"hidden_size": 3584, "intermediate_size": 18944, "layers": 28, "heads": 28, "key_heads": 4},
    "qwen2.5-14b": {"hidden_size": 5120, "intermediate_size": 13824, "layers": 48, "heads": 40, "key_heads": 8},
}
Words = Annotated[tuple[str, ...], cyclopts.Parameter(consume_multiple=True)]


@dataclass(frozen=True)
class Variant:
    runner: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    scaled: bool
    first_loss: float

    def __str__(self) -> str:
        return f"{'~' * self.scaled}{self.seconds:.1f} s, {self.peak_bytes / 2**30:.1f} GiB"


def variants(system: str, device: str, stage: str) -> list[Variant]:
    """The settings worth trying, the likeliest first."""
    if system in ("tooltune", "unshared"):
        return [Variant("tooltune", {"share_prefixes": system == "tooltune"})]
    if system == "swift" and stage == "grpo":
        return []
    if device == "cuda":
        recomputing = [{"activation_checkpointing": True, "per_device_train_batch_size": size} for size in (1, 4)]
        return [Variant(system, options) for options in [{}, *(recomputing if system == "trl" else [])]]
    return [Variant(system, environment=KEEP_FREED_MEMORY), Variant(system)]


def measure(job: Job, variant: Variant) -> dict[str, Any] | None:
    folder = Path(job.folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(asdict(replace(job, options=variant.options))))
    swift = Path(os.environ.get("TOOLTUNE_SWIFT", ".venv-swift/bin/swift"))
    python = swift.with_name("python") if variant.runner == "swift" else sys.executable
    done = subprocess.run(
        [python, "-m", f"{__package__}.with_{variant.runner}", folder / "job.json"],
        env=os.environ | variant.environment | {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"},
        capture_output=True,
        text=True,
    )
    result = None if done.returncode else json.loads((folder / "result.json").read_text())
    print(f"{variant}, {len(job.rows)} rows: {result or done.stderr[-1500:]}", file=sys.stderr, flush=True)
    return result


def fastest(job: Job, candidates: list[Variant], scale: float) -> Timing | None:
    timings = [
        Timing(
            scale * median(result["seconds"][1:] or result["seconds"]),
            result["peak_bytes"],
            scale != 1,
            result["first_loss"],
        )
        for variant in candidates
        if (result := measure(job, variant))
    ]
    return min(timings, key=lambda timing: timing.seconds, default=None)


def time_systems(systems: Sequence[str], workload: Workload, sample: Workload, job: Job) -> dict[str, Timing | None]:
    """On a CPU, only the faster peer gets its other settings, and not where that takes a long whole step."""

    def timed(system: str, candidates: list[Variant]) -> Timing | None:
        batch = workload if system == "tooltune" else sample
        scale = workload.tokens / batch.tokens
        # Scaling would multiply the cost of a first step.
        steps = {"least_steps": 1 if batch is workload else 2}
        return fastest(replace(job, rows=batch.rows, recipe=batch.recipe, **steps), candidates, scale)

    settings = {system: variants(system, job.device, job.stage) for system in systems}
    first = 1 if job.device == "cpu" else None
    timings = {system: timed(system, settings[system][:first]) for system in systems}
    if first and (peers := {peer: timing for peer in PEERS if (timing := timings.get(peer))}):
        peer, best = min(peers.items(), key=lambda pair: pair[1].seconds)
        other = timed(peer, settings[peer][first:]) if best.scaled or best.seconds < LONGEST_RETRIED_S else None
        timings[peer] = other if other and other.seconds < best.seconds else best
    return timings


def shaped_model(name: str, corpus: Path, folder: Path) -> str:
    """A folder with Qwen2.5's tokenizer and a config. The runners fill it with random weights."""
    shape = SHAPES[name]
    AutoTokenizer.from_pretrained(corpus / "qwen2.5-0.5b-instruct").save_pretrained(folder / name)
    AutoConfig.for_model(
        "qwen2",
        vocab_size=152064,
        hidden_size=shape["hidden_size"],
        intermediate_size=shape["intermediate_size"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["key_heads"],
    ).save_pretrained(folder / name)
    return str(folder / name)


def table_row(name: str, workload: Workload, timings: dict[str, Timing | None], full_rate_s: float) -> str:
    cells = [name, f"{workload.tokens:,}", f"{workload.tokens / distinct_tokens(workload.segments):.1f}"]
    cells += [str(timing or "not run") for timing in timings.values()]
    ours, peers = (
        timings.get("tooltune"),
        [timing.seconds for peer in PEERS if (timing := timings.get(peer))],
    )
    cells.append(f"{min(peers) / ours.seconds:.1f}x" if ours and peers else "")
    cells.append(f"{full_rate_s / ours.seconds:.0%}" if ours else "")
    return f"| {' | '.join(cells)} |"


def check_losses(name: str, timings: Collection[Timing | None], tolerance: float) -> None:
    """Systems that were timed on the same rows must have done the same work."""
    for scaled in (False, True):
        losses = [timing.first_loss for timing in timings if timing and timing.scaled == scaled]
        if losses and max(losses) - min(losses) > tolerance * max(losses):
            sys.exit(f"On {name} the first step's losses differ, so the times do not compare: {losses}")


def main(
    *,
    workloads: Words = NAMES,
    systems: Words = ("tooltune", "unshared", "trl", "swift"),
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 16,
    max_length: int = 2560,
    rank: int = 16,
    repeats: int = 2,
    seconds: float = 25,
    sample_tokens: int = 2500,
    corpus: Annotated[Path, cyclopts.Parameter(env_var="TOOLTUNE_CORPUS")],
) -> None:
    """Time an optimiser step in tooltune, TRL and ms-swift.

    Args:
        workloads: Any of drone, tau, mirorl, glaive, dpo and grpo. Also `tau-tools`, with the tool schemas, and
            `long`, tau-bench's rows joined to max_length.
        systems: `unshared` is tooltune with `share_prefixes: false`.
        model: A Hub id, a folder, or qwen2.5-7b or qwen2.5-14b for random weights of that shape.
        rows: Trajectories, pairs or episodes in a step.
        max_length: Longer rows lose their last turns.
        rank: Of the LoRA adapter, which is on every linear layer.
        repeats: Timed steps, after one to warm up.
        seconds: A system starts no more steps after this long. A whole first step so long is itself timed.
        sample_tokens: On a CPU, the systems that take one row a pass are timed on about this many tokens' worth of the
            rows. Their time is scaled to the whole step and marked with ~. Zero times whole steps.
        corpus: The folder of public data sets.
    """
    device = choose_device()
    dtype = choose_dtype(device)
    rate = matrix_rate(device.type, dtype)
    header = ["Workload", "Tokens", "Sharing", *systems, "Against the faster peer", "Share of matrix rate"]
    print(f"{model} on {device.type}, {dtype}, matrix rate {rate / 1e9:,.0f} GFLOP/s\n")
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = shaped_model(model, corpus, folder) if model in SHAPES else model
        chat = ChatFormat.load(model, "mirau")
        lora = {"r": rank, "lora_alpha": 2 * rank, "lora_dropout": 0.0, "target_modules": "all-linear"}
        setting = (model, device.type, str(dtype).removeprefix("torch."), lora, 1 + repeats, seconds)
        for name in workloads:
            workload = make_workload(name, corpus, chat, rows, max_length, folder)
            sample = workload.sample(sample_tokens) if sample_tokens and device.type == "cpu" else workload
            job = Job(workload.stage, *setting, str(folder / "job"), workload.rows, workload.recipe)
            timings = time_systems(systems, workload, sample, job)
            ideal_s = needed_flops(workload, AutoConfig.from_pretrained(model)) / rate
            print(table_row(name, workload, timings, ideal_s), flush=True)
            # Each system samples its own episodes.
            if workload.stage != "grpo":
                check_losses(name, timings.values(), 1e-3 if dtype.itemsize == 4 else 2e-2)


cyclopts.run(main)
