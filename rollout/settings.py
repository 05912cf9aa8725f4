"""The part of a recipe that says how episodes are played."""

from pydantic import Field

from ..model.settings import ModelSettings
from .engines.base import Sampling
from .engines.settings import EngineSettings
from .environments.settings import EnvironmentSettings
from .loop import AgentSettings


class PlaySettings(ModelSettings):
    dialect: str = "native"
    """How tools are written: `mirau`, `mirothinker`, or `native` for the tokenizer's own template."""
    environment: EnvironmentSettings | None = None
    """The tasks, tools and verifier."""
    engine: EngineSettings = Field(default_factory=lambda: EngineSettings.model_validate({}))
    """Where the assistant's turns come from."""
    agent: AgentSettings = Field(default_factory=AgentSettings)
    """The harness around the model."""
    max_length: int | None = Field(None, ge=2)
    """The longest context, in tokens. By default, the model's."""
    max_completion_length: int = Field(1024, ge=1)
    """The longest assistant turn that is sampled, in tokens."""
    temperature: float = Field(1.0, ge=0)
    """Zero picks the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    repetition_penalty: float = Field(1.0, gt=0)
    """Above one, tokens already in the context become less likely."""
    num_generations: int = Field(1, ge=1)
    """Episodes for each task."""
    concurrency: int = Field(128, ge=1)
    """Episodes in progress at once."""
    max_outage_rate: float = Field(0.2, ge=0, le=1)
    """Stop when a larger share of episodes is lost to failing sandboxes, servers or judges."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the order of the data, the adapter's first values and all sampling."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.max_completion_length,
            temperature=self.temperature,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
        )
