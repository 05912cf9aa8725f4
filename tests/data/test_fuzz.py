"""Whatever they are given, the parsers answer and the readers answer or raise a UserError."""

import json
from contextlib import suppress
from random import Random

import pytest

from tooltune.data.dialects import mirau, mirothinker
from tooltune.data.errors import UserError
from tooltune.data.inspection import inspect
from tooltune.data.layouts import read_layout
from tooltune.data.reading import read_records
from tooltune.rollout.rewards.answers import extract_boxed

TOOL = '{"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}'
CALLS = [
    '<think type="mid">\nHm\n</think>\n<tool_call>\n<call id="0">\n{"name": "f", "args": {}}\n</call>\n</tool_call>',
    "<use_mcp_tool><server_name>s</server_name><tool_name>f</tool_name><arguments>{}</arguments></use_mcp_tool>",
    '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>',
    """<functioncall> {"name": "f", "arguments": '{"a": "b"}'} <|endoftext|>""",
    '[f(a="b", c=[1, {"d": None}]), f()]',
    'Action: f\nAction Input: {"a": "b"}',
]
PROMPTS = [
    '<tools>\n<tool name="f"><description>d</description><args><arg name="a" type="str"></arg></args></tool></tools>',
    "## Server name: s\n### Tool name: f\nDescription: d\nInput JSON schema: {'type': 'object'}\n\nGo.",
    f"<tools>[{TOOL}]</tools>",
    f"You are kind with access to the following functions. Use them if required -\n{TOOL}",
    f"Here is a list of functions in JSON format that you can invoke:\n[{TOOL}]. [func1(",
    "Be brief.",
]
PIECES = [*"{}[]()<>\"'\\,:=\n \0\ud800", "null", "1e999", "\\boxed{", *mirau.TAGS, *mirothinker.TAGS]
KEYS = """messages conversations traj history chat input prompt query response answers chosen rejected rejected_response
tools functions system role from content value type tool_calls function_call function name arguments parameters id
properties reward metadata label stop_reason rewards simulations main_agent_message_history text""".split()  # noqa: SIM905
LEAVES = [
    None,
    True,
    0,
    1.5,
    "",
    "[]",
    "{}",
    "user",
    "assistant",
    "tool",
    "system",
    "function_call",
    "tool_use",
    "text",
]


def damaged(text, random):
    for _ in range(random.randrange(4)):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(["", random.choice(PIECES)]) + text[at + random.choice([0, 0, 1, 9]) :]
    return text


def anything(random, depth=2):
    kind = random.randrange(3 if depth else 1)
    items = [anything(random, depth - 1) for _ in range(random.randrange(3) if kind else 0)]
    return [random.choice(LEAVES), items, {random.choice(KEYS): item for item in items}][kind]


def altered(value, random):
    if random.random() < 0.04:
        return anything(random)
    if isinstance(value, dict):
        extra = {random.choice(KEYS): anything(random)} if random.random() < 0.2 else {}
        return {key: altered(item, random) for key, item in value.items()} | extra
    if isinstance(value, list):
        return [altered(item, random) for item in value]
    return damaged(value, random) if len(value) > 20 else value


def some_row(random):
    prompt, call = random.choice(list(zip(PROMPTS, CALLS, strict=True)))
    turns = ("system", prompt), ("user", "Go"), ("assistant", call), ("tool", '[{"name": "f", "results": 1}]')
    typed = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "b"}}}]}
    messages = [*({"role": role, "content": text} for role, text in turns), typed]
    pair = {"chosen": messages, "rejected": messages[:3]}
    return random.choice([{"messages": messages}, {"messages": messages, "tools": [json.loads(TOOL)]}, pair])


@pytest.mark.parametrize("dialect", [mirau, mirothinker])
def test_a_damaged_turn_is_parsed_or_kept_as_written(dialect):
    random = Random(0)
    texts = [damaged(random.choice(CALLS[:2]), random) for _ in range(3000)]
    parsed = [(text, dialect.parse(text)) for text in texts]
    faulty = [(text, turn.message) for text, turn in parsed if turn.problem]
    assert faulty and any(turn.message.tool_calls for _, turn in parsed)
    assert all(message.content == text and not message.tool_calls for text, message in faulty)


def test_a_box_is_part_of_the_text_and_the_last_one_wins():
    random = Random(0)
    for _ in range(3000):
        text = "".join(random.choices(PIECES, k=12))
        assert (extract_boxed(text) or "") in text
        assert extract_boxed(text + r" \boxed{\frac{1}{2}}") == r"\frac{1}{2}"


def test_damaged_rows_are_read_or_named(tmp_path):
    random, file = Random(0), tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps(altered(some_row(random), random)) + "\n" for _ in range(2000)))
    report = inspect(str(file))
    assert 0 < report.valid < report.rows


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv"])
def test_damaged_files_are_read_or_refused(tmp_path, suffix):
    random, file, read = Random(0), tmp_path / f"rows{suffix}", []
    row = {"prompt": "Go", "response": "Gone"}
    whole = {
        ".json": json.dumps([row, row]),
        ".jsonl": f"{json.dumps(row)}\n" * 2,
        ".csv": "prompt;response\nGo;Gone\n",
    }
    for _ in range(300):
        file.write_bytes(damaged(whole[suffix], random).encode(errors="surrogatepass"))
        with suppress(UserError):
            read.append([record.item for record in read_records(file)])
    assert len(read) < 300 and read_layout(row, {}, []) * (1 + (suffix != ".csv")) in read
