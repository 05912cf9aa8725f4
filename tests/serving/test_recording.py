import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import openai
import pytest
from starlette.responses import Response

from support.adding import teach
from support.serving import ChatService, failure, running
from tooltune.data.errors import UserError
from tooltune.data.trajectory import Message, Trajectory
from tooltune.ui.server.proxy import proxy_app
from tooltune.ui.server.recording import Recorder

ASK = {"role": "user", "content": "Add 2 and 3."}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def contents(file):
    return sorted([message["content"] for message in row["messages"]] for row in rows(file))


def events(*deltas, finish_reason="tool_calls"):
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices += [{"index": 0, "delta": {}, "finish_reason": finish_reason}]
    chunks = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": {"total_tokens": 1}}]
    text = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return Response(f": keep-alive\n\n{text}data: [DONE]\n\n", media_type="text/event-stream")


@contextmanager
def proxying(answer, file, key=None, upstream_key=None):
    service = ChatService(answer)
    with (
        running(service.app) as upstream,
        Recorder(file) as recorder,
        running(proxy_app(upstream, recorder, key=key, upstream_key=upstream_key)) as url,
    ):
        yield url, service


@pytest.mark.slow
def test_an_existing_agent_gets_data_by_changing_its_base_url(tmp_path):
    service, file = ChatService(teach), tmp_path / "seen.jsonl"
    with running(service.app) as upstream:
        command = [sys.executable, "-m", "tooltune.cli", "serve", "--proxy", upstream, "--record", file, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = server.stderr.readline().split()[-1]
                with openai.OpenAI(base_url=url, api_key="sk-the-secret") as client:
                    (call,) = (
                        client.chat.completions.create(model="m", messages=[ASK], tools=TOOLS)
                        .choices[0]
                        .message.tool_calls
                    )
                    # Like most agents, it sends the call back without the reasoning.
                    turn = {"role": "assistant", "tool_calls": [call.model_dump()]}
                    result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
                    client.chat.completions.create(model="m", messages=[ASK, turn, result], tools=TOOLS)
            finally:
                server.send_signal(signal.SIGTERM)
            assert "holds 1 conversations" in server.stderr.read()
    assert server.returncode == 0
    assert service.requests[0][0]["authorization"] == "Bearer sk-the-secret"
    assert contents(file) == [["Add 2 and 3.", "", "5", "It is 5."]]
    assert rows(file)[0]["messages"][1]["reasoning_content"] == "I will add."
    assert file.read_text().startswith("{")
    assert "sk-the-secret" not in file.read_text()


def test_a_stream_passes_unchanged_and_is_recorded_whole(tmp_path):
    def piece(index, arguments, **opening):
        function = {"arguments": arguments} | ({"name": "add"} if opening else {})
        return {"tool_calls": [{"index": index, "function": function, **opening}]}

    deltas = [{"reasoning_content": "Hm"}, {"content": "Wa"}, {"content": "it"}, piece(0, "", id="x")]
    stream = events(*deltas, piece(1, '{"a"', id="y"), piece(0, '{"a": 1}'), piece(1, ": 2}"))
    with proxying(lambda body: stream, tmp_path / "seen.jsonl") as (url, _):
        assert httpx.post(f"{url}/chat/completions", json={"messages": [ASK], "stream": True}).content == stream.body
    turn = rows(tmp_path / "seen.jsonl")[0]["messages"][1]
    assert (turn["reasoning_content"], turn["content"]) == ("Hm", "Wait")
    calls = [(call["id"], call["function"]["arguments"]) for call in turn["tool_calls"]]
    assert calls == [("x", '{"a": 1}'), ("y", '{"a": 2}')]


def test_failures_pass_through_and_are_not_recorded(tmp_path, caplog):
    answers = iter([failure(429, "Slow down."), events({"content": "It"}, finish_reason=None)])
    with proxying(lambda body: next(answers), tmp_path / "seen.jsonl") as (url, _):
        refused = httpx.post(f"{url}/chat/completions", json={"messages": [ASK]})
        httpx.post(f"{url}/chat/completions", json={"messages": [ASK], "stream": True})
    assert (refused.status_code, refused.headers["retry-after-ms"]) == (429, "1")
    assert not rows(tmp_path / "seen.jsonl")
    assert "ended before its turn did" in caplog.text


@pytest.mark.parametrize(("upstream_key", "sent"), [(None, None), ("theirs", "Bearer theirs")])
def test_the_proxys_own_key_never_goes_upstream(tmp_path, upstream_key, sent):
    with proxying(teach, tmp_path / "seen.jsonl", "ours", upstream_key) as (url, service):
        httpx.post(f"{url}/chat/completions", json={"messages": [ASK]}, headers={"Authorization": "Bearer ours"})
    assert service.requests[0][0].get("authorization") == sent


def say(recorder, history, text):
    history.append(Message("user", text))
    recorder.record(Trajectory(list(history)), reply := Message("assistant", f"{text}!"), [])
    history.append(reply)


def test_the_file_is_whole_after_every_exchange_and_across_restarts(tmp_path):
    file, talks = tmp_path / "seen.jsonl", [[], [], []]
    for start in range(3):
        with Recorder(file) as recorder:
            for turn in range(20):
                # All begin alike.
                say(recorder, talks[turn % 3], "Hello" if (start, turn // 3) == (0, 0) else f"{start}.{turn}")
                assert contents(file) == sorted([message.content for message in talk] for talk in talks if talk)
                assert file.stat().st_size <= 2 * sum(len(line.strip()) + 1 for line in file.open())


def test_a_record_that_is_moved_away_meanwhile_loses_nothing(tmp_path):
    file, first, second = tmp_path / "seen.jsonl", [], []
    with Recorder(file) as recorder:
        say(recorder, first, "a")
        file.rename(tmp_path / "yesterday.jsonl")
        say(recorder, second, "b")
        say(recorder, first, "c")
    assert contents(file) == [["a", "a!", "c", "c!"], ["b", "b!"]]


def test_a_row_that_has_been_scored_is_not_replaced(tmp_path):
    file, talk = tmp_path / "seen.jsonl", []
    with Recorder(file) as recorder:
        say(recorder, talk, "a")
    file.write_text(json.dumps(rows(file)[0] | {"reward": 1}))
    with Recorder(file) as recorder:
        say(recorder, talk, "b")
    assert [(len(row["messages"]), row.get("reward")) for row in rows(file)] == [(2, 1), (4, None)]


@pytest.mark.parametrize(
    "text",
    ["my notes", '{"messages": []}\r{"messages": []}', '[{"messages": []}]', '{"loss": 1}\n', '{\n  "messages": []\n}'],
)
def test_a_file_of_something_else_is_left_alone(tmp_path, text):
    (file := tmp_path / "other.json").write_text(text)
    with pytest.raises(UserError, match=r"other\.json"), Recorder(file):
        pass
    assert file.read_bytes() == text.encode()


def test_two_servers_cannot_share_a_record(tmp_path):
    with (
        Recorder(tmp_path / "a.jsonl"),
        pytest.raises(UserError, match="Another server"),
        Recorder(tmp_path / "a.jsonl"),
    ):
        pass
