"""The recipe's `agent` block."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, StringConstraints, field_validator, model_validator
from pydantic_core import to_jsonable_python

from ...data.errors import suggest
from ...data.registry import register_lazy, resolve
from ...data.settings import Settings, validate
from ...data.trajectory import Trajectory
from ..episode import MAIN
from ..options import Options
from ..parameters import Parameters
from ..tools.settings import ToolSettings
from .prompts import Section, check_prompts, read_prompts, variables_shown
from .rollback import RollbackSettings
from .skills import TOOL_NAME, SkillSettings
from .window import ContextSettings, training_views

if TYPE_CHECKING:
    from ..settings import PlaySettings

_INPUTS = ("file_content", "hints", "first_message")
_OUTPUTS = ("summary", "boxed_answer", "llm_answer", "failure_summary")
_WRITES = {"file_content": "attachments", "hints": "hints", "failure_summary": "failures"}
_OF_A_CONVERSATION = ("system_prompt", "environment_tools", "tools", "skills", "sub_agents", "context", "rollback")

register_lazy("agent", {"loop": f"{__package__}.kinds:loop", "sequence": f"{__package__}.kinds:sequence"})
register_lazy("processor", {name: f"{__package__}.processors:{name}" for name in _INPUTS + _OUTPUTS})


class ProcessorSettings(Settings):
    """An entry in a list of processors. A bare string is the name."""

    name: str
    """A built-in processor, or an async function of your own as `file.py:function`."""
    options: Options = Field(default_factory=dict)
    """Passed to the function by name."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def build(self) -> Callable[[Any], Awaitable[None]]:
        function = resolve("processor", self.name)
        parameters = Parameters(function, hidden={"context"})
        return partial(function, **parameters.check_options(self.options, f"Processor '{self.name}'"))


class BudgetSettings(Settings):
    """Limits on a whole episode: every agent, model, attempt and withdrawn turn."""

    max_turns: int | None = Field(default=None, ge=1)
    """Turns sampled."""
    max_completion_tokens: int | None = Field(default=None, ge=1)
    """Tokens sampled. The turn that crosses it is finished."""


class NodeSettings(Settings):
    """One agent."""

    type: str = "loop"
    """`loop` calls tools until it answers, and `sequence` runs `steps`. Name your own as `file.py:function`."""
    description: str = ""
    """What a sub-agent is for, as its caller reads it."""
    model: str | None = None
    """One of `agent.models`. By default, the model of the agent that runs this one."""
    system_prompt: str | None = None
    """Plain text, used for tasks that bring none. By default, the dialect's."""
    prompts: dict[str, Section] = Field(default_factory=dict)
    """Jinja templates by section, or the path of a YAML file of them."""
    variables: dict[str, Any] = Field(default_factory=dict)
    """Passed to prompts and to the chat template: mirau's `agent_config` and `env`, MiroThinker's `date`."""
    max_turns: int = Field(default=16, ge=1)
    """Assistant turns in an attempt. Withdrawn turns do not count."""
    max_attempts: int = Field(default=1, ge=1, le=100)
    """Start afresh after an attempt that ends without an answer, up to this many attempts in all."""
    tool_timeout_s: float = Field(default=300, gt=0)
    """A call that takes longer comes back as an error. Calls to sub-agents are not timed."""
    environment_tools: list[str] | None = None
    """The environment's tools that this agent is given. By default, all."""
    tools: list[ToolSettings] = Field(default_factory=list)
    """Tools of its own."""
    skills: SkillSettings = Field(default_factory=SkillSettings)
    """Skills that it is offered as tools."""
    sub_agents: list[str] = Field(default_factory=list)
    """Names in `agent.agents`, offered as tools."""
    steps: list[str] = Field(default_factory=list)
    """Of a `sequence`: names in `agent.agents`, run in order."""
    context: ContextSettings = Field(default_factory=ContextSettings)
    """How much of its tool results the model is shown."""
    rollback: RollbackSettings | None = None
    """Withdraw malformed, truncated, refusing and duplicate turns."""
    input_processors: list[ProcessorSettings] = Field(default_factory=list)
    """Run before each attempt: `file_content`, `hints`, `first_message` or your own."""
    output_processors: list[ProcessorSettings] = Field(default_factory=list)
    """Run after each attempt: `summary`, `boxed_answer`, `llm_answer`, `failure_summary` or your own."""

    @field_validator("rollback", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @field_validator("variables")
    @classmethod
    def _as_json(cls, variables: dict[str, Any]) -> dict[str, Any]:
        return to_jsonable_python(variables)  # YAML reads 2025-12-01 as a date, which a saved row could not hold.

    @field_validator("prompts", mode="before")
    @classmethod
    def _from_file(cls, given: Any) -> Any:
        return read_prompts(Path(given).expanduser()) if isinstance(given, str) else given

    @field_validator("prompts")
    @classmethod
    def _check_prompts(cls, prompts: dict[str, Section]) -> dict[str, Section]:
        check_prompts(prompts)
        return prompts

    @model_validator(mode="after")
    def _refuse_what_would_do_nothing(self) -> Self:
        if self.type in ("loop", "sequence") and bool(self.steps) != (self.type == "sequence"):
            raise ValueError("`type: sequence` and `steps` go together")
        for key in _OF_A_CONVERSATION if self.type == "sequence" else ():
            if getattr(self, key) != NodeSettings.model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"a sequence has no conversation of its own, so set `{key}` on its steps")
        inputs, outputs = (
            [entry.name for entry in listed] for listed in (self.input_processors, self.output_processors)
        )
        for name in [name for name in inputs if name in _OUTPUTS] + [name for name in outputs if name in _INPUTS]:
            raise ValueError(f"'{name}' belongs in {'output' if name in _OUTPUTS else 'input'}_processors")
        if "first_message" in inputs and set(inputs[inputs.index("first_message") + 1 :]) & set(_INPUTS):
            raise ValueError("list `first_message` once, after `file_content` and `hints`, whose text it uses")
        if "failure_summary" in outputs and self.max_attempts == 1:
            raise ValueError("`failure_summary` writes for the next attempt, so set max_attempts to 2 or more")
        for name in _WRITES.keys() & {*inputs, *outputs}:
            if not any(_WRITES[name] in variables_shown(self.prompts, shown) for shown in ("system", "first_message")):
                raise ValueError(f"prompts.first_message never uses `{_WRITES[name]}`, which '{name}' writes")
        return self

    @property
    def models_used(self) -> set[str]:
        built_in = [
            entry for entry in self.input_processors + self.output_processors if entry.name in _INPUTS + _OUTPUTS
        ]
        return {str(name) for name in (self.model, *(entry.options.get("model") for entry in built_in)) if name}


