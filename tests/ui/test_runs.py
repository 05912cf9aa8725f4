import json
import shutil
from collections import Counter

import pytest

from support.training import column, conversation, write_pairs, write_rows
from support.web import answer, begin, episodes, events, get, say, web
from tooltune.data.chat_format import ChatFormat
from tooltune.data.inspection import render
from tooltune.rollout.episode_files import read_episodes


@pytest.fixture
def client(runs, tmp_path):
    with web(runs, tmp_path) as client:
        yield client


def test_every_kind_of_folder_is_listed_with_its_lineage(runs, tmp_path):
    moved = shutil.copytree(runs, tmp_path / "moved")
    with web(moved, tmp_path / "playground") as client:
        listed = [(run["id"], run["kind"], run["continues"], run["start_step"]) for run in get(client, "runs")]
    assert listed == [
        ("all", "pipeline", None, 0),
        ("all/sft", "sft", None, 0),
        ("all/grpo", "grpo", "all/sft", 2),
        ("eval", "eval", None, 0),
        ("harness", "rollout", None, 0),
        ("rollout", "rollout", None, 0),
    ]


def test_curves_and_episodes_are_those_of_the_files_which_stay_untouched(runs, client):
    before = {file: file.stat().st_mtime_ns for file in runs.rglob("*")}
    curves = get(client, "run", run="all/grpo")["curves"]
    assert curves["reward"] == {"steps": [1, 2], "values": column(runs / "all/grpo", "reward")}
    for run in ("all/sft", "all/grpo", "rollout", "eval"):
        listed = episodes(client, run)["episodes"]
        rows = [get(client, "episode", run=run, file=one["file"], line=one["line"]) for one in listed]
        assert [row.pop("source") for row in rows] == [one["source"] for one in listed] != []
        assert Counter(map(json.dumps, rows)) == Counter(map(json.dumps, read_episodes(runs / run)))
    assert before == {file: file.stat().st_mtime_ns for file in runs.rglob("*")}


def test_a_single_run_can_be_the_runs_folder(runs, tmp_path):
    with web(runs / "all/grpo", tmp_path) as client:
        assert [run["id"] for run in get(client, "runs")] == ["."]
        assert episodes(client, ".", source="train")["total"] == 16


def test_sub_agents_and_rollbacks_are_searched(client):
    for filters in ({"tool": "echo"}, {"text": "deep down"}, {"text": "<tool_call>{"}):
        assert [one["rollbacks"] for one in episodes(client, "harness", **filters)["episodes"]] == [1]


def test_an_adapter_changes_what_the_playground_streams(runs, tmp_path):
    answers = []
    with web(runs, tmp_path, overrides=["--temperature", "0"]) as client:
        assert client.post("conversations", json={"agent": "all/grpo", "adapter": str(runs)}).status_code == 404
        for agent, adapter in (("all/sft", None), ("all/grpo", "all/sft/adapter"), ("all/grpo", "none")):
            answers.append(answer(say(client, begin(client, agent, adapter), "Say something about 3.")))
        held = begin(client, "all/sft")
        client.post(f"{held}/messages", data={"text": "Say something about 3."})
        seen = list(events(client, held))
    assert answers[0] == answers[1] != answers[2]
    assert "".join(event["text"] for event in seen if event["type"] == "text").strip() == answers[0]


def test_a_row_is_coloured_as_it_is_trained(runs, client):
    asked = {"dataset": "all/sft/dataset.jsonl", "agent": "all/sft"}
    assert get(client, "datasets") == [asked["dataset"], "rollout/verified/shard-0-of-1.jsonl"]
    assert get(client, "dataset", **asked)["unit"] == "tokens"
    chat = ChatFormat.load(str(runs.parent / "talker"), "mirau")
    expected = [list(map(list, one.parts)) for one in render(str(runs / asked["dataset"]), chat) if one.row == 3]
    assert [one["parts"] for one in get(client, "dataset/row", position=2, **asked)["segments"]] == expected != []


def test_problems_are_marked_on_their_rows(runs, tmp_path):
    file, pairs = tmp_path / "rows.jsonl", tmp_path / "pairs.jsonl"
    fine = {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}
    write_rows(file, [fine, "no row", {"messages": conversation(1, "Done.")}, fine, 7])
    write_pairs(pairs)
    with web(runs, tmp_path / "playground", data=[str(file), str(pairs)]) as client:
        rows = get(client, "dataset/rows", dataset=file, problem="any")["rows"]
        marked = [(row["position"], row["problems"][0]["kind"]) for row in rows]
        assert marked == [(1, "unreadable"), (2, "unknown_tool"), (3, "duplicate"), (4, "unreadable")]
        assert [row["row"] for row in get(client, "dataset/rows", dataset=file, offset=3)["rows"]] == [4, 5]
        assert "must be an object" in get(client, "dataset/row", dataset=file, position=1)["error"]
        pair = get(client, "dataset/row", dataset=pairs, position=0, agent="all/sft")
        assert [one["side"] for one in pair["segments"]] == ["chosen", "rejected"]
        write_rows(file, [fine])
        assert get(client, "dataset", dataset=file)["rows"] == 1
