import re
from pathlib import Path

import pytest
import yaml

from support.agents import play, settings
from tooltune.data import registry
from tooltune.rollout.agents.skills import Skill

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text(encoding="utf-8")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", examples("yaml"), ids=range(len(examples("yaml"))))
def test_each_recipe_example_is_valid(example):
    agent = settings(**yaml.safe_load(example)["agent"])
    assert agent != settings()
    for processor in agent.input_processors + agent.output_processors:
        assert callable(processor.build())


def test_the_skill_example_is_read(tmp_path):
    (tmp_path / "SKILL.md").write_text(*examples("markdown"))
    (tmp_path / "total.py").write_text("print(sum(arguments['numbers']))")
    assert Skill.read(tmp_path / "SKILL.md").schema.parameters["required"] == ["numbers"]


def test_the_processor_example_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    (tmp_path / "mine.py").write_text(*examples("python"))
    for name in (f"{tmp_path}/mine.py:last_line", "last_line"):
        assert play(["I looked.\nAnswer: 42"], output_processors=[name])[0].score.success
