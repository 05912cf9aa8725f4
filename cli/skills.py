"""`tooltune skills`."""

import asyncio
from typing import Annotated

from cyclopts import Parameter

from ..data.errors import UserError
from ..rollout.agents.skill_server import serve_skills
from ..rollout.agents.skills import SkillSettings, find_skills
from ..rollout.sandboxes.settings import SandboxName, SandboxSettings


def skills(
    *folders: str,
    allow: Annotated[list[str] | None, Parameter(negative=())] = None,
    sandbox: SandboxName = "monty",
) -> None:
    """Serve skills as an MCP server, on standard input and output.

    Args:
        folders: Scanned to any depth for SKILL.md.
        allow: Offer only the skill whose folder has this name. Repeat it for several.
        sandbox: Where the skills' Python runs.
    """
    if not folders:
        raise UserError("Name a folder of skills, as in: tooltune skills ./skills")
    found = find_skills(SkillSettings(folders=list(folders), allowed_skill_ids=allow))
    asyncio.run(serve_skills(found, SandboxSettings(name=sandbox)))
