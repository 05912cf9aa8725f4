import re
from pathlib import Path

import yaml

from tooltune.rollout.sandboxes import SandboxSettings

PAGE = (Path(__file__).parents[2] / "docs/sandboxes.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_page_lists_the_defaults():
    assert yaml.safe_load(block("yaml"))["environment"]["sandbox"] == SandboxSettings(name="bubblewrap").model_dump()


def test_the_example_runs(capsys):
    exec(block("python"), {})
    assert capsys.readouterr().out == "6\n"
