import json
from dataclasses import replace

import pytest

from support.conversations import WEATHER, call, chat_format, episode, trained_texts, write_jsonl
from tooltune.data.conversion import convert
from tooltune.data.errors import UserError
from tooltune.data.inspection import inspect
from tooltune.data.layouts import read_layout
from tooltune.data.openai_format import to_row, tool_to_openai
from tooltune.data.reading import read_records, read_trajectories
from tooltune.data.trajectory import Message, PreferencePair, ToolCall, Trajectory

FUNCTION = tool_to_openai(WEATHER)["function"]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
ASK, ANSWER = "Weather in Oslo?", "It rains."
MCP_PROMPT = f"""In this environment you have access to tools. Today is: 2025-06-16

## Server name: sky
### Tool name: weather
Description: Today's weather.
Input JSON schema: {WEATHER.parameters!r}

# General Objective

Be right."""
MCP_CALL = """<use_mcp_tool>
<server_name>sky</server_name>
<tool_name>weather</tool_name>
<arguments>
{
  "city": "Oslo"
}
</arguments>
</use_mcp_tool>"""


def read(row, **columns):
    return read_layout(row, columns, [])[0]


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def sharegpt(*turns):
    return [{"from": role, "value": content} for role, content in turns]


def said(trajectory):
    return [
        (m.role, m.content, m.reasoning, [(c.name, c.arguments) for c in m.tool_calls]) for m in trajectory.messages
    ]


def with_markup(system, written_call, result):
    turns = ("system", system), ("user", ASK), ("assistant", written_call), ("user", result), ("assistant", ANSWER)
    return {"messages": chat(*turns)}


OPENAI = to_row(episode())
SAME_EPISODE = {
    "openai": OPENAI,
    "json text columns": {key: json.dumps(value) for key, value in OPENAI.items()},
    "legacy functions": {
        "functions": [FUNCTION],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": ASK}]},
            {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"city":"Oslo"}'}},
            {"role": "function", "name": "weather", "content": "rain"},
            {"role": "assistant", "content": ANSWER, "tool_calls": None},
        ],
    },
    "responses items": {
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "rain"},
        ],
        "output": chat(("assistant", [{"type": "output_text", "text": ANSWER}])),
    },
    "anthropic": {
        "tools": [{"name": "weather", "description": WEATHER.description, "input_schema": WEATHER.parameters}],
        "messages": chat(
            ("user", ASK),
            ("assistant", [{"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Oslo"}}]),
            ("user", [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "rain"}]}]),
            ("assistant", [{"type": "text", "text": ANSWER}]),
        ),
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": sharegpt(
            ("human", ASK), ("function_call", json.dumps(CALL)), ("observation", "rain"), ("gpt", ANSWER)
        ),
    },
    "typed blocks": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": chat(
            ("user", [{"type": "text", "value": ASK}]),
            ("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]),
            ("tool", [{"type": "text", "value": "rain"}]),
            ("assistant", [{"type": "text", "value": ANSWER}]),
        ),
    },
    "ms-swift": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": chat(
            ("user", ASK), ("tool_call", json.dumps(CALL)), ("tool_response", "rain"), ("assistant", ANSWER)
        ),
    },
    "hermes": with_markup(
        f"See the <tools></tools> tags.\n<tools>\n{OPENAI['tools']!r}\n</tools>\nUse <tool_call>{{}}</tool_call>",
        f"<tool_call>\\n{CALL!r}\\n</tool_call>\n",
        '<tool_response>\n{"name": "weather", "content": "rain"}\n</tool_response>\n',
    ),
    "qwen text": with_markup(
        f"# Tools\n\nCall.\n<tools>\n{json.dumps(OPENAI['tools'][0])}\n</tools>\n<tool_call>\n{{}}\n</tool_call>",
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
        "<tool_response>\nrain\n</tool_response>",
    ),
    "mirau": with_markup(
        '## Available Tools\nOutput is JSON.\n<tools>\n\n  <tool id="3" name="weather">\n'
        "<description>Today's weather.</description>\n"
        '<args><arg name="city" type="string" required="True"></arg></args></tool>\n</tools>',
        '<tool_call>\n<call id="3">\n{"name":"weather","args":{"city":"Oslo"}}\n</call>\n</tool_call>',
        '<tool_response>\n<response id="3" type="desc">\nrain\n</response>\n</tool_response>',
    ),
    "react": with_markup("", 'Action: weather\nAction Input: {"city": "Oslo"}\n', "Observation: rain"),
    "tau-bench": {"traj": OPENAI["messages"], "tools": OPENAI["tools"], "task_id": 0, "reward": 1.0},
    "swe-agent": {"history": OPENAI["messages"], "tools": OPENAI["tools"], "trajectory": [{"action": "ls"}]},
    "prompt and completion": {
        "prompt": OPENAI["messages"][:1],
        "completion": OPENAI["messages"][1:],
        "tools": [FUNCTION],
    },
}
SAME_EPISODE["react"] = {"messages": SAME_EPISODE["react"]["messages"][1:], "tools": [FUNCTION]}


