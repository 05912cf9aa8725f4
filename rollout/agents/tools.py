"""What one agent can call: the environment's tools, its own, its skills and its sub-agents."""

from typing import Any

from ...data.errors import UserError, suggest
from ...data.trajectory import Message, Tool, ToolCall
from ..errors import ToolError
from ..tool import BoundTool, Toolbox
from .context import AgentContext

_SUBTASK = {
    "type": "object",
    "properties": {"subtask": {"type": "string", "description": "What to do, with all the facts that it needs."}},
    "required": ["subtask"],
}


class AgentTools:
    def __init__(self, context: AgentContext, tools: list[BoundTool]) -> None:
        run = context.run
        sandbox = run.session.sandbox if run.graph.environment.sandbox else None
        skills = [skill.bind(sandbox) for skill in run.graph.nodes[context.name].skills]
        self._sub_agents = {name: _as_tool(context, name) for name in context.settings.sub_agents}
        self._toolbox = Toolbox([*tools, *skills, *self._sub_agents.values()])
        self._timeout_s = context.settings.tool_timeout_s
        self.schemas = self._toolbox.schemas
        self.repeatable = [*self._sub_agents, *(skill.schema.name for skill in skills)]

    @classmethod
    async def open(cls, context: AgentContext) -> "AgentTools":
        run, wanted = context.run, context.settings.environment_tools
        offered = [tool.schema.name for tool in run.environment_tools]
        for name in set(wanted or ()) - set(offered):
            remedy = suggest(name, offered) if offered else "It has no tools."
            raise UserError(f"environment_tools of {context.name}: the environment has no '{name}'. {remedy}")
        tools = [tool for tool in run.environment_tools if wanted is None or tool.schema.name in wanted]
        if own_tools := run.graph.nodes[context.name].own_tools:
            tools += await own_tools(run.session)
        return cls(context, tools)

    async def call(self, call: ToolCall) -> Message:
        if call.name not in self._sub_agents:
            return await self._toolbox.call(call, self._timeout_s)
        # Not through the toolbox, which would hand the model an engine's crash as a tool's error.
        try:
            text, failed = await self._sub_agents[call.name].run(call.arguments), False
        except ToolError as error:
            text, failed = str(error), True
        return Message("tool", text, tool_call_id=call.id, name=call.name, is_error=failed)


def _as_tool(parent: AgentContext, name: str) -> BoundTool:
    graph = parent.run.graph

    async def delegate(arguments: dict[str, Any]) -> str:
        subtask = arguments.get("subtask")
        if not isinstance(subtask, str) or not subtask.strip() or len(arguments) > 1:
            raise ToolError("Bad arguments. Give one argument, `subtask`, as text.")
        caller, opening = parent.conversation and parent.conversation.transcript, [Message("user", subtask)]
        child = graph.child(parent, name, task=subtask, opening=opening, kind="sub_agent", is_main=False, caller=caller)
        ended = await graph.play(child)
        if ended.result is None:
            raise ToolError(f"{name} stopped without an answer ({ended.stop_reason.value}).")
        return ended.result

    return BoundTool(Tool(name, graph.settings.agents[name].description, _SUBTASK, "agents"), delegate)
