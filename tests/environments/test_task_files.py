import csv
import json

import pytest

from support.environments import build, call, play_each, results, write_rows
from tooltune.data.errors import UserError

ROWS = [
    {"id": "a", "prompt": "Two lines,\nand a comma", "answer": "007", "files": {"a.txt": "x"}, "level": "easy"},
    {"id": "b", "prompt": "Second", "answer": "é", "files": {"sub/b.txt": "y"}, "level": "hard"},
]


def note(session, text: str) -> list:
    session.state["notes"].append(text)
    return session.state["notes"]


def load(file, rewards=("answer",), **block):
    return build({"tasks": str(file), "rewards": list(rewards), **block})


@pytest.mark.parametrize("delimiter", ",;\t")
def test_json_lines_csv_and_parquet_give_the_same_tasks(tmp_path, delimiter):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "tasks.parquet")
    with (tmp_path / "tasks.csv").open("w", encoding="utf-8-sig", newline="") as stream:
        cells = [(row | {"files": json.dumps(row["files"])}).values() for row in ROWS]
        csv.writer(stream, delimiter=delimiter).writerows([["ID", "Question", "Answer", "Files", "level"], *cells])
    tasks = load(write_rows(tmp_path / "tasks.jsonl", *ROWS)).tasks("train")
    assert (tasks[0].answer, tasks[0].files, tasks[0].data) == ("007", {"a.txt": b"x"}, {"level": "easy"})
    assert load(tmp_path / "tasks.csv").tasks("train") == load(tmp_path / "tasks.parquet").tasks("train") == tasks


@pytest.mark.parametrize(
    ("row", "reward", "message"),
    [
        ({"text": "Hi", "answer": 1}, "answer", "row 1: Its `prompt` .* is missing or empty: {'text'"),
        ({"prompt": " ", "answer": 1}, "answer", "missing or empty"),
        ({"prompt": "Hi", "answer": ""}, "answer", "tasks.jsonl: Task task-1 needs an `answer`"),
        ({"prompt": "Hi", "answer": float("nan")}, "math", "needs an `answer`"),
        ({"prompt": "Hi", "answer": 1, "files": {"../a": ""}}, "answer", "inside the working folder"),
        ({"messages": [{"role": "assistant", "content": "4"}], "answer": 4}, "answer", "must end with the user"),
        ({"prompt": "Hi"}, "final_state", "needs `expected_state`"),
        ({"prompt": "Hi"}, "calls", "needs `expected_calls`"),
        ({"prompt": "Hi"}, "tests", "needs `tests`"),
        ({"prompt": "Hi", "tests": ["assert check(f)"]}, "tests", "assert CALL == LITERAL"),
        ({"prompt": "Hi"}, "format", "Nothing decides whether a task is solved"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused_as_it_loads(tmp_path, row, reward, message):
    with pytest.raises(UserError, match=message):
        load(write_rows(tmp_path / "tasks.jsonl", row), [reward]).tasks("train")


def test_an_id_used_twice_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 2: The id 'a' is used twice"):
        load(write_rows(tmp_path / "tasks.jsonl", ROWS[0], ROWS[0])).tasks("train")


def test_a_held_out_share_keeps_equal_prompts_together_however_the_file_is_ordered(tmp_path):
    rows = [{"prompt": f"Question {number % 100}", "answer": 1} for number in range(200)]
    sides = []
    for order in (rows, rows[::-1]):
        environment = load(write_rows(tmp_path / "tasks.jsonl", *order), test_fraction=0.25)
        assert len(environment.tasks("train")) + len(environment.tasks("test")) == 200
        sides.append([{task.prompt for task in environment.tasks(split)} for split in ("train", "test")])
    train, test = sides[0]
    assert sides[0] == sides[1]
    assert 15 < len(test) < 35
    assert not train & test


def test_held_out_tasks_leave_the_training_file_and_are_never_made_up(tmp_path, caplog):
    file = write_rows(tmp_path / "tasks.jsonl", *ROWS)
    environment = load(file, test_tasks=write_rows(tmp_path / "test.jsonl", ROWS[1]))
    assert [task.id for task in environment.tasks("train")] == ["a"]
    assert "1 training tasks are also held out" in caplog.text
    with pytest.raises(UserError, match="No tasks are held out"):
        load(file).tasks("test")


def test_each_episode_has_its_own_state_and_the_user_speaks_between_turns(tmp_path):
    row = {
        "prompt": "Note a.",
        "answer": "ok",
        "initial_state": {"notes": []},
        "user_turns": ["More.", "More.", "Well?"],
    }
    environment = load(write_rows(tmp_path / "tasks.jsonl", row), tools=[f"{__file__}:note"])
    turns = [call("note", text="a"), "1", call("note", text="b"), "2", "3", "ok"]
    for episode in play_each(environment, environment.tasks("train") * 3, lambda _: turns):
        said = [message.content for message in episode.trajectory.messages if message.role == "user"]
        assert said == ["Note a.", "More.", "More.", "Well?"]
        assert [result.content for result in results(episode)] == ['["a"]', '["a","b"]']
        assert episode.score.success


def test_assistant_turns_that_come_with_a_task_are_context_only(tmp_path):
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    (task,) = load(write_rows(tmp_path / "tasks.jsonl", {"messages": messages, "answer": 1})).tasks("train")
    assert not task.opening[1].train
