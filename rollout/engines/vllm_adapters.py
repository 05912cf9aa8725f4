"""Handing adapters to vLLM servers as files, from any number of ranks that never speak to each other."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from filelock import AsyncFileLock

from ...data.errors import UserError
from ..endpoint import Endpoint, NotFound, Refused
from ..errors import Outage


@dataclass(eq=False)
class ServedAdapter:
    name: str
    path: Path
    policy_version: int
    requests: int = 0
    """In flight."""

    async def load(self, endpoint: Endpoint) -> None:
        try:
            await endpoint.request("/load_lora_adapter", {"lora_name": self.name, "lora_path": str(self.path)})
        except Refused as error:
            if "already been loaded" not in str(error):
                raise
        except NotFound as error:
            raise UserError(
                f"{str(error).splitlines()[0]}\nThe server must see {self.path} and allow adapter loading: start vLLM "
                "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or `tooltune serve` with --adapter-loading."
            ) from None

    async def unload(self, endpoints: Sequence[Endpoint]) -> None:
        for endpoint in endpoints:
            with suppress(NotFound, Outage):
                await endpoint.request("/unload_lora_adapter", {"lora_name": self.name})


def adapter_name(weights: Path, home: Path, policy_version: int) -> str:
    """vLLM caches prefixes by name and path, so other weights need another name. Equal weights agree on theirs."""
    digest = hashlib.sha256(bytes(home))
    for file in sorted(weights.glob("adapter_model*")):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return f"tooltune-{policy_version}-{digest.hexdigest()[:16]}"


class Handover:
    """A folder of adapters. Each rank marks those that it uses, and the last to let go of one removes it."""

    def __init__(self, folder: Path, endpoints: Sequence[Endpoint]) -> None:
        self._folder = folder.expanduser().resolve()
        self._endpoints = endpoints
        self._holder = uuid4().hex

    async def publish(self, policy_version: int, save_adapter: Callable[[Path], None]) -> ServedAdapter:
        draft = self._folder / f".draft-{self._holder}"
        draft.mkdir(parents=True)
        try:
            save_adapter(draft)
            name = await asyncio.to_thread(adapter_name, draft, self._folder, policy_version)
            adapter = ServedAdapter(name, self._folder / name, policy_version)
            async with self._lock():
                if not adapter.path.exists():
                    draft.rename(adapter.path)
                self._mark(adapter).touch()
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return adapter

    async def release(self, adapter: ServedAdapter) -> None:
        async with self._lock():
            self._mark(adapter).unlink()
            if not any(self._folder.glob(f".{adapter.name}.*")):
                await adapter.unload(self._endpoints)
                shutil.rmtree(adapter.path)

    def _mark(self, adapter: ServedAdapter) -> Path:
        return self._folder / f".{adapter.name}.{self._holder}.{id(adapter)}"

    def _lock(self) -> AsyncFileLock:
        return AsyncFileLock(self._folder / ".lock")
