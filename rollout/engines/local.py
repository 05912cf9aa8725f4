"""Sampling in this process. Requests join and leave the batch at every token."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from ...data.chat_format import ChatFormat
from ...data.errors import UserError
from ...model.loading import load_model
from ...model.sharing import sharing_obstacle
from ..environment import Environment
from ..errors import ContextFull
from ..policy import Policy
from ..settings import PlaySettings
from ..token_policy import TokenPolicy
from . import decoders
from .base import Completion, Engine, Sampling
from .drafts import Drafter
from .sampler import Draw, sample

logger = logging.getLogger(__name__)

LONGEST_DRAFT = 16
# Each guess takes a row of logits.
GUESSES_PER_PASS = 512


@dataclass(eq=False)
class _Request:
    sequence: decoders.Sequence
    sampling: Sampling
    random: Random
    policy_version: int
    result: asyncio.Future[Completion]
    on_token: Callable[[int], None] | None
    logprobs: list[float] = field(default_factory=list)
    uniforms: list[float] = field(default_factory=list)

    def uniform(self, ahead: int) -> float:
        """Each position has its own random number, so guessing ahead does not change what is drawn."""
        while len(self.uniforms) <= len(self.logprobs) + ahead:
            self.uniforms.append(self.random.random())
        return self.uniforms[len(self.logprobs) + ahead]


class LocalEngine(Engine):
    def __init__(self, model: PreTrainedModel | PeftModel, cache_tokens: int | None = None) -> None:
        base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        if obstacle := sharing_obstacle(base):
            logger.warning(f"Sampling this model one sequence at a time, which is slow: {obstacle}.")
        self._decoder = decoders.StockDecoder(base) if obstacle else decoders.SharedDecoder(base, cache_tokens)
        config = base.config.get_text_config()
        self.context_length = min(getattr(config, "max_position_embeddings", 2**31), self._decoder.capacity)
        self._vocabulary = config.vocab_size
        self._policy_version = 0
        self._requests: list[_Request] = []
        self._drafter = Drafter()
        self._pump: asyncio.Task[None] | None = None
        # The model runs off the event loop, so that tools and clients are served meanwhile.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")

    @property
    def computed_tokens(self) -> int:
        """How many tokens have gone through the model."""
        return self._decoder.computed_tokens

    @property
    def active_requests(self) -> int:
        return sum(not request.result.done() for request in self._requests)

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        group: str = "",
        on_token: Callable[[int], None] | None = None,
    ) -> Completion:
        if not prompt or min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise UserError(f"A prompt must be one or more token ids below {self._vocabulary}.")
        if len(prompt) >= self.context_length:
            raise ContextFull(f"The prompt has {len(prompt)} tokens, and the engine holds {self.context_length}.")
        result = asyncio.get_running_loop().create_future()
        sequence = decoders.Sequence(list(prompt))
        self._requests.append(
            _Request(sequence, sampling, Random(sampling.seed), self._policy_version, result, on_token)
        )
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await result

    async def update(self, policy_version: int, save_adapter: Callable[[Path], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._decoder.refresh)
        self._policy_version = policy_version

    async def _run(self) -> None:
        while True:
            self._requests = [request for request in self._requests if not request.result.done()]
            if not (batch := list(self._requests)):
                return
            try:
                drawn = await asyncio.get_running_loop().run_in_executor(self._thread, self._step, batch)
            except Exception as error:
                for request in batch:
                    _fail(request, error)
                continue
            for request, tokens in drawn:
                for (token, logprob), guess in zip(tokens, [*request.sequence.draft, None], strict=False):
                    if not request.result.done():
                        self._advance(request, token, logprob)
                    if token != guess:
                        break

    @torch.inference_mode()
    def _step(self, batch: list[_Request]) -> list[tuple[_Request, list[tuple[int, float]]]]:
        """For each request that is ready, a draw after its last token and after each guess."""
        self._draft(batch)
        try:
            rows, logits = self._decoder.step([request.sequence for request in batch])
        except Exception:
            # The cache now has slots that were never filled.
            self._decoder.refresh()
            raise
        ready = [request for request in batch if request.sequence in rows]
        draws = [
            Draw(row, request.sampling, request.sequence.tokens, request.uniform(ahead))
            for request in ready
            for ahead, row in enumerate(rows[request.sequence])
        ]
        drawn = iter(sample(logits, draws))
        return [(request, list(islice(drawn, len(rows[request.sequence])))) for request in ready]

    def _draft(self, batch: list[_Request]) -> None:
        # A small batch leaves the hardware waiting for weights, so there a wrong guess costs little.
        least_chance, room = 0.7 * len(batch) / (len(batch) + 3), GUESSES_PER_PASS
        for request in batch:
            sequence, sampling = request.sequence, request.sampling
            guesses = self._drafter.guesses(sequence.tokens, least_chance, sampling.stop_ids)
            # The penalty would have to see the guesses.
            limit = min(LONGEST_DRAFT, room) if sampling.repetition_penalty == 1 else 0
            sequence.draft = list(islice(guesses, limit))
            room -= len(sequence.draft)

    def _advance(self, request: _Request, token: int, logprob: float) -> None:
        tokens = request.sequence.tokens
        tokens.append(token)
        self._drafter.learn(tokens)
        request.logprobs.append(logprob)
        if request.on_token:
            try:
                request.on_token(token)
            except Exception as error:
                _fail(request, error)
        stopped = token in request.sampling.stop_ids
        full = len(request.logprobs) >= request.sampling.max_tokens or len(tokens) >= self.context_length
        if (stopped or full) and not request.result.done():
            ids = tokens[-len(request.logprobs) :]
            request.result.set_result(Completion(ids, request.logprobs, not stopped, request.policy_version))


def _fail(request: _Request, error: Exception) -> None:
    if not request.result.done():
        request.result.set_exception(error)


@asynccontextmanager
async def provide(settings: PlaySettings, environment: Environment) -> AsyncIterator[Policy]:
    chat = ChatFormat.load(settings.model, settings.dialect)
    engine = LocalEngine(load_model(settings), settings.engine.cache_tokens)
    yield TokenPolicy(engine, chat, settings.sampling, settings.max_length)
