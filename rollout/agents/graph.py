"""The agents of a recipe, made ready once for all its episodes."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from ...data.errors import UserError
from ...data.registry import resolve
from ..environment import NO_SANDBOX, Environment, Session
from ..policy import Policy
from ..tool import BoundTool
from ..tools.settings import open_tools
from .context import AgentContext
from .settings import AgentSettings, NodeSettings, ProcessorSettings
from .skills import Skill, find_skills

Stage = Callable[[AgentContext], Awaitable[None]]


@dataclass
class Node:
    stages: list[Stage]
    """Its input processors, and then the agent itself."""
    output_processors: list[Stage]
    skills: list[Skill]
    own_tools: Callable[[Session], Awaitable[list[BoundTool]]] | None = None

    @classmethod
    def build(cls, settings: NodeSettings) -> "Node":
        inputs = list(settings.input_processors)
        if "first_message" not in [entry.name for entry in inputs]:
            inputs.append(ProcessorSettings(name="first_message"))
        return cls(
            [*(entry.build() for entry in inputs), resolve("agent", settings.type)],
            [entry.build() for entry in settings.output_processors],
            find_skills(settings.skills),
        )


class Graph:
    def __init__(self, settings: AgentSettings, environment: Environment, policy: Policy) -> None:
        self.settings = settings
        self.environment = environment
        self.policies: dict[str | None, Policy] = {None: policy}
        self.nodes = check_agents(settings, environment)
        self._started = not settings.models and not any(node.tools for _, node in settings.reachable())

    async def start(self, resources: AsyncExitStack) -> None:
        """Open the agents' own tools, and the other models."""
        for name, settings in self.settings.reachable():
            if settings.tools:
                self.nodes[name].own_tools = await resources.enter_async_context(open_tools(settings.tools))
        for name in self.settings.models:
            from ..players import open_policy  # It builds players, so it imports this module.

            opened = open_policy(self.settings.model_settings(name), self.environment)
            self.policies[name] = await resources.enter_async_context(opened)
        self._started = True

    async def play(self, first: AgentContext) -> AgentContext:
        """Run an agent with its processors until an attempt has a result or none is left. Returns that attempt."""
        if not self._started:
            raise RuntimeError("These agents have tools or models of their own, so use `async with Player(...)`.")
        node, run = self.nodes[first.name], first.run
        for attempts_left in reversed(range(first.settings.max_attempts)):
            # Every attempt holds the same list of `failures`, which is how one speaks to the next.
            context = replace(first, opening=list(first.opening), attachments={}, attempts_left=attempts_left)
            for stage in node.stages:
                await stage(context)
            if context.conversation:
                context.conversation.transcript.stop_reason = context.stop_reason
            run.closing = context.is_main
            for processor in node.output_processors:
                await processor(context)
            run.closing = False
            if context.result is not None or context.is_last_attempt:
                run.shared[context.name] = context.result or ""
                return context
        raise AssertionError("The last attempt returns.")

    def child(self, parent: AgentContext, name: str, **particular: Any) -> AgentContext:
        settings = self.settings.agents[name]
        model, variables = settings.model or parent.model, parent.variables | settings.variables
        return AgentContext(parent.run, name, settings, model=model, variables=variables, **particular)


def check_agents(settings: AgentSettings, environment: Environment) -> dict[str, Node]:
    """Find every agent, processor, skill and tool, or raise UserError. No model is needed."""
    nodes = {name: Node.build(node) for name, node in settings.reachable()}
    for name, node in settings.reachable():
        scripts = [skill.schema.name for skill in nodes[name].skills if skill.script is not None]
        in_sandbox = scripts + [entry.name for entry in node.tools if entry.build().needs_sandbox]
        if in_sandbox and environment.sandbox is None:
            raise UserError(f"The agent {name} has '{in_sandbox[0]}'. {NO_SANDBOX}")
    return nodes