@pytest.mark.parametrize("layout", SAME_EPISODE)
def test_every_layout_gives_the_same_episode(layout):
    trajectory = read(SAME_EPISODE[layout])
    assert (said(trajectory), trajectory.tools) == (said(episode()), [WEATHER])


def test_miroverse_markup_gives_tools_date_thinking_and_the_rows_own_prompt():
    trajectory = read(with_markup(MCP_PROMPT, f"<think>\nLook.\n</think>\n\nChecking.\n\n{MCP_CALL}", "rain"))
    assert (trajectory.tools, trajectory.variables) == ([replace(WEATHER, server="sky")], {"date": "2025-06-16"})
    assert trajectory.messages[0].content == "# General Objective\n\nBe right."
    assert trajectory.messages[2:4] == [
        Message("assistant", "Checking.", "Look.", tool_calls=(ToolCall("weather", {"city": "Oslo"}, server="sky"),)),
        Message("tool", "rain"),
    ]


def test_a_mirothinker_log_gives_its_verdict_and_its_sub_agents_sessions(tmp_path):
    session = {"system_prompt": MCP_PROMPT, "message_history": with_markup("", MCP_CALL, "rain")["messages"][1:]}
    log = {"task_id": "t", "final_judge_result": "CORRECT", "main_agent_message_history": session}
    path = write_jsonl(tmp_path / "log.json", [log | {"sub_agent_message_history_sessions": {"browse_1": session}}])
    main, sub_agent = read_trajectories(path)
    assert (main.task_id, main.reward, sub_agent.reward) == ("t", 1.0, 1.0)
    assert said(main)[1:] == said(sub_agent)[1:] == said(episode())
    assert (inspect(path).rows, inspect(path).tool_calls) == (1, 2)


def test_xlam_parameters_become_json_schema():
    parameters = {"city": {"type": "str", "description": "Where"}, "days": {"type": "List[int], optional"}}
    tools = json.dumps([{"name": "weather", "parameters": parameters}])
    trajectory = read({"query": ASK, "tools": tools, "answers": json.dumps([CALL, CALL])})
    assert [len(message.tool_calls) for message in trajectory.messages] == [0, 2]
    assert trajectory.tools[0].parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where"},
            "days": {"type": "array", "items": {"type": "integer"}},
        },
        "required": ["city"],
    }


def test_anthropic_system_thinking_errors_and_text_after_a_result():
    use = {"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Oslo"}}
    failure = {"type": "tool_result", "tool_use_id": "t", "content": "down", "is_error": True}
    turns = chat(
        ("user", ASK),
        ("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}, use]),
        ("user", [failure, {"type": "text", "text": "Again"}]),
    )
    assert read({"system": [{"type": "text", "text": "Be kind."}], "messages": turns}).messages == [
        Message("system", "Be kind."),
        Message("user", ASK),
        call(id="t", content="Wait.", reasoning="Hm."),
        Message("tool", "down", tool_call_id="t", is_error=True),
        Message("user", "Again"),
    ]


def test_alpaca_rows_and_mapped_columns():
    alpaca = {"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Hello"]], "system": "Count."}
    assert [message.content for message in read(alpaca).messages] == ["Count.", "Hi", "Hello", "Add\n1 2", "3"]
    mapped = read({"talk": OPENAI["messages"], "score": "0.5", "id": 7}, messages="talk", reward="score", task_id="id")
    assert (said(mapped), mapped.reward, mapped.task_id) == (said(episode()), 0.5, "7")


