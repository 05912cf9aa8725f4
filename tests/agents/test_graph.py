import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import yaml

from support.agents import (
    MALFORMED,
    TASK,
    Archive,
    ScriptedEngine,
    assert_trained_once_as_sampled,
    call,
    chat_format,
    play,
    settings,
)
from tooltune.data import registry
from tooltune.data.errors import UserError
from tooltune.data.openai_format import from_row
from tooltune.rollout.agents.pairs import rollback_pairs
from tooltune.rollout.engines.base import Sampling
from tooltune.rollout.errors import Outage
from tooltune.rollout.loop import Observer
from tooltune.rollout.token_policy import TokenPolicy

NESTED = {
    "environment_tools": [],
    "sub_agents": ["reader"],
    "agents": {
        "reader": {"description": "Reads.", "system_prompt": "You read.", "sub_agents": ["clerk"], "rollback": True},
        "clerk": {"description": "Fetches.", "environment_tools": ["look"]},
    },
}
DOWN = [call("reader", subtask="Find it."), call("clerk", subtask="Page 7.")]


def test_sub_agents_nest_and_each_has_its_own_prompt_and_tools():
    turns = [DOWN[0], MALFORMED, DOWN[1], call("look", page=7), "Clerk: 42.", "Reader: 42.", "42"]
    episode, engine = play(turns, **NESTED)
    assert [message.content for message in episode.trajectory.messages[2:]] == ["Reader: 42.", "42"]
    assert assert_trained_once_as_sampled(episode, engine) == [False, True, *[False] * 5]
    assert episode.completion_tokens == sum(len(ids) for _, ids in engine.requests)
    row = json.loads(json.dumps(episode.to_row()))
    reader, clerk = row["side_conversations"]
    offered = [[tool.name for tool in from_row(conversation).tools] for conversation in (row, reader, clerk)]
    assert offered == [["reader"], ["look", "echo", "clerk"], ["look"]]
    assert [message["content"] for message in reader["messages"][:2]] == ["You read.", "Find it."]
    assert (reader["parent"], row["messages"][reader["position"]]["content"]) == ("main", "Reader: 42.")
    assert (clerk["parent"], reader["messages"][clerk["position"]]["content"]) == (reader["id"], "Clerk: 42.")
    assert [pair.rejected.messages[-1].content for pair in rollback_pairs(row)] == [MALFORMED]


def test_another_models_turns_are_not_trained(monkeypatch):
    other, events = ScriptedEngine(["A hint.", DOWN[1], "Clerk: 42.", "Reader: 42."]), []

    @asynccontextmanager
    async def provide(settings, environment):
        events.append(settings.model)
        yield TokenPolicy(other, chat_format(), Sampling(400))
        events.append("closed")

    monkeypatch.setitem(registry._entries, ("provider", "other"), provide)
    agents = NESTED["agents"] | {"reader": NESTED["agents"]["reader"] | {"model": "big"}}
    episode, engine = play(
        [DOWN[0], "42"],
        **NESTED | {"agents": agents},
        models={"big": {"model": "big-one", "engine": "other"}},
        input_processors=[{"name": "hints", "options": {"model": "big"}}],
    )
    assert (other.turns, events) == ([], ["big-one", "closed"])
    assert_trained_once_as_sampled(episode, engine)
    assert [side["model"] for side in episode.to_row()["side_conversations"]] == ["big"] * 3


def test_one_budget_covers_the_whole_graph():
    episode, _ = play([*DOWN, call("look", page=1), call("look", page=2)], **NESTED, budget={"max_turns": 4})
    assert episode.stop_reason == "budget"
    assert episode.trajectory.messages[-1].content == "reader stopped without an answer (budget)."
    assert play(DOWN[:1], **NESTED, budget={"max_completion_tokens": 5})[0].stop_reason == "budget"


def test_a_spent_budget_allows_the_main_agents_final_answer_and_nothing_else():
    agents = NESTED["agents"] | {"clerk": {"description": "Fetches.", "output_processors": ["summary"]}}
    episode, _ = play(
        [*DOWN, call("look", page=1), r"\boxed{42}"],
        **NESTED | {"agents": agents},
        budget={"max_turns": 3},
        max_attempts=5,
        output_processors=["summary", "boxed_answer", "failure_summary"],
    )
    assert (episode.stop_reason, episode.score.success) == ("budget", True)


def test_an_outage_in_a_sub_agent_is_the_episodes_and_a_crash_is_no_tool_error():
    episode, _ = play([*DOWN, Outage("The server is down.")], **NESTED)
    assert (episode.stop_reason, episode.score) == ("outage", None)
    assert len(episode.to_row()["side_conversations"]) == 2
    with pytest.raises(MemoryError):
        play([*DOWN, MemoryError()], **NESTED)


