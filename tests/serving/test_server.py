import asyncio
import json
import re
import socket
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from support.adding import add
from support.overfit import ANSWER, PLAIN_SYSTEM, QUESTION, THOUGHT, TOOL
from support.serving import running, wait_until
from tooltune.data.openai_format import tool_to_openai
from tooltune.ui.server.app import model_app
from tooltune.ui.server.http import MAX_BODY_BYTES
from tooltune.ui.server.recording import Recorder
from tooltune.ui.target import find_target

ASKED = {"model": "adder", "messages": [{"role": "user", "content": QUESTION}], "tools": [tool_to_openai(TOOL)]}


def serving(model, dialect="mirau", **options):
    target = find_target(model, ["--dialect", dialect, "--temperature", "0", "--dtype", "float32"])
    return running(model_app(target, **options))


@pytest.fixture(scope="module")
def url(adder):
    with serving(adder) as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def active_requests(url):
    return httpx.get(url.replace("/v1", "/health")).json()["active_requests"]


def complete(client, stream, **request):
    if not stream:
        return client.chat.completions.create(**ASKED | request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ASKED | request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def tool_loop(client, stream):
    messages = list(ASKED["messages"])
    while (choice := complete(client, stream, messages=messages).choices[0]).finish_reason == "tool_calls":
        messages.append(choice.message.model_dump(exclude_none=True))
        for call in choice.message.tool_calls:
            result = {"add": add}[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return [*messages, choice.message.model_dump(exclude_none=True)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_completes_a_tool_loop(client, stream):
    _, calling, result, answer = tool_loop(client, stream)
    assert (calling["reasoning_content"], calling["content"]) == (THOUGHT, "Wait.")
    assert (result["content"], answer["content"]) == ("5", ANSWER)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_the_models_own_template(adder, stream):
    with serving(adder, "native") as url, openai.OpenAI(base_url=url, api_key="any") as client:
        _, calling, _, answer = tool_loop(client, stream)
    assert (calling["reasoning_content"], calling["content"], answer["content"]) == (THOUGHT, "Wait.", ANSWER)


def test_thinking_and_text_arrive_in_pieces(client):
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ASKED, stream=True)]
    assert sum(hasattr(delta, "reasoning_content") for delta in deltas) > 2
    assert sum(bool(delta.content) for delta in deltas) > 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_calls_from_plain_text(adder, stream):
    messages = [{"role": "system", "content": PLAIN_SYSTEM}, {"role": "user", "content": QUESTION}]
    with serving(adder, "mirothinker") as url, openai.OpenAI(base_url=url, api_key="any") as client:
        reply = complete(client, stream, model="MiroThinker", messages=messages, tools=openai.omit).choices[0].message
        pattern = "<use_mcp_tool>.*<tool_name>(.*)</tool_name>.*<arguments>(.*)</arguments>.*</use_mcp_tool>"
        name, arguments = re.search(pattern, reply.content, re.DOTALL).groups()
        messages += [reply, {"role": "user", "content": str(add(**json.loads(arguments)))}]
        answer = complete(client, stream, model="MiroThinker", messages=messages, tools=openai.omit).choices[0].message
    assert (name, reply.tool_calls, answer.content) == ("add", None, ANSWER)


@pytest.mark.parametrize("stream", [False, True])
def test_limits_stops_choices_and_counts(client, stream):
    cut = complete(client, stream, max_completion_tokens=25, n=2)
    assert [choice.finish_reason for choice in cut.choices] == ["length"] * 2
    assert cut.usage.completion_tokens == 50
    stopped = complete(client, stream, stop="it.").choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("Wa", "stop")
    plain = complete(client, stream, tool_choice="none").choices[0].message
    assert plain.content.startswith("Wait.\n<tool_call>")
    assert not plain.tool_calls


def test_a_seed_repeats_a_sample_and_choices_differ(client):
    def texts(**seed):
        return [
            choice.message.content
            for choice in complete(client, False, temperature=9, max_tokens=9, n=2, **seed).choices
        ]

    assert texts(seed=1) == texts(seed=1) != texts(seed=2)
    assert len({*texts(), *texts()}) == 4


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300}, {"temperature": 1, "top_p": 1e-300}])
def test_vanishing_sampling_values_are_greedy(client, extreme):
    assert complete(client, False, **extreme).choices[0].message.content == "Wait."


