"""What must stay the same for a job to go on where it stopped."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..data.errors import UserError
from .environment import Task
from .settings import PlaySettings

# These change how fast or where a job runs, and not what it gives.
_FREE_KEYS = {"concurrency", "max_outage_rate", "device"}
_FREE_CONNECTION_KEYS = {"url", "api_key_env", "timeout", "retries", "cache_tokens", "adapter_dir"}


def describe_job(settings: PlaySettings, tasks: Sequence[Task]) -> dict[str, Any]:
    described = settings.model_dump(mode="json", include=set(PlaySettings.model_fields) - _FREE_KEYS)
    described["engine"] = {key: value for key, value in described["engine"].items() if key not in _FREE_CONNECTION_KEYS}
    digest = hashlib.sha256()
    for task in tasks:
        files = {name: hashlib.sha256(content).hexdigest() for name, content in task.files.items()}
        whole = [task.id, repr(task.opening), task.answer, task.data, files]
        digest.update(json.dumps(whole, default=_plain, skipkeys=True).encode())
    return described | {
        "tasks": f"{len(tasks)} tasks, digest {digest.hexdigest()[:12]}",
        "weights": _weights_digest([settings.model, settings.adapter]),
    }


def check_identity(folder: Path, identity: Mapping[str, Any], *, save: bool = False) -> None:
    """Refuse a folder whose episodes came from other settings."""
    file = folder / "job.json"
    text = json.dumps(identity, indent=2, default=str)
    with FileLock(folder / ".job.lock"):
        if not file.exists():
            if save:
                draft = folder / ".job.json"
                draft.write_text(text, encoding="utf-8")
                draft.replace(file)
            return
        try:
            saved = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}") from None
    if changes := list(_changes(saved, json.loads(text))):
        raise UserError(
            f"{folder} holds episodes from other settings: {'; '.join(changes)}. "
            "Go back to those settings, or choose another output folder."
        )


def _changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key} was {old!r:.80} and is now {new!r:.80}"


def _plain(value: Any) -> Any:
    """Stands for a value that JSON cannot hold, the same in every process."""
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else type(value).__name__


def _weights_digest(sources: Sequence[str | None]) -> str:
    """Tells retrained weights under an old path from the old ones, by reading a few megabytes of each file."""
    digest = hashlib.sha256()
    for folder in (Path(source).expanduser() for source in sources if source):
        for file in sorted([*folder.glob("*.safetensors"), *folder.glob("adapter/*.safetensors")]):
            size, piece = file.stat().st_size, 1 << 14
            with file.open("rb") as stream:
                for start in range(0, size, max(piece, size // 256)):
                    stream.seek(start)
                    digest.update(stream.read(piece))
    return digest.hexdigest()[:12]
