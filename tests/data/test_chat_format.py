import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from support.conversations import (
    FORMATS,
    WEATHER,
    call,
    chat_format,
    episode,
    served_ids,
    stock_template,
    tokenizer_for,
    trained_texts,
)
from tooltune.data import chat_format as chat_format_module
from tooltune.data import trajectory as trajectory_module
from tooltune.data.chat_format import ChatFormat
from tooltune.data.dialects import load_dialect, mirau, mirothinker
from tooltune.data.errors import UserError
from tooltune.data.openai_format import to_row
from tooltune.data.reading import read_trajectories
from tooltune.data.trajectory import Message, Tool, ToolCall, Trajectory

every_format = pytest.mark.parametrize(("dialect", "template"), FORMATS)


def text_of(chat, trajectory):
    return chat.tokenizer.decode(chat.segments(trajectory)[-1].ids)


def test_mirau_is_written_as_its_model_card_has_it():
    search = Tool(
        "search",
        "Find pages",
        {"properties": {"n": {"type": "integer", "description": "How many", "example": "5", "enum": [5, 9]}}},
        return_type="list",
    )
    calls = (ToolCall("search", {"n": 5}, "a"), ToolCall("search", {}, "b"))
    messages = [
        Message("system", "Be brief."),
        Message("user", "Go"),
        Message("assistant", "", "Both.", "mid", calls),
        Message("tool", "none", tool_call_id="b"),
        Message("tool", "[1]", tool_call_id="a"),
        Message("assistant", "One."),
    ]
    assert text_of(chat_format(), Trajectory(messages, [search], {"agent_config": "Ask first.", "env": "Noon."})) == (
        "<|im_start|>system\nBe brief.\n\n## Available Tools\n<tools>\n"
        '    <tool id="0" name="search" return_type="list">\n'
        "        <description>Find pages</description>\n        <args>\n"
        '            <arg name="n" type="int" example="5" required="False" schema=\'{"enum": [5, 9]}\'>How many</arg>\n'
        "        </args>\n    </tool>\n</tools>\n"
        "## Exclusive Configuration\n<agent_config>\nAsk first.\n</agent_config>\n"
        "## Current Environment\n<env>\nNoon.\n</env><|im_end|>\n<|im_start|>user\nGo<|im_end|>\n"
        '<|im_start|>assistant\n<think type="mid">\nBoth.\n</think>\n<tool_call>\n'
        '<call id="0">\n{"name": "search", "args": {"n": 5}}\n</call>\n'
        '<call id="1">\n{"name": "search", "args": {}}\n</call>\n</tool_call><|im_end|>\n'
        '<|im_start|>user\n<tool_response>\n<response id="1" type="desc">\nnone\n</response>\n'
        '<response id="0" type="json">\n[1]\n</response>\n</tool_response><|im_end|>\n'
        "<|im_start|>assistant\nOne.<|im_end|>"
    )


@pytest.mark.parametrize(("length", "label"), [(399, "quick"), (400, "mid"), (1999, "mid"), (2000, "complex")])
def test_an_unlabelled_thought_is_typed_by_its_length(length, label):
    trajectory = Trajectory([Message("user", "?"), Message("assistant", "!", "x" * length)])
    assert f'<think type="{label}">' in text_of(chat_format(), trajectory)
    assert mirau.think_type_for(length) == label


def test_mirothinker_groups_tools_by_server_and_makes_one_call_a_turn():
    tools = [Tool("a", server="web"), Tool("b", server="code"), Tool("c", server="web")]
    calls = (ToolCall("c", {}, "1"), ToolCall("b", {}, "2"))
    results = [Message("tool", "from b", tool_call_id="2"), Message("tool", "from c", tool_call_id="1")]
    messages = [Message("user", "Go"), Message("assistant", tool_calls=calls), *results, Message("assistant", "Done")]
    chat, trajectory = chat_format("mirothinker", "qwen3"), Trajectory(messages, tools, {"date": "2025-01-02"})
    text = text_of(chat, trajectory)
    order = [
        "2025-01-02",
        "name: web",
        "name: a",
        "name: c",
        "name: code",
        "name: b",
        ">web<",
        "from c",
        ">code<",
        "from b",
    ]
    assert sorted(order, key=text.index) == order
    assert [turn.count("<use_mcp_tool>") for turn in trained_texts(chat, chat.segments(trajectory))] == [1, 1, 0]