def test_a_sub_agent_outlasts_the_tool_timeout():
    class Slow(ScriptedEngine):
        async def generate(self, *arguments, **named):
            await asyncio.sleep(0.01)
            return await super().generate(*arguments, **named)

    assert play(Slow([DOWN[0], "Here.", "42"]), **NESTED, tool_timeout_s=1e-6)[0].tool_errors == 0


def test_a_sub_agent_needs_a_subtask_and_may_be_given_the_same_one_twice():
    episode, _ = play([call("reader", task="x"), DOWN[0], "A.", DOWN[0], "B.", "42"], **NESTED, rollback=True)
    assert (episode.tool_errors, episode.rollback_count) == (1, 0)


def test_agents_in_sequence_share_their_results_and_only_the_last_meets_the_user():
    agents = {
        "planner": {"environment_tools": []},
        "solver": {"prompts": {"system": "Plan: {{ shared.planner }} For: {{ main_task }} On: {{ variables.date }}"}},
    }
    episode, engine = play(
        ["Read page 7.", "Which code?", "It is 42.", r"\boxed{42}"],
        environment=Archive(replies=["The door's."]),
        type="sequence",
        steps=["planner", "solver"],
        agents=agents,
        variables={"date": "Monday"},
        output_processors=["summary", "boxed_answer"],
    )
    system, request, _, reply = (message.content for message in episode.trajectory.messages[:4])
    assert system == f"Plan: Read page 7. For: {TASK.prompt} On: Monday"
    assert request == f'{TASK.prompt}\n\n<earlier_step name="planner">\nRead page 7.\n</earlier_step>'
    assert (reply, episode.score.success) == ("The door's.", True)
    assert [(side["agent"], side["kind"]) for side in episode.to_row()["side_conversations"]] == [("planner", "step")]
    assert_trained_once_as_sampled(episode, engine)


def test_an_observer_chooses_whether_to_watch_side_conversations():
    class Log(Observer):
        def __init__(self, lines, name):
            self.lines, self.name = lines, name

        def on_message(self, message):
            self.lines.append((self.name, message.role))

        def on_side_conversation(self, agent, kind):
            return Log(self.lines, agent) if agent == "clerk" else None

    lines = []
    play([*DOWN, "Clerk.", "Reader.", "42"], **NESTED, observer=Log(lines, "main"))
    assert lines == [("main", "assistant"), ("clerk", "assistant"), ("main", "tool"), ("main", "assistant")]


def test_an_agent_has_tools_of_its_own(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def double(n: int) -> int:\n    return 2 * n\n")
    episode, _ = play([call("double", n=21), "42"], tools=[f"{file}:double"])
    assert episode.trajectory.messages[2].content == "42"


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"sub_agents": ["a"], "agents": {"a": {"sub_agents": ["b"]}, "b": {"sub_agents": ["a"]}}}, "a -> b -> a"),
        ({"sub_agents": ["a"], "agents": {"a": {"type": "sequence", "steps": ["main"]}}}, "main -> a -> main"),
        ({"sub_agents": ["raeder"], "agents": {"reader": {}}}, "Did you mean 'reader'"),
        ({"sub_agents": ["a"], "agents": {"a": {}}}, "needs a `description`"),
        ({"steps": ["a"], "agents": {"a": {}}}, "go together"),
        ({"type": "sequence", "steps": ["a"], "agents": {"a": {}}, "rollback": True}, "set `rollback` on its steps"),
        ({"model": "big"}, "not in `models`"),
        ({"models": {"big": {"model": "m", "temperatur": 1}}}, "Did you mean 'temperature'"),
    ],
)
def test_a_bad_graph_is_refused_when_the_recipe_is_read(agent, message):
    with pytest.raises(UserError, match=message):
        settings(**agent)


def test_a_tool_that_the_environment_lacks_is_refused():
    with pytest.raises(UserError, match="Did you mean 'look'"):
        play([], environment_tools=["lok"])


def test_a_resolved_recipe_reads_back_the_same():
    agent = settings(**NESTED, rollback=True, skills="folder", output_processors=["summary"])
    assert settings(**agent.model_dump(mode="json")) == agent


def test_variables_keep_their_booleans_and_hold_a_yaml_date_as_text():
    given = yaml.safe_load("{date: 2025-12-01, enable_thinking: false}")
    assert settings(variables=given).variables == {"date": "2025-12-01", "enable_thinking": False}


def test_a_tasks_own_variables_reach_the_chat_template():
    task = replace(TASK, data={"variables": {"env": "the task's"}})
    _, engine = play(["42"], task=task, variables={"env": "the recipe's", "agent_config": "kept"})
    assert [text in engine.shown(0) for text in ("the task's", "the recipe's", "kept")] == [True, False, True]
