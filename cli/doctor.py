"""`tooltune doctor`: what this machine supports."""

import asyncio
import platform
from importlib.metadata import PackageNotFoundError, version
from json import dumps
from typing import Any, get_args

from ..rollout.sandboxes import SandboxSettings, why_unavailable
from ..rollout.sandboxes.settings import SandboxName

LIBRARIES = (
    *("tooltune", "torch", "transformers", "peft", "trl", "accelerate", "datasets", "pydantic-monty", "mcp"),
    *("deepspeed", "bitsandbytes", "wandb", "vllm"),
)


def doctor(*, json: bool = False) -> None:
    """Report the device, the libraries and which sandboxes start here.

    Args:
        json: Print one JSON object.
    """
    report = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        **_hardware(),
        "libraries": {name: _version(name) for name in LIBRARIES},
        "sandboxes": {name: _try_sandbox(name) for name in get_args(SandboxName)},
    }
    print(dumps(report, indent=2) if json else _as_text(report))


def _hardware() -> dict[str, Any]:
    import torch

    from ..model.hardware import choose_device, choose_dtype

    device = choose_device()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "device": device.type,
        "dtype": str(choose_dtype(device)).removeprefix("torch."),
        "gpus": [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB)" for gpu in gpus],
    }


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _try_sandbox(name: SandboxName) -> dict[str, Any]:
    problem = asyncio.run(why_unavailable(SandboxSettings(name=name)))
    return {"available": problem is None, "problem": problem}


def _as_text(report: dict[str, Any]) -> str:
    sections = {
        "Machine": {key: report[key] for key in ("python", "platform", "device", "dtype")}
        | {"gpus": ", ".join(report["gpus"]) or "none"},
        "Libraries": {name: found or "not installed" for name, found in report["libraries"].items()},
        "Sandboxes": {name: found["problem"] or "ready" for name, found in report["sandboxes"].items()},
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {name:<16}{value}" for name, value in rows.items())])
        for title, rows in sections.items()
    )
