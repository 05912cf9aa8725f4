"""Tools that a data set listed in its system prompt. They become schemas, and their format's instructions go."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..dialects import mirau, mirothinker
from ..dialects.builtin import Mirau
from ..dialects.parsing import unescape
from ..errors import UserError
from ..openai_format import tool_from_openai, tools_from_openai
from ..schemas import schema_type
from ..trajectory import Tool, Trajectory
from ..values import decoded

Lifted = tuple[str, list[Tool], dict[str, str]]
"""What is left of the prompt, its tools and its template variables."""

_ATTRIBUTES = r"""((?:\s+\w+=(?:"[^"]*"|'[^']*'))*)\s*"""
_MIRAU_TAGS = (*mirau.TAGS, "</description>", "</arg>", "</tools>")
_MIRAU_SECTIONS = {"agent_config": "Exclusive Configuration", "env": "Current Environment"}
_MIRAU_TOOLS = re.compile(r"(?:## Available Tools\n(?:.*\n)??\s*)?<tools>((?s:.*?))</tools>")
_MCP_ENTRY = re.compile(
    r"\s*(?:## Server name: *(?P<server>.*)|### Tool name:(?P<name>.*+)\s*Description: ?+(?>(?P<description>(?s:.*?))"
    r"\nInput JSON schema: *)(?P<schema>None|(?s:.*?)\})[ \t]*+(?=\n\s*\n|\n#|\s*\Z))"
)


def lift_tool_list(trajectory: Trajectory) -> None:
    system = trajectory.messages[0]
    if system.role != "system":
        return
    try:
        text, tools, variables = _lifted(system.content)
    except UserError as error:
        raise UserError(f"The tool list in the system prompt cannot be read. {error}") from None
    if text != system.content:
        trajectory.messages[:1] = [replace(system, content=text)] if text else []
        trajectory.tools = trajectory.tools or list(tools)
        trajectory.variables = variables | trajectory.variables


@lru_cache(maxsize=64)
def _lifted(text: str) -> Lifted:
    if "## Server name:" in text and "### Tool name:" in text:
        return _mirothinker(text)
    if re.search(r"<tools>\s*<tool |## (Exclusive Configuration\s*<agent_config>|Current Environment\s*<env>)", text):
        return _mirau(text)
    if (opening := re.search(r"<tools>\s*(?=[\[{])", text)) and (end := text.find("</tools>", opening.end())) > 0:
        return _hermes(text[: opening.start()], text[opening.end() : end], text[end + len("</tools>") :])
    return text, [], {}


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, (part.strip() for part in parts)))


def _hermes(before: str, listed: str, after: str) -> Lifted:
    try:
        tools = tools_from_openai(listed.strip())
    except UserError:
        tools = [tool_from_openai(line) for line in listed.strip().split("\n") if line.strip()]
    sentences = re.split(r"(?<=[.:\n])", before.partition("# Tools\n")[0])
    kept = "".join(part for part in sentences if not re.search("<tools>|<tool_call>|available tools:", part))
    return _joined(kept, after.rpartition("</tool_call>")[2]), tools, {}


def _mirothinker(text: str) -> Lifted:
    position = text.index("## Server name:")
    preamble = text[:position]
    tools, server = [], None
    while entry := _MCP_ENTRY.match(text, position):
        position = entry.end()
        if entry["server"] is not None:
            server = None if entry["server"].strip() == mirothinker.DEFAULT_SERVER else entry["server"].strip()
        else:
            description = unescape(entry["description"].strip(), mirothinker.TAGS)
            schema = decoded(entry["schema"], f"The schema of '{entry['name']}'")
            function = {"name": entry["name"].strip(), "description": description, "parameters": schema}
            tools.append(tool_from_openai(function | {"server": server}))
    if "### Tool name:" in text[position:]:
        raise UserError("Each tool needs a 'Description:' and an 'Input JSON schema:'.")
    date = re.search(r"Today is: *(.+)", preamble)
    own = re.split(r"In this environment you have access|# Tool Protocol|# Tool-Use Formatting", preamble)[0]
    return _joined(own, text[position:]), tools, {"date": date[1].strip()} if date else {}


def _mirau(text: str) -> Lifted:
    variables, tools = {}, []
    for name, heading in _MIRAU_SECTIONS.items():
        if section := re.search(rf"(?s)## {heading}\s*<{name}>\n?(.*?)\n?</{name}>", _through(text, f"</{name}>")):
            text = text[: section.start()] + text[section.end() :]
            variables |= {name: unescape(section[1])} if section[1].strip() else {}
    if listed := _MIRAU_TOOLS.search(_through(text, "</tools>")):
        text = _joined(text[: listed.start()], text[listed.end() :])
        heads = list(re.finditer(rf"(?m)^[ \t]*<tool{_ATTRIBUTES}>|(?<=</tool>)\s*<tool{_ATTRIBUTES}>", listed[1]))
        for head, end in zip(heads, [head.start() for head in heads[1:]] + [None], strict=False):
            tools.append(_mirau_tool(_attributes(head[1] or head[2] or ""), listed[1][head.end() : end]))
    return text.strip().removeprefix(Mirau.default_system).strip(), tools, variables


def _through(text: str, closing: str) -> str:
    """Up to the last closing tag. Past it, a search would run to the end of the text from every opening one."""
    return "".join(text.rpartition(closing)[:2])


def _attributes(text: str) -> dict[str, str]:
    found = re.findall(r"""(\w+)=(?:"([^"]*)"|'([^']*)')""", text)
    return {name: single or unescape(double, mirau.TAGS).replace("&quot;", '"') for name, double, single in found}


def _other_keywords(attributes: dict[str, str]) -> dict[str, Any]:
    if not isinstance(keywords := decoded(attributes.get("schema", {}), "A schema attribute"), dict):
        raise UserError("A schema attribute must hold a JSON object.")
    return keywords


def _mirau_tool(attributes: dict[str, str], body: str) -> Tool:
    description = re.match(r"\s*<description>(.*?)</description>", body, re.DOTALL)
    body = body[description.end() :] if description else body
    properties, required = {}, []
    for found in re.finditer(rf"<arg{_ATTRIBUTES}(?:/>|>(.*?)(?:</arg>|\Z))", body, re.DOTALL):
        given = _attributes(found[1])
        described = unescape(found[2] or "", _MIRAU_TAGS)
        shown = {"type": schema_type(given.get("type", "")), "description": described, "example": given.get("example")}
        name = given.get("name", "")
        properties[name] = {key: value for key, value in shown.items() if value} | _other_keywords(given)
        required += [name] if given.get("required", "").lower() == "true" else []
    schema: dict[str, Any] = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    if arguments := re.search(rf"<args{_ATTRIBUTES}>", body):
        schema |= _other_keywords(_attributes(arguments[1]))
    text = unescape(description[1], _MIRAU_TAGS) if description else ""
    return tool_from_openai(attributes | {"description": text, "parameters": schema})