def chat(**changes):
    return json.dumps(ASKED | changes)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("chat/completions", '{"messages": [', 400, "not valid JSON"),
        ("chat/completions", b"\xff\xfe\xfd", 400, "not valid JSON"),
        ("chat/completions", "[" * 100_000, 400, "not valid JSON"),
        ("chat/completions", "[]", 400, "JSON object"),
        ("chat/completions", "{}", 400, "messages"),
        ("chat/completions", chat(messages=[]), 400, "messages"),
        ("chat/completions", chat(messages=[{"role": "wizard\ud83d"}]), 400, "Unknown role"),
        ("chat/completions", chat(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), 400, "text only"),
        ("chat/completions", chat(tools=[{"type": "function"}]), 400, "name"),
        ("chat/completions", chat(temperature="hot"), 400, "temperature"),
        ("chat/completions", chat(max_tokens=0), 400, "max_tokens"),
        ("chat/completions", chat(tool_choice="required"), 400, "does not support tool_choice"),
        ("chat/completions", chat(response_format={"type": "json_object"}), 400, "does not support response_format"),
        (
            "chat/completions",
            chat(messages=[{"role": "user", "content": "ab " * 9000}], stream=True),
            400,
            "context length",
        ),
        ("chat/completions", " " * (MAX_BODY_BYTES + 1), 413, "larger than 16 MiB"),
        ("completions", '{"prompt": "Hello"}', 400, "token ids"),
        ("completions", '{"prompt": [512]}', 400, "below 512"),
        ("completions", '{"prompt": [1], "max_tokens": 8192}', 400, "context length"),
        ("completions", '{"prompt": [1], "model": "other"}', 404, "no model 'other'"),
        ("load_lora_adapter", '{"lora_name": "a", "lora_path": "/a"}', 404, "--adapter-loading"),
        ("embeddings", "{}", 404, "/v1/chat/completions"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_requests_get_openai_errors(url, path, body, status, message):
    response = httpx.post(f"{url}/{path}", content=body, timeout=120)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, "invalid_request_error")
    assert message in error["message"]


def test_a_client_that_leaves_frees_its_place(adder, monkeypatch):
    from tooltune.rollout.engines import local

    # Whatever the machine's speed, these requests would go on for ever.
    monkeypatch.setattr(local.LocalEngine, "_advance", lambda *_: None)
    with serving(adder) as url:
        for path, body in [
            ("chat/completions", chat()),
            ("chat/completions", chat(stream=True, n=2)),
            ("completions", '{"prompt": [1]}'),
        ]:
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
                head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
                connection.sendall((head + body).encode())
                wait_until(lambda: active_requests(url) > 0)
            wait_until(lambda: active_requests(url) == 0)


def test_64_clients_all_get_answers(url):
    async def ask(client, stream):
        reply = await client.chat.completions.create(**ASKED, stream=stream)
        if not stream:
            return reply.choices[0].message.tool_calls[0]
        (call,) = [call async for chunk in reply for call in chunk.choices[0].delta.tool_calls or ()]
        return call

    async def main():
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=300) as client:
            return await asyncio.gather(*(ask(client, number % 2 == 0) for number in range(64)))

    calls = asyncio.run(main())
    assert {call.function.arguments for call in calls} == {'{"a": 2, "b": 3}'}
    assert len({call.id for call in calls}) == 64


def test_a_recorded_tool_loop_is_one_trajectory(adder, tmp_path):
    file = tmp_path / "seen.jsonl"
    with Recorder(file) as recorder, serving(adder, recorder=recorder, key="a-long-secret") as url:
        with openai.OpenAI(base_url=url, api_key="a-long-secret") as client:
            tool_loop(client, stream=True)
            complete(client, False, messages=[{"role": "user", "content": "My key is a-long-secret."}], max_tokens=2)
        with openai.OpenAI(base_url=url, api_key="wrong") as client, pytest.raises(openai.AuthenticationError):
            complete(client, False)
    whole, cut = map(json.loads, file.read_text().splitlines())
    assert [message["content"] for message in whole["messages"]] == [QUESTION, "Wait.", "5", ANSWER]
    assert whole["tools"] == ASKED["tools"]
    assert (cut["messages"][0]["content"], cut["messages"][1]["weight"]) == ("My key is [key].", 0)
