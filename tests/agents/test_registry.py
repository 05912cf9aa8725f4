import subprocess
import sys
from typing import get_args

import pytest

from support.agents import play
from tooltune.data import registry
from tooltune.data.errors import UserError

PLUGIN = """
from tooltune.rollout.agents.kinds import loop

async def twice(context):
    await loop(context)
    context.summary = await context.conversation.ask("Are you sure?")

async def last_word(context, strip: str = ""):
    context.final_answer = context.summary.split()[-1].strip(strip)
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package as pip leaves it, with an entry point of every kind."""
    (tmp_path / "acme_plugin.py").write_text(PLUGIN)
    info = tmp_path / "acme_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-plugin\nVersion: 1.0\n")
    targets = dict.fromkeys(get_args(registry.Kind), "last_word") | {"agent": "twice"}
    groups = [f"[tooltune.{kind}]\nacme = acme_plugin:{target}\n" for kind, target in targets.items()]
    (info / "entry_points.txt").write_text("\n".join(groups))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme_plugin", None)


def test_an_installed_package_adds_an_agent_and_a_processor(installed):
    processor = {"name": "acme", "options": {"strip": "."}}
    episode, _ = play(["It is 41.", "No, 42."], type="acme", output_processors=[processor])
    assert (episode.turns, episode.score.success) == (2, True)


@pytest.mark.parametrize("kind", get_args(registry.Kind))
def test_an_entry_point_is_listed_at_once_and_imported_on_first_use(installed, kind):
    assert "acme" in registry.names(kind)
    with pytest.raises(UserError, match="Did you mean 'acme'"):
        registry.resolve(kind, "acmee")
    assert "acme_plugin" not in sys.modules
    assert registry.resolve(kind, "acme").__module__ == "acme_plugin"


def test_reading_the_agent_block_imports_nothing_heavy():
    code = (
        "import sys; from tooltune.rollout.loop import AgentSettings; AgentSettings(output_processors=['summary']);"
        "print(sorted({'torch', 'transformers', 'mcp', 'openai', 'jsonschema'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