GOOD, BAD = chat(("assistant", "good")), chat(("assistant", "bad"))
QUESTION = chat(("user", ASK))
PAIRS = {
    "TRL, explicit prompt": {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD},
    "TRL, text": {"prompt": ASK, "chosen": "good", "rejected": "bad"},
    "MiroVerse": {"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD},
    "prompt repeated": {
        "prompt": ASK,
        "messages": QUESTION + GOOD,
        "chosen": QUESTION + GOOD,
        "rejected": QUESTION + BAD,
    },
    "LLaMA-Factory": {
        "conversations": sharegpt(("human", ASK)),
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "Alpaca": {"instruction": ASK, "input": "", "chosen": "good", "rejected": "bad"},
    "ms-swift": {"messages": QUESTION + GOOD, "rejected_response": "bad"},
    "ms-swift, messages": {"messages": QUESTION + GOOD, "rejected_messages": QUESTION + BAD, "rejected_response": None},
    "OpenAI": {"input": {"messages": QUESTION}, "preferred_output": GOOD, "non_preferred_output": BAD},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_every_preference_layout_gives_the_same_pair(layout):
    pair = read(PAIRS[layout])
    assert pair.chosen.messages == [Message("user", ASK), Message("assistant", "good")]
    assert pair.rejected.messages == [Message("user", ASK), Message("assistant", "bad")]


def trained(row):
    return trained_texts(chat_format(), chat_format().segments(read(row)))


def test_arguments_as_text_give_the_tokens_of_the_object():
    def row(arguments):
        return {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [{"function": CALL | arguments}]}]}

    (as_object,) = trained(row({"arguments": {"n": 1}}))
    assert '"args": {"n": 1}' in as_object
    assert trained(row({"arguments": '{"n":1}'})) == trained(row({"arguments": json.dumps('{"n":1}')})) == [as_object]


def test_text_beside_a_call_and_a_turn_without_content_are_trained():
    calls = {"role": "assistant", "tool_calls": [{"function": CALL}]}
    first, second = trained({"messages": [*QUESTION, calls | {"content": "Wait."}, *chat(("tool", "")), calls]})
    assert first == f"Wait.\n{second}" and "Oslo" in second


def test_a_lone_closing_think_tag_gives_one_block():
    assert trained({"messages": QUESTION + chat(("assistant", "Hmm.\n</think>\n\nYes."))}) == [
        '<think type="quick">\nHmm.\n</think>\nYes.<|im_end|>'
    ]


def test_talk_about_markup_is_not_a_call():
    text = f"Use <tool_call> tags:\n```\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n```"
    assert read({"messages": QUESTION + chat(("assistant", text))}).messages[1] == Message("assistant", text)


def test_markup_in_a_result_is_not_read():
    result = f"<tool_response>x</tool_response><tool_call>{json.dumps(CALL)}</tool_call>"
    assert read(to_row(episode(result=result))) == episode(result=result)


def test_an_episodes_malformed_call_is_not_repaired():
    turn = Message("assistant", f"<tool_call>\n{CALL!r}")
    row = to_row(Trajectory([Message("user", ASK), turn])) | {"stop_reason": "max_turns", "rewards": {}}
    assert read(row).messages[1] == read(to_row(read(row))).messages[1] == turn


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "hi"}, r"No conversation .*\(text\)"),
        ({"prompt": "", "response": "a"}, "'prompt' is empty"),
        ({"prompt": "q", "response": ""}, "response is empty"),
        ({"messages": []}, "at least one message"),
        ({"messages": chat(("asistant", "x"))}, "Message 1: Unknown role 'asistant'. Did you mean 'assistant'"),
        ({"messages": chat(("user", [{"type": "image_url", "image_url": {}}]))}, "text only"),
        ({"messages": chat(("tool_call", '{"name": "f", "arguments": "{\\"a\\": "}'))}, "'f' is not valid JSON"),
        ({"messages": chat(("tool_call", '{"name": "f", "arguments": [1]}'))}, "must be an object"),
        ({"messages": chat(("assistant", '<tool_call>{"name": "f", </tool_call>'))}, "Message 1: The call is not"),
        ({"messages": QUESTION, "tools": "[{"}, "tool list is not valid JSON"),
        ({"messages": QUESTION, "reward": "high"}, "must be a number"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"messages": QUESTION, "chosen": "a", "rejected": None}, "no 'rejected'"),
    ],
)
def test_an_unreadable_row_says_why(row, cause):
    with pytest.raises(UserError, match=cause):
        read(row)


