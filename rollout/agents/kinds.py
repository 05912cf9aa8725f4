"""The built-in kinds of agent."""

from ...data.trajectory import Message
from ..episode import StopReason
from .context import AgentContext, last_request
from .conversation import Stopped
from .tools import AgentTools


async def loop(context: AgentContext) -> None:
    """The one loop: sample a turn and run its calls, until a turn has none."""
    try:
        context.stop_reason = await _converse(context)
    except Stopped as stopped:
        context.stop_reason = stopped.reason


async def _converse(context: AgentContext) -> StopReason:
    run, tools = context.run, await AgentTools.open(context)
    conversation = context.begin(tools.schemas, tools.repeatable)
    for _ in range(context.settings.max_turns):
        reply = await conversation.reply()
        if reply.truncated:
            return StopReason.TRUNCATED
        if reply.problem:
            run.episode.malformed_calls += conversation.transcript.model is None
            conversation.add(Message("tool", reply.problem, is_error=True))
        elif reply.message.tool_calls:
            # In order: a turn may write a file and then read it.
            for call in reply.message.tool_calls:
                conversation.add(await tools.call(call))
        elif (said := await context.user_reply()) is not None:
            conversation.add(Message("user", said))
        else:
            context.summary = reply.message.content
            return StopReason.FINISHED
    return StopReason.TURN_LIMIT


async def sequence(context: AgentContext) -> None:
    """Each step gets the task and the results of the steps before it. The last one's result is the sequence's."""
    graph, names = context.run.graph, context.settings.steps
    done: list[tuple[str, str | None]] = []
    for place, name in enumerate(names, 1):
        is_last = place == len(names)
        step = graph.child(
            context,
            name,
            task=last_request(context.opening),
            opening=context.opening,
            kind=context.kind if is_last else "step",
            is_main=context.is_main and is_last,
            caller=context.caller,
            steps=list(done),
        )
        ended = await graph.play(step)
        done.append((name, ended.result))
        context.conversation, context.stop_reason = ended.conversation, ended.stop_reason
        context.summary, context.final_answer = ended.summary, ended.final_answer
