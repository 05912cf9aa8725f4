"""The built-in processors, which run before and after an agent's attempt."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from ..episode import StopReason
from ..rewards.answers import extract_boxed
from ..tool import call_function
from .context import AgentContext
from .file_text import file_text


async def file_content(context: AgentContext, max_chars: Annotated[int, Field(ge=1)] = 20_000) -> None:
    """Put the start of each attached file's text into the first message."""
    for name, content in context.run.session.task.files.items():
        context.attachments[name] = await call_function(file_text, name, content, max_chars)


async def hints(context: AgentContext, model: str | None = None) -> None:
    """Have a model list the task's pitfalls, for the first message."""
    context.hints = await context.consult("hints", context.render("hints"), model)


async def first_message(context: AgentContext) -> None:
    """Write the request from the `first_message` prompt. It runs last unless it is listed."""
    requests = [place for place, message in enumerate(context.opening) if message.role == "user"]
    if requests and (text := context.render("first_message")) != context.task.strip():
        context.opening[requests[-1]] = replace(context.opening[requests[-1]], content=text)


async def summary(context: AgentContext, only_at_limit: bool = False) -> None:
    """Ask the agent to sum up and answer. An attempt that hit a limit leaves that to the next, if there is one."""
    wanted = not only_at_limit if context.stop_reason is StopReason.FINISHED else context.is_last_attempt
    if wanted and context.conversation:
        context.summary = await context.conversation.ask(context.render("summary"))
        context.final_answer = None


async def boxed_answer(context: AgentContext) -> None:
    """Take the last box of the agent's last word. The last attempt falls back on the box of an earlier turn."""
    texts = [context.summary or ""]
    if context.is_last_attempt and context.conversation:
        transcript = context.conversation.transcript
        played = transcript.trajectory.messages[transcript.opening_length :]
        texts += [message.content for message in reversed(played) if message.role == "assistant"]
    context.final_answer = next(filter(None, map(extract_boxed, texts)), "")


async def llm_answer(context: AgentContext, model: str | None = None) -> None:
    """Have a model read the answer out of the agent's last word, unless one has been found already."""
    if not context.final_answer:
        said = await context.consult("llm_answer", context.render("llm_answer"), model) if context.summary else None
        context.final_answer = extract_boxed(said or "") or ""


async def failure_summary(context: AgentContext) -> None:
    """After an attempt without an answer, have the agent write down what the next attempt should know."""
    if context.result is None and not context.is_last_attempt and context.conversation:
        notes = await context.conversation.ask(context.render("failure_summary"))
        context.failures.append(notes or f"It ended without an answer ({context.stop_reason.value}).")