GLAIVE_PROMPT = "SYSTEM: You are kind with access to the following functions. Use them if required -\n"
GLAIVE_PROMPT += json.dumps(FUNCTION, indent=4)
GLAIVE_CALL = """<functioncall> {"name": "weather", "arguments": '{"city": "L'Aquila"}'} <|endoftext|>"""
GLAIVE_TURNS = [("human", ASK), ("gpt", GLAIVE_CALL), ("tool", "rain"), ("gpt", f"{ANSWER} <|endoftext|>")]
GLAIVE_CHAT = f"USER: {ASK}\n\nASSISTANT: {GLAIVE_CALL}\n\nFUNCTION RESPONSE: rain\n\nASSISTANT: {ANSWER} <|endoftext|>"


@pytest.mark.parametrize(
    "row",
    [
        {"system": GLAIVE_PROMPT, "chat": GLAIVE_CHAT},
        {"conversations": sharegpt(("system", GLAIVE_PROMPT), *GLAIVE_TURNS)},
    ],
    ids=["chat", "sharegpt"],
)
def test_glaives_text_becomes_calls(row):
    trajectory = read(row)
    assert trajectory.tools == [WEATHER]
    assert [message.content for message in trajectory.messages] == ["You are kind.", ASK, "", "rain", ANSWER]
    assert trajectory.tool_calls == [ToolCall("weather", {"city": "L'Aquila"})]


def test_toolaces_calls_may_have_any_names():
    listed = json.dumps([FUNCTION, FUNCTION | {"name": "Trips (all), by Day"}])
    system = (
        f"Be exact.\nHere is a list of functions in JSON format that you can invoke:\n{listed}. \n"
        "Should you decide to return the function call(s). \nPut it in the format of [func1(a=b)]\n\n"
        "NO other text MUST be included. \n"
    )
    calls = """[Trips (all), by Day(from="A, (B", page-size=2, via=[{"x": True}]), weather()]"""
    results = json.dumps([{"name": "Trips (all), by Day", "results": {"n": 1}}, {"name": "weather", "results": "rain"}])
    row = {"system": system, "conversations": sharegpt(("user", ASK), ("assistant", calls), ("tool", results))}
    trajectory = read(row)
    arguments = {"from": "A, (B", "page-size": 2, "via": [{"x": True}]}
    assert trajectory.tool_calls == [ToolCall("Trips (all), by Day", arguments), ToolCall("weather", {})]
    assert [message.content for message in trajectory.messages] == ["Be exact.", ASK, "", '{"n": 1}', "rain"]
    assert len(trajectory.tools) == 2
    with pytest.raises(UserError, match=r"Message 3: .*never closed"):
        read(row | {"conversations": sharegpt(("user", ASK), ("assistant", '[weather(city="Oslo]'))})


