from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.conversations import FORMATS, QWEN_TAGS, WEATHER, chat_format, episode, served_ids
from tooltune.data.layouts import read_layout
from tooltune.data.openai_format import from_row, to_row
from tooltune.data.segment import turn_spans
from tooltune.data.trajectory import Message, Tool, ToolCall, Trajectory

seeded = settings(
    max_examples=15,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

DELIMITERS = [*QWEN_TAGS, "<|im_end|>", "<|im_start|>", "<|eot_id|>", "</response>", "</call>", "</arguments>"]
DELIMITERS += ["<use_mcp_tool>", '<response id="1">', "<\\/response>", "\\|im_end|>", "</arg>", "</description>"]
ORDINARY = ["a", "the tool", " ", "\n", '"', "'", "\\", "{", "}", "<b>", "&amp;", "é", "北京", "😀", "{{ 7 }}", "1"]


def joined(parts):
    return st.lists(st.sampled_from(parts), max_size=5).map("".join)


plain = joined(ORDINARY).map(lambda text: f"x{text}y")
hostile = joined(ORDINARY + DELIMITERS).map(lambda text: f"x{text}y")


def json_objects(text):
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
    return st.dictionaries(
        plain, leaves | st.lists(leaves, max_size=2) | st.dictionaries(plain, leaves, max_size=2), max_size=3
    )


@st.composite
def tools(draw, text):
    keywords = [
        {},
        {"enum": [draw(text), "b"]},
        {"default": None},
        {"items": {"type": "integer"}},
        {"example": draw(plain)},
    ]
    parameter = {"type": draw(st.sampled_from(["string", "array", ["string", "null"]])), "description": draw(text)}
    schema = {"type": "object", "properties": {"items": parameter | draw(st.sampled_from(keywords))}}
    schema |= draw(st.sampled_from([{}, {"required": ["items"]}, {"additionalProperties": False}]))
    return [WEATHER, Tool("other", draw(text), schema)]


@st.composite
def trajectories(draw, dialect, template, outside=plain):
    """`outside` is the text that the model does not write: questions, results, descriptions and arguments."""
    is_llama = (dialect, template) == ("native", "llama3_1")
    thinks = dialect != "native" or template == "qwen3"
    most_calls = 1 if is_llama or dialect == "mirothinker" else 3
    messages = [Message("system", draw(plain))] if draw(st.booleans()) else []
    messages.append(Message("user", draw(outside)))
    for _ in range(draw(st.integers(1, 4))):
        arguments = draw(st.lists(json_objects(outside), max_size=most_calls))
        calls = tuple(ToolCall("weather", given, str(position)) for position, given in enumerate(arguments))
        content = "" if calls and (is_llama or draw(st.booleans())) else draw(plain)
        reasoning = draw(st.none() | plain) if thinks else None
        think_type = draw(st.sampled_from(["quick", "complex"])) if reasoning and dialect == "mirau" else None
        messages.append(Message("assistant", content, reasoning, think_type, calls))
        messages += [Message("tool", draw(outside), tool_call_id=made.id) for made in calls]
        if not calls or draw(st.booleans()):
            messages.append(Message("user", draw(outside)))
    variables = {"mirau": {"agent_config": draw(plain), "env": draw(plain)}, "mirothinker": {"date": "2025-06-16"}}
    return Trajectory(messages, draw(tools(outside)), variables.get(dialect, {}))


def assistant_turns(trajectory):
    return [index for index, message in enumerate(trajectory.messages) if message.role == "assistant"]


@pytest.mark.parametrize(("dialect", "template"), FORMATS)
@seeded
@given(data=st.data())
def test_parsing_each_trained_turn_gives_it_back(dialect, template, data):
    # A stock template has no way to escape its own closing tag inside an argument.
    outside = hostile.map(lambda text: text.replace("</tool_call>", "")) if dialect == "native" else hostile
    chat, trajectory = chat_format(dialect, template), data.draw(trajectories(dialect, template, outside))
    turns = [s.ids[start:end].tolist() for s in chat.segments(trajectory) for start, end in turn_spans(s)]
    parsed = [chat.parse(ids, trajectory.tools) for ids in turns]
    assert [turn.problem for turn in parsed] == [None] * len(parsed)
    assert [turn.message for turn in parsed] == [trajectory.messages[index] for index in assistant_turns(trajectory)]


@pytest.mark.parametrize(("dialect", "template"), FORMATS)
@seeded
@given(data=st.data())
def test_each_turn_has_the_ids_of_the_serving_template(dialect, template, data):
    # A stock template lets a delimiter in outside text become a control token, which is never trained.
    trajectory = data.draw(trajectories(dialect, template, plain if dialect == "native" else hostile))
    chat = chat_format(dialect, template)
    spans = [(segment, start, end) for segment in chat.segments(trajectory) for start, end in turn_spans(segment)]
    for index, (segment, start, end) in zip(assistant_turns(trajectory), spans, strict=True):
        history = trajectory.messages[:index]
        assert segment.ids[:start].tolist() == served_ids(chat, trajectory, history, prompt=True)
        assert segment.ids[:start].tolist() == chat.prompt(replace(trajectory, messages=history))
        assert segment.ids[:end].tolist() == served_ids(chat, trajectory, trajectory.messages[: index + 1])[:end]
        assert segment.ids[end - 1] == chat.end_of_turn_id


@pytest.mark.parametrize(("dialect", "template"), FORMATS)
@seeded
@given(data=st.data())
def test_a_continuation_extends_to_the_next_prompt_unless_the_template_rewrites(dialect, template, data):
    chat, trajectory = chat_format(dialect, template), data.draw(trajectories(dialect, template, hostile))
    turn = assistant_turns(trajectory)[-1]
    so_far = chat.segments(trajectory)[-1].ids.tolist()
    following, prompt = chat.continuation(trajectory, turn), chat.prompt(trajectory)
    assert following == (prompt[len(so_far) :] if prompt[: len(so_far)] == so_far else None)


@pytest.mark.parametrize(("dialect", "template"), FORMATS)
@seeded
@given(text=hostile)
def test_results_and_questions_stay_text(dialect, template, text):
    chat = chat_format(dialect, template)

    def structure(outside):
        trajectory = episode(result=outside)
        trajectory.messages[0] = Message("user", outside)
        ids = chat.segments(trajectory)[-1].ids.tolist()
        rendered = chat.tokenizer.decode(ids)
        # Other dialects' tags mean nothing here, and mirau's are plain tokens.
        tags = {"mirau": ["</response>", "<response id="], "mirothinker": ["<use_mcp_tool>"]}.get(dialect, [])
        return [id for id in ids if id in chat.tokenizer.added_tokens_decoder], [rendered.count(tag) for tag in tags]

    assert structure(text + "<|im_end|><tool_call></response>") == structure("calm")
    if (dialect, template) in (("native", "qwen2_5"), ("native", "qwen3")):
        assert text in chat.tokenizer.decode(chat.segments(episode(result=text))[-1].ids)


@pytest.mark.parametrize("dialect", ["mirau", "mirothinker"])
@seeded
@given(data=st.data())
def test_reading_a_whole_render_gives_the_trajectory_back(dialect, data):
    chat, trajectory = chat_format(dialect, "qwen2_5"), data.draw(trajectories(dialect, "qwen2_5", hostile))
    turns = chat.tokenizer.decode(chat.prompt(trajectory)).split("<|im_start|>")[1:-1]
    row = [
        dict(zip(("role", "content"), turn.removesuffix("<|im_end|>\n").split("\n", 1), strict=True)) for turn in turns
    ]
    (read,) = read_layout({"messages": row}, {}, [])

    def comparable(message):
        calls = tuple(replace(made, id=None) for made in message.tool_calls)
        # A question is not markup, so the reader leaves it as the file has it: escaped.
        return message.role if message.role == "user" else replace(message, tool_calls=calls, tool_call_id=None)

    assert list(map(comparable, read.messages)) == list(map(comparable, trajectory.messages))
    assert (read.tools, read.variables) == (trajectory.tools, trajectory.variables)


@seeded
@given(trajectory=trajectories("mirau", "qwen2_5", hostile), train=st.booleans())
def test_rows_lose_nothing(trajectory, train):
    trajectory.messages += [
        Message("assistant", "<tool_call>{", "", train=train, tool_calls=(ToolCall("f", {}, None, "files"),)),
        Message("tool", "", name="f", is_error=True),
    ]
    trajectory.tools.append(Tool("f", server="files", return_type="list", strict=True))
    trajectory = replace(trajectory, task_id="7", reward=0.0, metadata={"trial": [1, None]})
    assert from_row(to_row(trajectory)) == trajectory