@pytest.mark.parametrize("dialect", ["mirau", "mirothinker"])
def test_templates_take_requests_as_clients_send_them(dialect):
    chat, trajectory = chat_format(dialect), episode(variables={"date": "2025-01-02"})
    trajectory.messages[1] = call(reasoning="Look.")
    row = to_row(trajectory)
    row["messages"][0]["content"] = [{"type": "text", "text": row["messages"][0]["content"]}]
    row["messages"][1] |= {"content": None, "reasoning": row["messages"][1].pop("reasoning_content")}
    assert isinstance(row["messages"][1]["tool_calls"][0]["function"]["arguments"], str)
    text = chat.tokenizer.apply_chat_template(
        row["messages"], tools=row["tools"], chat_template=chat.chat_template, tokenize=False, date="2025-01-02"
    )
    assert text == text_of(chat, trajectory) + "\n"


@pytest.mark.parametrize("dialect", ["mirau", "mirothinker"])
def test_a_kept_opening_is_never_given_to_a_row_with_another(dialect):
    chat, dated = chat_format(dialect), {"date": "2025-01-02"}
    rows = [
        episode(variables=dated),
        episode(variables={"date": "2025-01-03", "env": "Noon"}),
        replace(episode(variables=dated), tools=[replace(WEATHER, parameters={})]),
        replace(episode(variables=dated), tools=[]),
        Trajectory([Message("system", "A"), *episode().messages], [WEATHER], dated),
        Trajectory([Message("system", "A"), Message("system", "B"), Message("assistant", "Hi")], [WEATHER], dated),
    ]
    for row in rows * 2:
        assert chat.segments(row)[0].ids.tolist() == served_ids(chat, row, row.messages)[:-1]


def test_only_delimiters_are_escaped():
    result = '<b>a & b</b> &lt; \\n C:\\dir "q" </responses>'
    assert result in text_of(chat_format(), episode(result=result))


@every_format
def test_assistant_spans_are_found_without_generation_markers(dialect, template):
    chat = chat_format(dialect, template)
    assert "endgeneration" not in chat.chat_template
    first, second = trained_texts(chat, chat.segments(episode()))
    assert '{"city": "Oslo"}' in first
    assert second.endswith("It rains." + chat.tokenizer.eos_token)
    assert "assistant" not in first + second and "Weather in" not in first + second


@every_format
def test_schemas_appear_once_and_untrained(dialect, template):
    chat = chat_format(dialect, template)
    assert text_of(chat, episode()).count(WEATHER.description) == 1
    assert WEATHER.description not in "".join(trained_texts(chat, chat.segments(episode())))


def test_qwen3_trains_each_thought_once_in_the_context_it_had():
    chat = chat_format("native", "qwen3")
    messages = [Message("user", "One?"), call(reasoning="first"), Message("tool", "rain")]
    messages += [
        Message("assistant", "Rain.", "second"),
        Message("user", "Two?"),
        Message("assistant", "Yes.", "third"),
    ]
    segments = chat.segments(Trajectory(messages, [WEATHER]))
    assert [text.split("\n")[1] for text in trained_texts(chat, segments)] == ["first", "second", "third"]
    earlier, later = (chat.tokenizer.decode(segment.ids) for segment in segments)
    assert "first" in earlier and "first" not in later and "Rain." in later


@pytest.mark.parametrize(("dialect", "template"), FORMATS[:5])
def test_two_results_and_an_interrupting_user_equal_the_templates_render(dialect, template):
    chat = chat_format(dialect, template)
    messages = [Message("user", "Go"), call(), Message("tool", "a"), Message("tool", "b"), Message("user", "Hurry")]
    trajectory = Trajectory([*messages, Message("assistant", "Done")], [WEATHER], {"date": "2025-01-02"})
    ids = chat.segments(trajectory)[-1].ids.tolist()
    served = served_ids(chat, trajectory, trajectory.messages)
    assert ids == served[: len(ids)] and not chat.tokenizer.decode(served[len(ids) :]).strip()


