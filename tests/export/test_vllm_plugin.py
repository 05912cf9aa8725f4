"""The parsers that an export carries, against a stand-in for vLLM, which needs a GPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.exports import CONVERSATION, TOOL, save_peft_adapter
from support.vllm_parsers import Server
from tooltune.data.chat_format import ChatFormat
from tooltune.data.openai_format import tool_to_openai
from tooltune.data.trajectory import Message, ToolCall, Trajectory
from tooltune.train.export import export_run

REQUEST = SimpleNamespace(tool_choice="auto", max_tokens=None, max_completion_tokens=None)
TRICKY = ToolCall("add", {"a": "</tool_call> </arguments> <|im_end|>", "b": [1.5, None]})
TURNS = [
    CONVERSATION[1],
    CONVERSATION[3],
    CONVERSATION[5],
    Message("assistant", "It is\n\n5 < 6.", "Let me see.\nYes."),
    Message("assistant", "I will not write <tool_call> twice.", tool_calls=(TRICKY,)),
]


@pytest.fixture(scope="module", params=["mirau", "mirothinker"])
def served(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    save_peft_adapter(tiny_model(), folder / "adapter")
    export = export_run(folder / "adapter", folder / "export", dialect=request.param)
    with pytest.MonkeyPatch.context() as patch:
        server = Server(export / "deploy" / "vllm_plugin.py", "tooltune", patch)
    return server, ChatFormat.load(str(export), request.param)


def sampled(chat, turn):
    segment = chat.segments(Trajectory([CONVERSATION[0], turn], [TOOL]))[0]
    return segment.ids[segment.trained_positions].tolist()


def whole(server, chat, ids, request=REQUEST):
    reasoning, content, calls = server.parse(chat.decode(ids), request)
    return reasoning or "", content or "", [(call.name, json.loads(call.arguments)) for call in calls]


def streamed(server, chat, ids, size, request=REQUEST):
    pieces = [ids[start : start + size] for start in range(0, len(ids), size)]
    deltas = list(server.stream([(chat.decode(piece), piece) for piece in pieces], request))
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return (
        "".join(delta.reasoning or "" for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
    )


@pytest.mark.parametrize("turn", TURNS)
def test_a_trained_turn_comes_back_as_it_went_in(served, turn):
    server, chat = served
    ids = sampled(chat, turn)
    expected = (turn.reasoning or "", turn.content, [(call.name, call.arguments) for call in turn.tool_calls])
    assert whole(server, chat, ids) == expected
    for size in (1, 3, len(ids)):
        assert streamed(server, chat, ids, size) == expected


def test_a_reply_that_is_sent_back_gives_the_trained_prompt(served):
    server, chat = served
    reasoning, content, calls = whole(server, chat, sampled(chat, CONVERSATION[1]))
    functions = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    reply = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": functions}
    messages = [{"role": "user", "content": CONVERSATION[0].content}, reply]
    messages.append({"role": "tool", "content": [{"type": "text", "text": CONVERSATION[2].content}]})
    variables = {"date": "2030-01-01"}
    prompt = chat.tokenizer.apply_chat_template(
        messages, tools=[tool_to_openai(TOOL)], add_generation_prompt=True, return_dict=False, **variables
    )
    assert prompt == chat.prompt(Trajectory(CONVERSATION[:3], [TOOL], variables))


def test_parallel_calls_each_get_an_index(served):
    server, chat = served
    ids = sampled(chat, replace(CONVERSATION[5], tool_calls=(TRICKY, ToolCall("add", {}))))
    both = [("add", TRICKY.arguments), ("add", {})]
    # MiroThinker makes one call a turn, so its training data splits these.
    first_turn = ids[: ids.index(chat.end_of_turn_id) + 1]
    assert streamed(server, chat, first_turn, 1)[2] == both[: 2 if chat.dialect.name == "mirau" else 1]


def test_a_call_that_is_cut_short_stays_text(served):
    server, chat = served
    ids = sampled(chat, CONVERSATION[5])[:-12]
    request = SimpleNamespace(**vars(REQUEST) | {"max_tokens": len(ids)})
    assert whole(server, chat, ids) == streamed(server, chat, ids, 1, request) == ("", chat.decode(ids), [])


def test_without_tools_the_text_is_returned_as_written(served):
    server, chat = served
    ids = sampled(chat, CONVERSATION[1])
    assert whole(server, chat, ids, SimpleNamespace(tool_choice="none")) == ("", chat.decode(ids), [])
