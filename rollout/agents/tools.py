"""What one agent can call: the environment's tools, its own, its skills and its sub-agents."""

from ...data.errors import UserError, suggest
from ...data.trajectory import Message, Tool, ToolCall
from ..tool import Toolbox
from .context import AgentContext

_SUBTASK = {
    "type": "object",
    "properties": {"subtask": {"type": "string", "description": "What to do, with all the facts that it needs."}},
    "required": ["subtask"],
}


class AgentTools:
    def __init__(self, context: AgentContext, toolbox: Toolbox) -> None:
        self._context = context
        self._toolbox = toolbox
        graph, sub_agents = context.run.graph, list(dict.fromkeys(context.settings.sub_agents))
        for tool in toolbox.schemas:
            if tool.name in sub_agents:
                raise UserError(f"The agent {context.name} has both a tool and a sub-agent named '{tool.name}'.")
        delegates = [Tool(name, graph.settings.agents[name].description, _SUBTASK, "agents") for name in sub_agents]
        self.schemas = toolbox.schemas + delegates
        self.repeatable = sub_agents + [skill.schema.name for skill in graph.nodes[context.name].skills]

    @classmethod
    async def open(cls, context: AgentContext) -> "AgentTools":
        run, wanted = context.run, context.settings.environment_tools
        offered = [tool.schema.name for tool in run.environment_tools]
        for name in set(wanted or ()) - set(offered):
            remedy = suggest(name, offered) if offered else "It has no tools."
            raise UserError(f"environment_tools of {context.name}: the environment has no '{name}'. {remedy}")
        tools = [tool for tool in run.environment_tools if wanted is None or tool.schema.name in wanted]
        node = run.graph.nodes[context.name]
        if node.own_tools:
            tools += await node.own_tools(run.session)
        sandbox = run.session.sandbox if run.graph.environment.sandbox else None
        return cls(context, Toolbox(tools + [skill.bind(sandbox) for skill in node.skills]))

    async def call(self, call: ToolCall) -> Message:
        if call.name not in self._context.settings.sub_agents:
            return await self._toolbox.call(call, self._context.settings.tool_timeout_s)
        # Not through the toolbox, which would hand the model an engine's crash as a tool's error.
        text, failed = await self._delegate(call)
        return Message("tool", text, tool_call_id=call.id, name=call.name, is_error=failed)

    async def _delegate(self, call: ToolCall) -> tuple[str, bool]:
        parent, subtask = self._context, call.arguments.get("subtask")
        if not isinstance(subtask, str) or not subtask.strip() or len(call.arguments) > 1:
            return "Bad arguments. Give one argument, `subtask`, as text.", True
        graph, caller = parent.run.graph, parent.conversation.transcript if parent.conversation else None
        opening = [Message("user", subtask)]
        ended = await graph.play(
            graph.child(
                parent, call.name, task=subtask, opening=opening, kind="sub_agent", is_main=False, caller=caller
            )
        )
        if ended.result is None:
            return f"{call.name} stopped without an answer ({ended.stop_reason.value}).", True
        return ended.result, False