def test_every_end_of_turn_is_trained_when_it_is_also_the_padding():
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.pad_token = tokenizer.eos_token
    (segment,) = ChatFormat(tokenizer, load_dialect("native")).segments(episode())
    assert segment.weights[segment.ids == tokenizer.pad_token_id].tolist() == [0, 0, 1, 0, 1]


@every_format
def test_an_untrained_turn_is_context_only(dialect, template):
    chat, trajectory = chat_format(dialect, template), episode()
    trajectory.messages[1] = replace(trajectory.messages[1], train=False)
    (trained,) = trained_texts(chat, chat.segments(trajectory))
    assert "It rains." in trained and '{"city": "Oslo"}' in text_of(chat, trajectory)


def test_a_template_without_reasoning_still_trains_it():
    chat = chat_format("native", "qwen2_5")
    turn = replace(call(id="0", reasoning="Look it up."))
    (text,) = trained_texts(chat, chat.segments(Trajectory([Message("user", "?"), turn], [WEATHER])))
    assert chat.parse(chat.tokenizer.encode(text)).message == turn


def test_a_template_that_numbers_its_turns_is_followed_exactly():
    tokenizer = tokenizer_for("qwen2_5")
    opening = "'\\n<tool_response>\\n'"
    tokenizer.chat_template = stock_template("qwen2_5").replace(opening, f"{opening} ~ loop.index ~ ' '")
    chat, trajectory = ChatFormat(tokenizer, load_dialect("native")), episode()
    trajectory.messages *= 2
    (segment,) = chat.segments(trajectory)
    assert "7 rain" in tokenizer.decode(segment.ids)
    assert segment.ids.tolist() == served_ids(chat, trajectory, trajectory.messages)[:-1]


@every_format
def test_rendering_work_is_proportional_to_the_text(dialect, template, monkeypatch):
    chat, real, rendered = chat_format(dialect, template), chat_format_module.renderer, []

    def counting(*arguments):
        render = real(*arguments)
        return lambda *given, **options: rendered.append(render(*given, **options)) or rendered[-1]

    monkeypatch.setattr(chat_format_module, "renderer", counting)

    def work(turns):
        steps = [m for turn in range(turns) for m in (call(f"c{turn:03}", reasoning="hm"), Message("tool", "rain"))]
        trajectory = Trajectory([Message("user", "Go"), *steps], [WEATHER])
        rendered.clear()
        assert len(chat.segments(trajectory)) == 1
        whole = sum(map(len, rendered))
        rendered.clear()
        assert chat.continuation(trajectory, 2 * turns - 1)
        return whole, sum(map(len, rendered))

    (short, short_step), (long, long_step) = work(30), work(300)
    assert long <= 10.5 * short and long_step == short_step


MALFORMED = [
    ("mirau", '<tool_call>\n<call id="0">\n{"name": "f", "args": {"a": ', "not valid JSON"),
    ("mirau", '<tool_call>\n<call id="0">\n{"name": "f", "args": {"a": NaN}}\n</call>\n</tool_call>', "NaN"),
    ("mirau", '<tool_call>\n<call id="0">\n{"name": "f", "arguments": {}}\n</call>\n</tool_call>', '"args"'),
    ("mirau", '<think type="mid">\nhm\n</think>\n<tool_call>\n{"name": "f", "args": {}}\n</tool_call>', "<call id"),
    ("mirau", '<tool_call>\n<call id="0">\n{"name": "f", "args": {}}\n</call>\n', "</tool_call>"),
    ("mirau", '<tool_call>\n<call id="0">\n{"name": "f", "args": {}}\n</call>\n</tool_call> So', "Nothing may follow"),
    ("mirothinker", "<use_mcp_tool>\n<tool_name>f</tool_name>", "<server_name>"),
    ("mirothinker", "<use_mcp_tool><server_name>s</server_name><tool_name>f</tool_name><arguments>{'a': 1}", "JSON"),
    (
        "mirothinker",
        2
        * "<use_mcp_tool><server_name>s</server_name><tool_name>f</tool_name><arguments>{}</arguments></use_mcp_tool>",
        "one call a turn",
    ),
    ("native", '<tool_call>\n{"name": "f", "arguments": {"a": \n</tool_call>', "Expecting value"),
    ("native", '<tool_call>\n{"name": "f", "arguments": {}}', "not closed"),
    ("native", '<tool_call>\n{"name": "f", "args": {"a": 1}}\n</tool_call>', '"arguments"'),
    ("native", '<tool_call>\n{"name": "f", "arguments": "{}"}\n</tool_call>', "JSON object"),
]


