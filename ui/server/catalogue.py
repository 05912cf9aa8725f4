"""The models on offer. Each adapter has an engine of its own over one copy of the base weights."""

import asyncio
import copy
import time
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ...data.errors import UserError
from ...model.loading import attach_adapter, load_base
from ...model.settings import find_adapter
from ...rollout.engines.local import LocalEngine
from ...rollout.settings import PlaySettings
from .http import ApiError

MAX_ADAPTERS = 8


@dataclass(frozen=True)
class Served:
    name: str
    engine: LocalEngine
    root: str
    """Where its weights came from."""
    parent: str | None = None


class Catalogue:
    def __init__(self, settings: PlaySettings, name: str) -> None:
        self._settings = settings
        adapter = settings.adapter and find_adapter(settings.adapter)
        self._base = load_base(settings).eval()
        self._created = int(time.time())
        self._loading = asyncio.Lock()
        self.default = self._open(name, adapter)
        self._served = {name: self.default}

    def find(self, name: str | None) -> Served:
        if name and name not in self._served:
            offered = ", ".join(self._served)
            raise ApiError(404, f"There is no model '{name:.200}'. This server has: {offered}.", "model_not_found")
        return self._served[name] if name else self.default

    def context_length(self, served: Served) -> int:
        return min(self._settings.max_length or served.engine.context_length, served.engine.context_length)

    @property
    def active_requests(self) -> int:
        return sum(served.engine.active_requests for served in self._served.values())

    def cards(self) -> list[dict[str, Any]]:
        common = {"object": "model", "created": self._created, "owned_by": "tooltune"}
        return [
            common | {"id": one.name, "root": one.root, "parent": one.parent, "max_model_len": self.context_length(one)}
            for one in self._served.values()
        ]

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        async with self._loading:
            if name == self.default.name:
                raise UserError(f"'{name}' is the name of the server's own model.")
            if name in self._served and not replace:
                raise UserError(f"The adapter '{name}' has already been loaded.")
            if name not in self._served and len(self._served) > MAX_ADAPTERS:
                raise UserError(f"The server holds {MAX_ADAPTERS} adapters at most. Unload one first.")
            # PEFT would take anything else for a Hub id, and download it.
            if not (Path(path).is_absolute() and Path(path, "adapter_config.json").is_file()):
                raise ApiError(404, f"There is no adapter at the absolute path {path} on the server.")
            self._served[name] = await asyncio.to_thread(self._open, name, path)

    def unload(self, name: str) -> None:
        """Requests under way keep their engine until they end."""
        if self.find(name) is self.default:
            raise UserError(f"'{name}' is the name of the server's own model.")
        del self._served[name]

    def _open(self, name: str, adapter: str | None) -> Served:
        model, settings = _sharing_weights(self._base), self._settings
        if adapter is None:
            return Served(name, LocalEngine(model, settings.engine.cache_tokens), settings.model)
        tuned = attach_adapter(model, adapter, trainable=False).eval()
        return Served(name, LocalEngine(tuned, settings.engine.cache_tokens), adapter, settings.model)


def _sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the modules alone, which PEFT can change while the others are sampled from."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
