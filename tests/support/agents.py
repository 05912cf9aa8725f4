"""A scripted engine behind the real token policy, and a small environment, for tests of the harness."""

import asyncio
import json
from functools import cache

from support.models import tiny_tokenizer
from tooltune.data.chat_format import ChatFormat
from tooltune.data.dialects import load_dialect
from tooltune.data.settings import validate
from tooltune.rollout.engines.base import Completion, Engine, Sampling
from tooltune.rollout.environment import Environment, Score, Task
from tooltune.rollout.loop import AgentSettings, Player
from tooltune.rollout.rewards.answers import final_answer
from tooltune.rollout.token_policy import TokenPolicy

TASK = Task("t", "What is the code?", answer="42")
MALFORMED = '<tool_call>\n<call id="0">\n{"name": "look", "args": {\n</call>\n</tool_call>'


@cache
def chat_format(dialect="mirau"):
    return ChatFormat(tiny_tokenizer(), load_dialect(dialect))


def call(name, **arguments):
    return f'<tool_call>\n<call id="0">\n{json.dumps({"name": name, "args": arguments})}\n</call>\n</tool_call>'


def settings(**given):
    return validate(AgentSettings, given, "agent")


class ScriptedEngine(Engine):
    """Writes the given turns in order, whoever asks, and remembers every request. An exception is raised."""

    def __init__(self, turns, chat=None, context_length=1 << 20):
        self.turns, self.chat, self.context_length = list(turns), chat or chat_format(), context_length
        self.requests, self.seeds = [], []

    async def generate(self, prompt, sampling, *, group="", on_token=None):
        turn = self.turns.pop(0)
        if isinstance(turn, Exception):
            raise turn
        whole = [*(self.chat.tokenizer.encode(turn) if isinstance(turn, str) else turn), self.chat.end_of_turn_id]
        ids = whole[: sampling.max_tokens]
        for token in ids if on_token else ():
            on_token(token)
        # The log-probs number the request, so that a test can tell whose they are.
        completion = Completion(ids, [-1.0 - len(self.requests)] * len(ids), truncated=len(ids) < len(whole))
        self.requests.append((list(prompt), ids))
        self.seeds.append(sampling.seed)
        return completion

    async def update(self, policy_version, save_adapter):
        raise AssertionError("Nothing trains a script.")

    def shown(self, request):
        return self.chat.tokenizer.decode(self.requests[request][0])


class Archive(Environment):
    def __init__(self, padding=0, replies=()):
        self.padding, self.replies, self.looked = padding, list(replies), []

    async def tools(self, session):
        async def look(page: int) -> str:
            """Read a page."""
            self.looked.append(page)
            return f"<page {page}>" + " the tool" * self.padding

        async def echo(text: str) -> str:
            """Say it back."""
            return text

        return [look, echo]

    async def user_reply(self, session, trajectory):
        return self.replies.pop(0) if self.replies else None

    async def score(self, session, trajectory):
        return Score.of("answer", final_answer(trajectory) == session.task.answer)


def play(turns, *, environment=None, task=TASK, observer=None, max_tokens=400, max_length=None, **agent):
    """Play one episode, which must use every turn. Returns it and the engine."""
    engine = turns if isinstance(turns, Engine) else ScriptedEngine(turns)
    policy = TokenPolicy(engine, engine.chat, Sampling(max_tokens), max_length)

    async def run():
        async with environment or Archive() as entered, Player(entered, policy, settings(**agent)) as player:
            return await player.play(task, observer=observer)

    episode = asyncio.run(run())
    assert not engine.turns, f"never asked for: {engine.turns}"
    return episode, engine


def assert_trained_once_as_sampled(episode, engine):
    """Returns, for each request, whether its segment is rolled back."""
    rolled_back = {}
    for segment in episode.segments:
        positions = segment.trained_positions
        numbers = (-1 - segment.sampler_logprobs[positions]).astype(int)
        for number in set(numbers.tolist()):
            prompt, ids = engine.requests[number]
            assert number not in rolled_back
            assert positions[numbers == number].tolist() == list(range(len(prompt), len(prompt) + len(ids)))
            assert segment.ids[: len(prompt) + len(ids)].tolist() == prompt + ids
            rolled_back[number] = segment.rolled_back
    assert sorted(rolled_back) == list(range(len(engine.requests)))
    return [rolled_back[number] for number in sorted(rolled_back)]
