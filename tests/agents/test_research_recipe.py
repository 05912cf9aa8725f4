import io
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from support.agents import ScriptedEngine, call, chat_format
from support.commands import run_command
from tooltune.data import registry
from tooltune.rollout.episode_files import read_episodes, read_rows
from tooltune.rollout.token_policy import TokenPolicy

PAGE = "https://library.example/routes.md"
QUESTION = "How long is the route of the ferry Sea Aster, in kilometres, to one decimal place?"
TURNS = [
    call("researcher", subtask="How long is the Sea Aster's route?"),
    call("google_search", q="Sea Aster", num=1),
    call("google_search", q="Sea Aster", num=1),
    call("reader", subtask=f"In {PAGE}, how long is the Inner Loop?"),
    call("scrape_and_extract_info", url=PAGE, info_to_extract="Inner Loop"),
    "Eight nautical miles.",
    f"The Inner Loop, of eight nautical miles ({PAGE}).",
    call("convert_units", value=8, to="kilometres", **{"from": "nautical_miles"}),
    r"\boxed{14.8}",
]


@pytest.fixture(autouse=True)
def in_a_copy_of_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "recipes/research", tmp_path / "research"))


@pytest.fixture
def scripted_model(monkeypatch):
    """Only the model is replaced: the recipe, tools, documents and sandbox are the shipped ones."""

    @asynccontextmanager
    async def provide(settings, environment):
        yield TokenPolicy(ScriptedEngine(TURNS), chat_format(), settings.sampling, settings.max_length)

    monkeypatch.setitem(registry._entries, ("provider", "local"), provide)


def test_it_answers_in_chat(scripted_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(QUESTION + "\n"))
    run_command("chat", "agent.yaml")
    shown = capsys.readouterr().out
    for expected in ("ferry_sea_aster.md", "[researcher] withdrawn", "is 8 nautical miles long", "14.816 kilometres"):
        assert expected in shown
    assert shown.rstrip().endswith(r"agent: \boxed{14.8}")


def test_it_is_evaluated(scripted_model, capsys):
    held_out = Path("test.jsonl")
    held_out.write_text(next(line for line in held_out.read_text().splitlines() if QUESTION in line))
    run_command("eval", "run", "agent.yaml", "--output-dir", "scores")
    (row,) = read_episodes(Path("scores"))
    assert (row["success"], row["metadata"]["final_answer"]) == (True, "14.8")
    researcher, reader = row["side_conversations"]
    assert (researcher["parent"], reader["parent"]) == ("main", researcher["id"])
    assert not any(message.get("is_error") for each in (row, researcher, reader) for message in each["messages"])


@pytest.mark.slow
def test_it_trains_a_tiny_model_of_its_architecture(tiny_model):
    small = [
        "--max_steps",
        2,
        "--batch_size",
        1,
        "--num_generations",
        2,
        "--max_completion_length",
        4,
        "--eval_tasks",
        1,
    ]
    run_command("train", "agent.yaml", "--model", tiny_model("qwen3"), "--dialect", "mirau", *small)
    steps = [row for row in read_rows(Path("runs/research/metrics.jsonl")) if "sampler_kl" in row]
    assert [step["step"] for step in steps] == [1, 2]
    assert all(step["sampler_logprob_gap"] < 0.05 for step in steps)
    assert Path("runs/research/adapter/adapter_config.json").is_file()