@pytest.mark.parametrize(("dialect", "text", "cause"), MALFORMED)
def test_a_malformed_call_is_named_and_renders_back_as_written(dialect, text, cause):
    chat = chat_format(dialect, "qwen2_5")
    sampled = [*chat.tokenizer.encode(text), chat.end_of_turn_id]
    parsed = chat.parse(sampled, [WEATHER])
    assert cause in parsed.problem and parsed.message == Message("assistant", text)
    trajectory = Trajectory([Message("user", "Go")], [WEATHER])
    prompt = chat.prompt(trajectory)
    trajectory.messages += [parsed.message, Message("tool", parsed.problem, is_error=True)]
    assert prompt + sampled + chat.continuation(trajectory, 1) == chat.prompt(trajectory)


@every_format
def test_a_reply_with_only_a_closing_think_tag_is_one_thought(dialect, template):
    parsed = chat_format(dialect, template).dialect.parse("Hmm.\n</think>\nYes.")
    assert (parsed.message.reasoning, parsed.message.content, parsed.problem) == ("Hmm.", "Yes.", None)


def test_half_an_emoji_does_not_stop_tokenising():
    assert "cut \ufffd" in text_of(chat_format(), episode(result="cut \ud83d"))


def test_native_refuses_a_template_that_ignores_tools():
    with pytest.raises(UserError, match=r"ignores tools.*mirau or mirothinker"):
        chat_format("native", "smollm2")


def test_native_on_an_exported_tokenizer_is_the_exported_dialect():
    tokenizer = tokenizer_for("chatml")
    tokenizer.chat_template = chat_format("mirothinker", "chatml").chat_template
    assert ChatFormat(tokenizer, load_dialect("native")).dialect.name == "mirothinker"


def test_native_parses_an_edited_copy_of_a_known_template():
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.chat_template = stock_template("qwen2_5").replace("You are Qwen", "You are ours")
    chat = ChatFormat(tokenizer, load_dialect("native"))
    assert chat.dialect.parse(trained_texts(chat, chat.segments(episode()))[0][:-10]).message == call(id="0")


@pytest.mark.parametrize("parser", [mirau, mirothinker])
def test_a_parser_runs_alone_on_the_standard_library(parser, tmp_path):
    name, folder = Path(parser.__file__).stem, tmp_path / "copy" / "dialects"
    folder.mkdir(parents=True)
    shutil.copy(trajectory_module.__file__, folder.parent)
    for file in (f"{name}.py", "parsing.py"):
        shutil.copy(Path(parser.__file__).with_name(file), folder)
    chat = chat_format(name)
    text = trained_texts(chat, chat.segments(episode()))[0].removesuffix("<|im_end|>")
    code = f"from copy_.dialects.{name} import parse; print(parse({text!r}).message.tool_calls[0].arguments['city'])"
    folder.parent.rename(tmp_path / "copy_")
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, text=True) == "Oslo\n"


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["mirau", "mirothinker", "native"])
def test_real_trajectories_get_qwens_own_ids(corpus, dialect):
    chat = ChatFormat.load(str(corpus / "qwen2.5-0.5b-instruct"), dialect)
    folder = corpus / "tau_bench"
    for trajectory in list(read_trajectories(folder / "gpt-4o-airline.json", folder / "airline_tools.json"))[::12]:
        trajectory.variables["date"] = "2025-01-02"
        (segment,) = chat.segments(trajectory)
        assert segment.ids.tolist() == served_ids(chat, trajectory, trajectory.messages)[: len(segment)]
        trained = "".join(trained_texts(chat, [segment]))
        assert all(json.dumps(made.arguments, ensure_ascii=False) in trained for made in trajectory.tool_calls)
