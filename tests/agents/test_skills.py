import asyncio
import sys

import pytest

from support.agents import Archive, call, play
from support.sandboxes import ALL, require
from tooltune.data.errors import UserError
from tooltune.rollout.agents.skills import SkillSettings, find_skills
from tooltune.rollout.sandboxes import SandboxSettings

TABLES = "---\nname: tables\ndescription: How to read tables.\nlicense: MIT\n---\n\n# Steps\n1. Read the header.\n"
TOTAL = """---
name: total
description: Add numbers.
script: total.py
parameters:
  type: object
  properties:
    numbers: {type: array, items: {type: number}}
    label: {type: string}
  required: [numbers]
---
Give at least one number.
"""


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


@pytest.fixture
def skills(tmp_path):
    script = "result = sum(arguments['numbers'])\nprint(arguments.get('label', ''), result)\n"
    return write(
        tmp_path / "skills",
        {"reading/tables/SKILL.md": TABLES, "total/SKILL.md": TOTAL, "total/total.py": script},
    )


def sandboxed(name="monty"):
    require(name)
    archive = Archive()
    archive.sandbox = SandboxSettings(name=name, timeout_seconds=120, packages=[])
    return archive


def results(episode):
    return [message.content for message in episode.trajectory.messages if message.role == "tool"]


def test_a_skill_is_a_tool_that_gives_its_instructions_as_often_as_asked(skills):
    allowed = {"folders": [skills], "allowed_skill_ids": ["tables"]}
    episode, _ = play([call("tables"), call("tables"), "42"], skills=allowed, environment_tools=[], rollback=True)
    assert [(tool.name, tool.description) for tool in episode.trajectory.tools] == [("tables", "How to read tables.")]
    assert results(episode) == ["# Steps\n1. Read the header."] * 2


@pytest.mark.parametrize("sandbox", ALL)
def test_a_script_runs_in_the_sandbox_with_checked_arguments_that_stay_data(skills, sandbox):
    label = "'); print('out') #\n\"\\"
    turns = [call("python", code="result = 7"), call("total", numbers=[40, 2], label=label), call("total", numbers="x")]
    turns += [call("python", code="result"), "42"]
    episode, _ = play(turns, environment=sandboxed(sandbox), skills=skills, tools=["python"])
    assert results(episode)[1:] == [f"{label} 42", "Bad arguments. $.numbers: 'x' is not of type 'array'", "7"]


def test_a_script_cannot_read_the_host(tmp_path):
    (tmp_path / "private.txt").write_text("host text")
    script = f"print(open({str(tmp_path / 'private.txt')!r}).read())"
    folder = write(tmp_path / "total", {"SKILL.md": TOTAL, "total.py": script})
    episode, _ = play([call("total", numbers=[]), "42"], environment=sandboxed(), skills=folder)
    assert episode.tool_errors == 1
    assert "host text" not in results(episode)[0]


def test_a_script_without_a_sandbox_is_refused_before_any_turn(skills):
    with pytest.raises(UserError, match=r"'total'.*environment\.sandbox"):
        play([], skills=skills)


def test_a_skills_files_reach_the_sandbox_except_hidden_ones_and_links(tmp_path):
    folder = write(tmp_path / "tables", {"SKILL.md": TABLES, "notes/units.txt": "metres", ".env": "KEY=1"})
    (tmp_path / "private.txt").write_text("host text")
    (tmp_path / "tables" / "link.txt").symlink_to(tmp_path / "private.txt")
    turns = [call("tables"), call("python", code="print(open('skills/tables/notes/units.txt').read())"), "42"]
    episode, _ = play(turns, environment=sandboxed(), skills=folder, tools=["python"])
    assert results(episode)[0].endswith("working folder: skills/tables/notes/units.txt")
    assert results(episode)[1] == "metres"


@pytest.mark.parametrize("saved", ["\ufeff" + TABLES.replace("\n", "\r\n"), "\n\n" + TABLES, TABLES.rstrip()])
def test_a_file_as_people_save_it_gives_the_same_skill(tmp_path, saved):
    clean, other = (write(tmp_path / name, {"SKILL.md": text}) for name, text in (("a", TABLES), ("b", saved)))
    assert find_skills(SkillSettings(folders=[other])) == find_skills(SkillSettings(folders=[clean]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"SKILL.md": "# Steps"}, "must begin with"),
        ({"SKILL.md": "---\nname: tables\nSteps"}, "must begin with"),
        ({"SKILL.md": TABLES.replace("name: tables", "name: a\nname: b")}, "'name' is given twice"),
        ({"SKILL.md": TABLES.replace("description", "summary")}, "description: Field required"),
        ({"SKILL.md": TABLES.replace("How to", "Tables: how to")}, "Quote text with a colon"),
        ({"SKILL.md": TABLES.replace("name: tables", "name: my tables")}, "name: String should match"),
        ({"SKILL.md": TABLES.encode("utf-16")}, "not UTF-8"),
        ({"SKILL.md": TOTAL}, "'total.py' is not a file in that folder"),
        ({"a/SKILL.md": TOTAL.replace("total.py", "../x.py"), "x.py": "1"}, "not a file in that folder"),
        ({"SKILL.md": TOTAL.replace("type: array", "type: list"), "total.py": "1"}, "not a JSON Schema"),
        ({"SKILL.md": TOTAL.replace("script:", "scripts:"), "total.py": "1"}, "`parameters` but no `script`"),
        ({"a/SKILL.md": TABLES, "b/SKILL.md": TABLES}, "both named 'tables'"),
        ({"README.md": TABLES}, "no SKILL.md"),
    ],
)
def test_a_bad_skill_is_named_with_its_cause(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        find_skills(SkillSettings(folders=[write(tmp_path, files)]))


def test_only_allowed_skills_are_read(tmp_path):
    folder = write(tmp_path, {"tables/SKILL.md": TABLES, "draft/SKILL.md": "unfinished"})
    assert len(find_skills(SkillSettings(folders=[folder], allowed_skill_ids=["tables"]))) == 1
    assert find_skills(SkillSettings(folders=[folder], allowed_skill_ids=[])) == []
    with pytest.raises(UserError, match="Did you mean 'tables'"):
        find_skills(SkillSettings(folders=[folder], allowed_skill_ids=["table"]))


def test_the_official_mcp_client_lists_and_calls_the_servers_tools(skills, tmp_path):
    import mcp

    write(tmp_path / "skills", {"barred/SKILL.md": TABLES.replace("name: tables", "name: barred")})
    arguments = ["-m", "tooltune.cli", "skills", skills, "--allow", "tables", "--allow", "total"]

    async def session():
        async with mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=arguments)) as client:
            calls = [("tables", {}), ("total", {"numbers": [40, 2]}), ("total", {}), ("barred", {})]
            return (await client.list_tools()).tools, [await client.call_tool(*made) for made in calls]

    tools, answers = asyncio.run(session())
    assert [tool.name for tool in tools] == ["tables", "total"]
    assert tools[1].description == "Add numbers.\n\nGive at least one number."
    assert tools[1].input_schema["required"] == ["numbers"]
    assert [answer.is_error for answer in answers] == [False, False, True, True]
    assert [answer.content[0].text.strip() for answer in answers[:2]] == ["# Steps\n1. Read the header.", "42"]