def test_tau2_results_are_read_as_the_agent_saw_them(tmp_path):
    messages = [
        {"role": "user", "content": None, "tool_calls": [{"id": "u", "name": "reboot", "arguments": {}}]},
        {"role": "tool", "id": "u", "content": "Rebooted.", "requestor": "user", "error": False},
        {"role": "user", "content": ASK, "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [CALL | {"id": "a", "requestor": "assistant"}]},
        {"role": "tool", "id": "a", "content": "Down.", "requestor": "assistant", "error": True},
    ]
    simulations = [{"task_id": "7", "reward_info": {"reward": reward}, "messages": messages} for reward in (1, 0)]
    results = {"info": {"environment_info": {"policy": "Be fair."}}, "tasks": [], "simulations": simulations}
    (tmp_path / "results.json").write_text(json.dumps(results, indent=2))
    passed, failed = read_trajectories(tmp_path / "results.json")
    assert (passed.task_id, passed.reward, failed.reward) == ("7", 1, 0)
    assert [message.content for message in passed.messages] == ["Be fair.", ASK, "", "Down."]
    assert passed.messages[-1] == Message("tool", "Down.", tool_call_id="a", is_error=True)


def test_a_system_turn_may_keep_its_text_under_system_prompt():
    turns = [{"role": "system", "text": None, "system_prompt": "Fix it."}, {"role": "ai", "text": "Done."}]
    assert [message.content for message in read({"trajectory": turns}).messages] == ["Fix it.", "Done."]


@pytest.mark.parametrize("layout", ["openai", "ms-swift", "sharegpt"])
def test_conversion_keeps_what_is_trained(layout):
    both = (ToolCall("weather", {"city": "Oslo"}, "a"), ToolCall("weather", {"city": "Rome"}, "b"))
    results = [Message("tool", "sun", tool_call_id="b"), Message("tool", "rain", tool_call_id="a")]
    trajectory = episode(task_id="t", reward=1.0, variables={"env": "Noon"})
    trajectory.messages[1] = replace(call(reasoning="Hm."), train=False)
    trajectory.messages[3:3] = [Message("assistant", "Both.", "Again.", "mid", both), *results]
    expected = replace(trajectory, messages=list(trajectory.messages))
    if layout != "openai":
        expected.messages[4:6] = results[::-1]
    back = read(convert(trajectory, layout))
    assert said(back) == said(expected) and replace(back, messages=[]) == replace(expected, messages=[])
    assert [(m.train, m.think_type) for m in back.messages] == [(m.train, m.think_type) for m in expected.messages]
    pair = read(convert(PreferencePair(episode(), episode(answer="No.", reward=0.0)), layout))
    assert pair == PreferencePair(episode(), episode(answer="No.", reward=0.0))


@pytest.mark.parametrize(
    ("file", "rows", "calls"),
    [
        ("anthropic/sdk_request_bodies.jsonl", 9, 9),
        ("hermes/dataset_card_rows.json", 4, 2),
        ("llamafactory/dpo_en_demo.json", 150, 0),
        ("llamafactory/glaive_toolcall_en_demo.json", 300, 211),
        ("llamafactory/reason_tool_use_demo_50.jsonl", 50, 68),
        ("medicalgpt/toolcall_dpo_zh_demo.jsonl", 11, 13),
        ("ms_swift/agent_en.jsonl", 2, 3),
        ("ms_swift/dpo_en.jsonl", 3, 2),
        ("openai/drone_training.jsonl", 103, 103),
        ("swe/function_calling_simple.traj", 1, 5),
        ("tau_bench/gpt-4o-airline.json", 100, 621),
        ("xlam/hammer_toolalpaca.json", 114, 143),
    ],
)
def test_public_files_load_with_all_their_calls_and_survive_conversion(corpus, file, rows, calls):
    report = inspect(str(corpus / file))
    assert (report.rows, report.valid, report.tool_calls) == (rows, rows, calls)
    for record in read_records(corpus / file):
        assert read(json.loads(json.dumps(convert(record.item, "openai")))) == record.item


def test_a_real_mirothinker_prompt_and_rollout_are_read(corpus):
    with (corpus / "miro/mirorl_testData.jsonl").open(encoding="utf-8") as stream:
        row = json.loads(stream.readline())
    system = row["prompt_str"].removeprefix("system\n").partition("\nuser\n")[0]
    trajectory = read(with_markup(system, row["response_str"].partition("\nuser\n")[0], "found"))
    assert [tool.name for tool in trajectory.tools] == ["google_search", "scrape"]
    assert trajectory.messages[0].content.startswith("# General Objective")
    assert trajectory.tool_calls[0].arguments["gl"] == "us" and trajectory.messages[3].role == "tool"
