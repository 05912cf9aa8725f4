"""The agents and adapters on offer. A request picks among them by id, and can name no model or path of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...data.errors import UserError, suggest
from ...rollout.settings import PlaySettings
from ...train.recipe import parse_overrides
from ...train.settings import Recipe
from ..target import find_target
from .reading import NotFound
from .runs import Run, Runs

BASE_MODEL = "none"


@dataclass(frozen=True)
class Agent:
    id: str
    model: str
    dialect: str
    playable: bool
    """False for a run that has saved no adapter yet. Its tokenizer can still be used."""
    has_tokenizer: bool
    """False behind a chat endpoint."""
    adapters: list[str]
    """Those in the runs folder that were trained on this model, in this dialect."""


class Agents:
    def __init__(self, runs: Runs, sources: Sequence[str], overrides: Sequence[str]) -> None:
        self._runs, self._overrides = runs, overrides
        # A mistyped key stops the start, rather than the first message.
        if unknown := [keys[0] for keys, _ in parse_overrides(overrides) if keys[0] not in Recipe.model_fields]:
            raise UserError(
                f"There is no option or recipe key '{unknown[0]}'. {suggest(unknown[0], Recipe.model_fields)}"
            )
        self._named = {source: find_target(source, overrides).settings for source in sources}

    def all(self) -> list[Agent]:
        trained = [run for run in self._runs.all() if run.kind in ("sft", "dpo", "grpo") and run.model and run.dialect]
        saved = {run.id: self._saved_adapters(run) for run in trained}

        def agent(id: str, model: str, dialect: str, *, playable: bool = True, engine: str = "local") -> Agent:
            fitting = [run for run in trained if (_place(str(run.model)), run.dialect) == (_place(model), dialect)]
            adapters = [name for run in fitting for name in saved[run.id]] if engine == "local" else []
            return Agent(id, model, dialect, playable, engine != "openai", adapters)

        named = [agent(id, one.model, one.dialect, engine=one.engine.name) for id, one in self._named.items()]
        return named + [
            agent(run.id, str(run.model), str(run.dialect), playable=self._newest(run.id) is not None)
            for run in trained
            if run.id not in self._named
        ]

    def find(self, id: str, adapter: str | None = None) -> Agent:
        if not (agent := next((agent for agent in self.all() if agent.id == id), None)):
            raise NotFound(f"There is no agent '{id}'. Start `tooltune ui` on its runs folder, or with --agent.")
        if adapter not in (None, BASE_MODEL, *agent.adapters):
            raise NotFound(f"There is no adapter '{adapter}' for {agent.model} in the {agent.dialect} dialect.")
        return agent

    def settings(self, id: str, adapter: str | None) -> PlaySettings:
        """`adapter` is None for the agent's own."""
        self.find(id, adapter)
        if id in self._named:
            settings = self._named[id]
        elif newest := self._newest(id):
            settings = find_target(str(newest), self._overrides).settings
        else:
            raise UserError(f"The run '{id}' has saved no adapter yet.")
        if adapter is None:
            return settings
        if settings.engine.name != "local":
            raise UserError(f"This agent uses the {settings.engine.name} engine, so its adapter cannot be changed.")
        path = None if adapter == BASE_MODEL else str(self._runs.folder.root / adapter)
        return settings.model_copy(update={"adapter": path})

    def _saved_adapters(self, run: Run) -> list[str]:
        path = self._runs.folder.root / run.id
        folders = [path / "adapter", path / "best-adapter", *_checkpoints(path)]
        return [self._runs.folder.name_of(folder) for folder in folders if self._is_adapter(folder)]

    def _newest(self, run: str) -> Path | None:
        path = self._runs.folder.root / run
        return next(filter(self._is_adapter, [path / "adapter", *_checkpoints(path)]), None)

    def _is_adapter(self, folder: Path) -> bool:
        return self._runs.folder.holds(folder / "adapter_config.json")


def _checkpoints(run: Path) -> list[Path]:
    """The newest first."""
    return sorted(run.glob("checkpoint-*"), key=lambda folder: (len(folder.name), folder.name), reverse=True)


def _place(model: str) -> Path:
    """The same for two spellings of one folder."""
    return Path(model).expanduser().resolve()