class AgentSettings(NodeSettings):
    """The harness around the model: the main agent, and what its whole graph shares."""

    agents: dict[Annotated[str, StringConstraints(pattern=TOOL_NAME)], NodeSettings] = Field(default_factory=dict)
    """The agents that `sub_agents` and `steps` can name, at any depth."""
    models: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Other models by name, each with a recipe's keys: `model`, `engine`, `dialect`... They are never trained."""
    budget: BudgetSettings = Field(default_factory=BudgetSettings)
    """Limits on the whole graph."""

    @property
    def nodes(self) -> dict[str, NodeSettings]:
        return {MAIN: self, **self.agents}

    def model_settings(self, name: str) -> "PlaySettings":
        from ..settings import PlaySettings  # It has an `agent` block, so it imports this module.

        for key in {"agent", "environment"} & set(self.models[name]):
            raise ValueError(f"models.{name}: `{key}` belongs at the top of the recipe")
        return validate(PlaySettings, self.models[name], f"agent.models.{name}")

    def reachable(self) -> Iterator[tuple[str, NodeSettings]]:
        nodes, waiting = self.nodes, [MAIN]
        for name in waiting:
            waiting += [child for child in dict.fromkeys(_children(nodes[name])) if child not in waiting]
            yield name, nodes[name]

    def training_views(self, trajectory: Trajectory) -> list[Trajectory]:
        """SFT or DPO data under the context policy: each turn is trained once, in the context it would be shown."""
        return list(training_views(self.context, trajectory))

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        if MAIN in self.agents:
            raise ValueError(f"'{MAIN}' is the name of the top agent, so it cannot be a key of `agents`")
        nodes = self.nodes
        try:
            TopologicalSorter({name: _children(node) for name, node in nodes.items()}).prepare()
        except CycleError as error:
            raise ValueError(f"the agents form a cycle: {' -> '.join(reversed(error.args[1]))}") from None
        for name, node in nodes.items():
            for child in _children(node):
                if child not in nodes:
                    raise ValueError(f"{name} runs '{child}', which is not in `agents`. {_nearest(child, self.agents)}")
                if child in node.sub_agents and not nodes[child].description:
                    raise ValueError(f"agents.{child} needs a `description`, which tells {name} when to call it")
            for model in node.models_used - set(self.models):
                raise ValueError(f"{name} uses '{model}', which is not in `models`. {_nearest(model, self.models)}")
        for model in self.models:
            self.model_settings(model)
        return self


def _children(node: NodeSettings) -> list[str]:
    return node.sub_agents + node.steps


def _nearest(name: str, defined: dict[str, Any]) -> str:
    return suggest(name, defined) if defined else "Define it there."
