import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.overfit import chat_format
from tooltune.data.trajectory import Tool
from tooltune.data.turn_text import TurnStream, markup_of, present_turn

CALLS = {
    "mirau": '<tool_call>\n<call id="0">\n{"name": "f", "args": {}}\n</call>\n</tool_call>',
    "mirothinker": "<use_mcp_tool><server_name>s</server_name><tool_name>f</tool_name>"
    "<arguments>{}</arguments></use_mcp_tool>",
    "qwen3": '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
}
WORDS = st.lists(
    st.sampled_from(["a", " ", "\n", "<", "<b>", "{", "é", "<\\|im_end|>", "<tool", "\\"]), max_size=8
).map("".join)


@pytest.mark.parametrize("dialect", CALLS)
@settings(derandomize=True, max_examples=100, deadline=None)
@given(data=st.data())
def test_a_stream_adds_up_to_the_whole_reply(dialect, data):
    chat = chat_format(dialect)
    opening = data.draw(st.sampled_from([None, "", "<think>\n", '<think type="mid">\n']))
    thinking = "" if opening is None else f"{opening}{data.draw(WORDS)}\n</think>\n"
    text = thinking + data.draw(WORDS) + data.draw(st.sampled_from(["", CALLS[dialect]]))
    text = text[: data.draw(st.just(len(text)) | st.integers(0, len(text)))]
    tools, size = data.draw(st.sampled_from([[], [Tool("f")]])), data.draw(st.integers(1, 9))

    got = {"content": "", "reasoning_content": ""}
    stream = TurnStream(
        markup_of(chat), lambda field, piece: got.update({field: got[field] + piece}), thinking=opening == ""
    )
    for start in range(0, len(text), size):
        stream.add(text[start : start + size])
    whole = present_turn(chat, text, tools, thinking=opening == "").message
    stream.finish(whole)
    assert got["content"].lstrip() == whole.content.lstrip()
    assert got["reasoning_content"].lstrip() == (whole.reasoning or "").lstrip()


def test_a_malformed_call_comes_back_as_text():
    chat = chat_format("mirau")
    message = present_turn(chat, "<think>\nHm\n</think>\n<tool_call>\n{", [Tool("f")], thinking=False).message
    assert (message.reasoning, message.content, message.tool_calls) == ("Hm", "<tool_call>\n{", ())
