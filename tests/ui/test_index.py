import json
import os

import pytest

from support.web import episodes, get, web
from tooltune.data.store import cache_folder
from tooltune.rollout.episode_files import row_line


def row(number, said="Hello.", tool=None, **more):
    calls = [{"type": "function", "function": {"name": tool, "arguments": '{"city": "Tromsø"}'}}] if tool else []
    messages = [
        {"role": "system", "content": "Shared wording."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": said, "tool_calls": calls},
    ]
    return {"messages": messages, "opening_length": 2, "task_id": f"t{number}", "step": number} | more


@pytest.fixture
def file(tmp_path):
    (tmp_path / "runs/a/episodes").mkdir(parents=True)
    return tmp_path / "runs/a/episodes/train-000001.jsonl"


@pytest.fixture
def client(file, tmp_path):
    with web(tmp_path / "runs", tmp_path / "playground") as client:
        yield client


def write(file, *rows):
    file.write_bytes(b"".join(map(row_line, rows)))


def steps(client, **filters):
    return [episode["step"] for episode in episodes(client, "a", **{"order": "earliest"} | filters)["episodes"]]


def test_filters(client, file):
    write(
        file,
        row(0, 'Say "100%" OR \\boxed{7}', reward=0.0, success=False, stop_reason="truncated"),
        row(1, "東京都の天気", "look", reward=1.0, success=True),
        row(2, tool="look_up", reward=0.5, success=False),
        row(3, reward=None, success=None, stop_reason="outage", outage="The judge is down."),
    )
    cases = [
        ({"min_step": 1, "max_step": 2}, [1, 2]),
        ({"max_step": 0}, [0]),
        ({"max_reward": 0}, [0]),
        ({"min_reward": 0.5, "success": False}, [2]),
        ({"stop_reason": "truncated"}, [0]),
        ({"tool": "look"}, [1]),
        ({"task": "t2"}, [2]),
        ({"source": "collected"}, []),
        ({"text": '"100%" or \\BOX'}, [0]),
        ({"text": "都の天"}, [1]),
        ({"text": "TROMSØ"}, [1, 2]),
        ({"text": "judge"}, [3]),
        ({"text": "Shared wording"}, []),
        ({"order": "lowest_reward"}, [0, 2, 1, 3]),
        ({"order": "latest", "offset": 1, "limit": 2}, [2, 1]),
    ]
    assert [(filters, steps(client, **filters)) for filters, _ in cases] == cases
    found = episodes(client, "a")
    assert (found["total"], found["success_rate"], found["mean_reward"]) == (4, 1 / 3, 0.5)
    assert found["choices"]["tool"] == ["look", "look_up"]


@pytest.mark.parametrize("filters", [{"text": "ab"}, {"rewrd": 1}, {"min_step": 10**30}, {"order": "id; --"}])
def test_a_bad_filter_is_refused_rather_than_ignored(client, filters):
    response = client.get("episodes", params={"run": "a"} | filters)
    assert response.status_code in (400, 422) and response.json()["error"]["message"]


def test_a_file_is_followed_as_it_grows_by_any_pieces(client, file):
    content = b"".join(row_line(row(number, "é")) for number in range(3))
    ends = [index for index, byte in enumerate(content) if byte == ord("\n")]
    for size in sorted({*range(0, len(content), 97), *ends, len(content)}):
        with file.open("ab") as stream:
            stream.write(content[stream.tell() : size])
        found = episodes(client, "a", order="earliest")
        assert [one["line"] for one in found["episodes"]] == [line for line, end in enumerate(ends, 1) if end <= size]
        assert not found["unreadable"]
    assert get(client, "episode", run="a", file=f"episodes/{file.name}", line=3)["task_id"] == "t2"


def test_rewritten_and_removed_files_leave_nothing_behind(client, file):
    write(file, row(1, "first"))
    assert steps(client, text="first") == [1]
    write(file, row(2, "other"))
    os.utime(file, ns=(1, 1))
    assert (steps(client), steps(client, text="first")) == ([2], [])
    write(file, row(3, "other"), row(4))
    assert steps(client) == [3, 4]
    write(file.with_name("draft"), row(5))
    file.with_name("draft").replace(file)
    assert steps(client) == [5]
    file.unlink()
    assert steps(client) == []
    assert client.get("episode", params={"run": "a", "file": f"episodes/{file.name}", "line": 1}).status_code == 404


def test_an_unfinished_index_says_so_and_goes_on(client, file, monkeypatch):
    write(file, *map(row, range(2000)))
    monkeypatch.setattr("tooltune.ui.web.episodes.INDEXING_SECONDS", -1)
    assert get(client, "episodes", run="a")["indexed"] == 0
    monkeypatch.setattr("tooltune.ui.web.episodes.INDEXING_SECONDS", 0.02)
    assert get(client, "episode", run="a", file=f"episodes/{file.name}", line=1500)["task_id"] == "t1499"
    assert episodes(client, "a")["total"] == 2000


def test_odd_lines_are_counted_and_the_rest_are_shown(client, file):
    odd = [b"{broken", b"[1]", b"", b'{"messages": 3}', b'{"messages": [{"role": "wizard"}]}']
    rows = [row(1, "half \ud83d", reward=float("nan")), row(2, "a\0b")]
    file.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([json.dumps(rows[0]).encode(), *odd, json.dumps(rows[1]).encode()]))
    found = episodes(client, "a", order="earliest")
    assert found["unreadable"] == {f"episodes/{file.name}": 4}
    assert [(one["line"], one["answer"]) for one in found["episodes"]] == [(1, "half ?"), (7, "a\0b")]
    assert get(client, "episode", run="a", file=f"episodes/{file.name}", line=1)["reward"] == "NaN"


def test_a_damaged_index_is_built_again(client, file, tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLTUNE_CACHE", str(tmp_path / "cache"))
    write(file, row(1))
    assert steps(client) == [1]
    (index,) = cache_folder().rglob("*.sqlite")
    index.write_bytes(b"not a database" * 100)
    assert "damaged" in client.get("episodes", params={"run": "a"}).text
    assert steps(client) == [1]
