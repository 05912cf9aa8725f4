"""Sampling on vLLM servers, or on `tooltune serve`, by token ids."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from ...data.chat_format import ChatFormat
from ...data.errors import UserError
from ...model.settings import find_adapter
from ..endpoint import Endpoint, NotFound, Refused
from ..environment import Environment
from ..errors import Outage
from ..policy import Policy
from ..settings import PlaySettings
from ..token_policy import TokenPolicy
from .base import Completion, Engine, Sampling
from .replicas import Replicas, open_replicas
from .vllm_adapters import Handover, ServedAdapter, adapter_name


class VllmEngine(Engine):
    def __init__(self, replicas: Replicas, model: str, context_length: int, handover: Handover | None) -> None:
        self.context_length = context_length
        self._replicas = replicas
        self._model = model
        self._handover = handover
        self._adapters: list[ServedAdapter] = []
        """The last is sampled from. Older ones stay while requests use them."""

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        group: str = "",
        on_token: Callable[[int], None] | None = None,
    ) -> Completion:
        if not self._adapters:
            completion = await self._replicas.send(group, lambda to: _complete(to, self._model, prompt, sampling, 0))
        else:
            adapter = self._adapters[-1]
            adapter.requests += 1
            try:
                completion = await self._replicas.send(group, lambda to: _complete_with(to, adapter, prompt, sampling))
            finally:
                adapter.requests -= 1
        if on_token:
            for token in completion.ids:
                on_token(token)
        return completion

    async def update(self, policy_version: int, save_adapter: Callable[[Path], None]) -> None:
        """Every rank that samples calls this, and `save_adapter` must write the files on each."""
        assert self._handover is not None, "this engine was opened without a folder for adapters"
        adapter = await self._handover.publish(policy_version, save_adapter)
        try:
            await self.use(adapter)
        except BaseException:
            await self._handover.release(adapter)
            raise
        for idle in [old for old in self._adapters[:-1] if not old.requests]:
            self._adapters.remove(idle)
            await self._handover.release(idle)

    async def use(self, adapter: ServedAdapter) -> None:
        loads = await asyncio.gather(*map(adapter.load, self._replicas.all), return_exceptions=True)
        for endpoint, failure in zip(self._replicas.all, loads, strict=True):
            if isinstance(failure, Outage):
                if isinstance(failure, Refused) or all(loads):
                    raise UserError(f"The adapter in {adapter.path} was not loaded. {failure}")
                self._replicas.rest(endpoint, failure)
            elif failure:
                raise failure
        self._adapters.append(adapter)

    async def aclose(self) -> None:
        for adapter in self._adapters:
            await (self._handover.release(adapter) if self._handover else adapter.unload(self._replicas.all))


@asynccontextmanager
async def open_vllm(settings: PlaySettings, run_folder: Path | None = None) -> AsyncIterator[VllmEngine]:
    """Training gives its run folder, and calls `update` before it first samples: servers start with no adapter."""
    async with open_replicas(settings.engine.endpoints(settings.model)) as replicas:
        try:
            cards = [await _find_model(endpoint) for endpoint in replicas.all]
            if len(names := {name for name, _ in cards}) > 1:
                raise UserError(f"The replicas must serve the model under one name, not {' and '.join(sorted(names))}.")
            handover, (model,) = None, names
            if run_folder is not None:
                handover = Handover(Path(settings.engine.adapter_dir or run_folder / "sampler-adapters"), replicas.all)
                if (settings.temperature, settings.top_p, settings.repetition_penalty) != (1, 1, 1):
                    for endpoint in replicas.all:
                        await _check_processed_logprobs(endpoint, model)
        except Outage as outage:
            raise UserError(f"The vllm engine cannot start. {outage}") from None
        engine = VllmEngine(replicas, model, min(length for _, length in cards), handover)
        try:
            yield engine
        finally:
            await engine.aclose()


@asynccontextmanager
async def provide(settings: PlaySettings, environment: Environment) -> AsyncIterator[Policy]:
    chat = ChatFormat.load(settings.model, settings.dialect)
    async with open_vllm(settings) as engine:
        if settings.adapter:
            path = Path(find_adapter(settings.adapter)).resolve()
            if not path.is_dir():
                raise UserError(f"The vllm engine needs `adapter` as a folder that the servers see, not {path}.")
            await engine.use(ServedAdapter(adapter_name(path, path, 0), path, 0))
        yield TokenPolicy(engine, chat, settings.sampling, settings.max_length)


async def _find_model(endpoint: Endpoint) -> tuple[str, int]:
    """The model's name on this server, and its context length."""
    wanted, listing = endpoint.settings.model, await endpoint.request("/models")
    cards = {card["id"]: card for card in listing.get("data", ())} if isinstance(listing, dict) else {}
    spellings = {wanted, str(Path(wanted).expanduser().resolve())}
    card = cards.get(wanted) or next((card for card in cards.values() if card.get("root") in spellings), None)
    if card is None:
        raise UserError(
            f"{endpoint.settings.url} serves {', '.join(cards) or 'no model'}, and not {wanted}. "
            "If one of those is the same model, name it in engine.model."
        )
    length = card.get("max_model_len") or cards.get(card.get("parent"), {}).get("max_model_len")
    if not length:
        raise UserError(f"{endpoint.settings.url} gives no max_model_len, so it is not vLLM. Try the openai engine.")
    return card["id"], length


async def _check_processed_logprobs(endpoint: Endpoint, model: str) -> None:
    """With one candidate left, the sampled token is certain. A raw log-prob shows what the model thought instead."""
    probe = await _complete(endpoint, model, [101, 7, 211], Sampling(max_tokens=4, top_p=1e-6), 0)
    # Tokens that tie for first place can share the certainty, so one certain token is enough.
    if max(probe.logprobs) < -1e-6:
        raise UserError(
            f"{endpoint.settings.url} gives raw log-probs, which ignore temperature, top_p and penalties. "
            "Start vLLM with --logprobs-mode processed_logprobs."
        )


async def _complete_with(
    endpoint: Endpoint, adapter: ServedAdapter, prompt: Sequence[int], sampling: Sampling
) -> Completion:
    try:
        return await _complete(endpoint, adapter.name, prompt, sampling, adapter.policy_version)
    except NotFound:
        # The server was restarted, or was down at the update.
        await adapter.load(endpoint)
        return await _complete(endpoint, adapter.name, prompt, sampling, adapter.policy_version)


async def _complete(
    endpoint: Endpoint, model: str, prompt: Sequence[int], sampling: Sampling, policy_version: int
) -> Completion:
    # Whatever a request leaves out comes from the model's generation config.
    request = {
        "model": model,
        "prompt": [int(token) for token in prompt],
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "seed": sampling.seed,
        "stop_token_ids": sorted(sampling.stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }
    url = endpoint.settings.url
    match await endpoint.request("/completions", request):
        case {"choices": [{"finish_reason": "abort" | "error"}]}:
            raise Outage(f"{url} gave the request up.")
        case {"choices": [{"token_ids": [_, *_] as ids, "logprobs": {"token_logprobs": list(logprobs)}}]}:
            if len(ids) != len(logprobs) or not all(map(_is_logprob, logprobs)):
                usable = sum(map(_is_logprob, logprobs))
                raise Outage(f"{url} gave {len(ids)} token ids with {usable} log-probs, so its reply was refused.")
            return Completion(list(ids), logprobs, ids[-1] not in sampling.stop_ids, policy_version)
        case _:
            raise Outage(f"{url} did not return token ids and log-probs. It must be vLLM, or `tooltune serve`.")


def _is_logprob(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
