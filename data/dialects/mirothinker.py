"""The parser of MiroThinker's turns. Standard library only: exports carry a copy."""

import re

from ..trajectory import Message, ParsedTurn, ToolCall
from .parsing import COMMON_TAGS, MalformedCall, Scanner, split_thinking, unescape

_ELEMENTS = ("use_mcp_tool", "server_name", "tool_name", "arguments")
TAGS = (*COMMON_TAGS, *(f"<{slash}{element}>" for element in _ELEMENTS for slash in ("", "/")))
DEFAULT_SERVER = "default"
"""Where tools that name no server are listed."""

_CALL_MARKUP = re.compile(r"</?(?:use_mcp_tool|server_name|arguments)>")


def parse(text: str) -> ParsedTurn:
    reasoning, _, rest = split_thinking(text, "<use_mcp_tool>")
    if reasoning is not None:
        rest = rest.removeprefix("\n").removeprefix("\n")
    if not (markup := _CALL_MARKUP.search(rest)):
        return ParsedTurn(Message("assistant", unescape(rest), reasoning))
    scanner = Scanner(rest, markup.start())
    try:
        call = read_call(scanner)
        if scanner.take("<use_mcp_tool>"):
            raise MalformedCall("Make one call a turn, and wait for its result.")
        scanner.expect(r"\Z", "Nothing may follow </use_mcp_tool>. The call must end the turn.")
    except MalformedCall as problem:
        return ParsedTurn(Message("assistant", text), str(problem))
    content = unescape(rest[: markup.start()].removesuffix("\n").removesuffix("\n"), TAGS)
    return ParsedTurn(Message("assistant", content, reasoning, tool_calls=(call,)))


def read_call(scanner: Scanner) -> ToolCall:
    scanner.expect("<use_mcp_tool>", "A call must stand between <use_mcp_tool> and </use_mcp_tool>.")
    server = scanner.expect("<server_name>([^<]+)</server_name>", "A call must begin with its <server_name>.")[1]
    name = scanner.expect("<tool_name>([^<]+)</tool_name>", "A <tool_name> must follow the <server_name>.")[1]
    scanner.expect("<arguments>", "The <arguments> must follow the <tool_name>.")
    arguments = scanner.json_object("The text in <arguments>")
    scanner.expect("</arguments>", "The arguments must be closed with </arguments> right after their JSON.")
    scanner.expect("</use_mcp_tool>", "The call must be closed with </use_mcp_tool>.")
    return ToolCall(name.strip(), arguments, "0", None if server.strip() == DEFAULT_SERVER else server.strip())
