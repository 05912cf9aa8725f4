import json
from functools import partial

import pytest

from support.web import answer, begin, events, get, say, web
from tooltune.data.reading import read_trajectories
from tooltune.ui.web.loaded_agent import OPEN_SESSIONS

READ = "open('notes.txt').read()"


@pytest.fixture
def start(obedient, tmp_path):
    return partial(web, tmp_path / "runs", tmp_path / "playground", agents=[obedient])


def test_a_file_reaches_its_own_sandbox_and_nothing_else(start, obedient, tmp_path):
    with start() as client:
        first, second = begin(client, obedient), begin(client, obedient)
        exchange = say(client, first, f"len({READ})", [("../../notes.txt", b"heliotrope")])
        assert (answer(exchange), exchange["files"]) == ("It gave 10", ["notes.txt"])
        assert "FileNotFoundError" in answer(say(client, second, READ))
        assert not any(b"heliotrope" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
        again = say(client, first, READ)
        assert (answer(again), again["tools_restarted"]) == ("It gave 'heliotrope'", False)


def test_the_harness_can_show_a_file_to_the_model(start, obedient):
    with start(overrides=["--agent.input_processors", "[file_content]"]) as client:
        held = begin(client, obedient)
        say(client, held, "1", [("notes.txt", b"heliotrope")])
        assert json.dumps(say(client, held, "2")["episode"]["messages"]).count("heliotrope") == 1


def test_the_main_task_is_what_the_person_asked(start, obedient):
    with start(overrides=["--agent.prompts.system", "You serve {{ main_task }}"]) as client:
        held = begin(client, obedient)
        for text in ("1 + 1", "2 + 2"):
            assert say(client, held, text)["episode"]["messages"][0]["content"] == f"You serve {text}"


def test_files_are_refused_without_a_sandbox_or_above_the_limit(start, obedient):
    with start(overrides=["--environment", "null"], max_upload_mb=1) as client:
        held = begin(client, obedient)
        post = partial(client.post, f"{held}/messages", data={"text": "1"})
        assert post(files={"files": ("big", bytes(2**20))}).status_code == 413
        assert post(files=[("files", ("a", b"1")), ("files", ("b/a", b"2"))]).status_code == 400
        assert client.post(f"{held}/messages", content=iter([b"text=1"])).status_code == 411
        assert get(client, held)["exchanges"] == []
        assert "no sandbox" in say(client, held, "1", [("notes.txt", b"")])["error"]


def test_cancelled_and_failed_requests_are_left_out_of_the_history(start, obedient):
    with start() as client:
        held, queued = begin(client, obedient), begin(client, obedient)
        say(client, held, "kept = 41")
        client.post(f"{held}/messages", data={"text": "wait"})
        watching = events(client, held)
        next(event for event in watching if event["type"] == "message")
        assert client.post(f"{held}/messages", data={"text": "1"}).status_code == 409
        assert client.delete(held).status_code == 409
        client.post(f"{queued}/messages", data={"text": "wait"})
        client.post(f"{queued}/cancel")
        client.post(f"{held}/cancel")
        assert list(watching)[-1]["outcome"] == list(events(client, queued))[-1]["outcome"] == "cancelled"
        assert say(client, held, "fail")["outcome"] == "outage"
        last = say(client, held, "kept + 1")
    assert answer(last) == "It gave 42"
    assert [one["content"] for one in last["episode"]["messages"] if one["role"] == "user"] == ["kept = 41", "kept + 1"]


def test_a_conversation_survives_a_restart_and_becomes_training_data(start, obedient, tmp_path):
    with start() as client:
        held = begin(client, obedient)
        assert say(client, held, "ramble")["outcome"] == "truncated"
        assert client.post(f"{held}/save").status_code == 400
        say(client, held, "1 + 1")
        client.post(f"{held}/save")
        client.post(f"{held}/messages", data={"text": "wait"})
    with start() as client:
        assert [one["title"] for one in get(client, "conversations")] == ["ramble"]
        assert say(client, held, "2 + 2")["tools_restarted"]
        client.post(f"{held}/save")
        client.delete(held)
        assert get(client, "conversations") == []
        (saved,) = get(client, "datasets")
        assert get(client, "dataset", dataset=saved)["problems"] == []
    (trajectory,) = read_trajectories(tmp_path / "playground/trajectories")
    said = [(one.content, one.train) for one in trajectory.messages if one.role == "assistant" and one.content]
    assert said == [("Well, so", False), ("It gave 2", True), ("It gave 4", True)]


def test_only_the_latest_conversations_keep_their_sandboxes(start, obedient):
    with start() as client:
        held = [begin(client, obedient) for _ in range(OPEN_SESSIONS + 1)]
        for one in held:
            say(client, one, "1")
        assert [say(client, one, "2")["tools_restarted"] for one in (held[1], held[0])] == [False, True]
