"""The `dataset:` block of a recipe."""

from pathlib import PurePath
from typing import Any, Literal

from pydantic import Field, model_validator

from .settings import Settings

TurnFinding = Literal[
    "unknown_tool", "invalid_arguments", "malformed_call", "repeated_turn", "looping_text", "failed_call"
]
Finding = Literal[TurnFinding, "call_without_result", "result_without_call", "duplicate", "too_long"]
Column = Literal["messages", "tools", "system", "prompt", "response", "chosen", "rejected", "task_id", "reward"]


class Source(Settings):
    path: str = Field(min_length=1)
    """A file, folder, glob or Hub id (`org/name`, `org/name:split` or `org/name:config:split`)."""
    weight: float = Field(default=1.0, gt=0, le=1000)
    """How often an epoch sees each row: 2 is twice, 0.25 is a random quarter of them."""
    tools: str | None = None
    """A file of schemas for rows that carry none, in place of the recipe's `tools`."""
    columns: dict[Column, str] = Field(default_factory=dict)
    """This source's names for our columns, over those of the data set."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": str(given)} if isinstance(given, str | PurePath) else given


class DatasetSettings(Settings):
    """A path, a list of sources, or a mapping of these keys, where `path` may stand for a single source."""

    sources: list[Source] = Field(min_length=1)
    """Where the rows are."""
    columns: dict[Column, str] = Field(default_factory=dict)
    """The data's names for our columns, such as `messages: dialog`."""
    system: str | None = None
    """The system prompt of rows that have none."""
    replace_system: bool = False
    """Use `system` for every row, in place of its own."""
    variables: dict[str, Any] = Field(default_factory=dict)
    """Template variables of rows that do not set them: `agent_config`, `env`, `date`, `enable_thinking`."""
    min_reward: float | None = None
    """Keep only rows with at least this reward (for a pair, on the chosen side)."""
    keep_failed: bool = False
    """SFT: also train on rows whose `success` is false, and on episodes that were cut short."""
    drop: list[Finding] = Field(default_factory=list)
    """Leave out rows with any of these findings of `tooltune data inspect` (for a pair, on the chosen side)."""
    untrained_turns: list[TurnFinding] = Field(default=["malformed_call"])
    """Keep assistant turns with these findings as context only. A pair's rejected side is left as it is."""
    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read, instead of stopping."""
    validation: float | str | None = Field(default=None, union_mode="left_to_right")
    """A share of the rows to hold out, below 1, or a source of held-out rows."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, given: Any) -> Any:
        if isinstance(given, str | PurePath | list):
            given = {"sources": given}
        if isinstance(given, dict):
            if "path" in given and "sources" not in given:
                given = {"sources" if key == "path" else key: value for key, value in given.items()}
            if isinstance(given.get("sources"), str | PurePath | dict):
                given = given | {"sources": [given["sources"]]}
        return given

    @model_validator(mode="after")
    def _check(self) -> "DatasetSettings":
        if isinstance(self.validation, float) and not 0 <= self.validation < 1:
            raise ValueError(f"validation must be a path, or a share from 0 to below 1 (got {self.validation})")
        if self.replace_system and self.system is None:
            raise ValueError("replace_system needs a system prompt in 'system'")
        return self
