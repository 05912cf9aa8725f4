"""CPU time of the episode loop and the encoder on long scripted episodes: `python bench/long_episode.py`."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from tooltune.data.chat_format import ChatFormat
from tooltune.data.trajectory import Trajectory
from tooltune.rollout.agents.window import ContextSettings
from tooltune.rollout.engines.base import Completion, Engine, Sampling
from tooltune.rollout.environment import Environment, Score, Session, Task
from tooltune.rollout.loop import AgentSettings, Player
from tooltune.rollout.token_policy import TokenPolicy
from tooltune.rollout.tool import ToolLike

TURN = 'I will read on.\n<tool_call>\n<call id="0">\n{"name": "read", "args": {}}\n</call>\n</tool_call>'
PAGE = "The tide turns twice a day at the harbour mouth. " * 76


class SameTurn(Engine):
    context_length = 1 << 20

    def __init__(self, chat: ChatFormat) -> None:
        self._ids = [*chat.tokenizer.encode(TURN), chat.end_of_turn_id]

    async def generate(self, prompt: Sequence[int], sampling: Sampling, **_: Any) -> Completion:
        return Completion(self._ids, [0.0] * len(self._ids), truncated=False)

    async def update(self, *_: Any) -> None:
        raise NotImplementedError


class Book(Environment):
    async def tools(self, session: Session) -> Sequence[ToolLike]:
        async def read() -> str:
            return PAGE

        return [read]

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        return Score.of("read", True)


async def main() -> None:
    chat = ChatFormat.load("HuggingFaceTB/SmolLM2-135M-Instruct", "mirau")
    policy = TokenPolicy(SameTurn(chat), chat, Sampling(256))
    print("kept  calls  longest context  loop (s)  as SFT data (s)")
    async with Book() as book:
        await Player(book, policy).play(Task("warm-up", "Read."))
        for kept in (None, 5):
            for calls in (75, 150, 300):
                agent = AgentSettings(max_turns=calls, context=ContextSettings(keep_tool_results=kept))
                started = time.process_time()
                episode = await Player(book, policy, agent).play(Task("book", "Read."))
                played = time.process_time()
                for view in agent.training_views(episode.trajectory):
                    chat.segments(view)
                longest, encoded = max(map(len, episode.segments)), time.process_time()
                print(f"{kept or 'all':>4} {calls:6} {longest:16} {played - started:9.2f} {encoded - played:16.2f}")


if __name__ == "__main__":
    asyncio.run(main())
