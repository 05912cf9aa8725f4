"""The routes of the model server."""

import time
from uuid import uuid4

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ...data.chat_format import ChatFormat
from ...rollout.errors import ContextFull
from ..target import Target
from .catalogue import Catalogue
from .chat import ChatCompletions, usage
from .http import ApiError, build_app, json_response, read_as, route
from .protocol import LoadRequest, TokenRequest, UnloadRequest
from .recording import Recorder


def model_app(
    target: Target, *, key: str | None = None, adapter_loading: bool = False, recorder: Recorder | None = None
) -> Starlette:
    chat = ChatFormat.load(target.settings.model, target.settings.dialect)
    catalogue = Catalogue(target.settings, target.name)

    async def health(request: Request, body: bytes) -> Response:
        return json_response({"active_requests": catalogue.active_requests})

    async def models(request: Request, body: bytes) -> Response:
        return json_response({"object": "list", "data": catalogue.cards()})

    async def complete(request: Request, body: bytes) -> Response:
        asked = read_as(TokenRequest, body)
        served, wanted = catalogue.find(asked.model), asked.max_tokens or 16
        if len(asked.prompt) + wanted > (limit := catalogue.context_length(served)):
            raise ContextFull(f"{len(asked.prompt)} prompt tokens and {wanted} more are over the limit of {limit}.")
        stop_ids = frozenset(asked.stop_token_ids) | (frozenset() if asked.ignore_eos else chat.stop_ids)
        sampling = asked.sampling(target.sampling_defaults, wanted, stop_ids)
        completion = await served.engine.generate(asked.prompt, sampling)
        choice = {
            "index": 0,
            "text": chat.decode(completion.ids),
            "token_ids": completion.ids,
            "logprobs": {"token_logprobs": completion.logprobs},
            "finish_reason": "length" if completion.truncated else "stop",
        }
        head = {"id": f"cmpl-{uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        counts = usage(len(asked.prompt), len(completion.ids))
        return json_response(head | {"model": served.name, "choices": [choice], "usage": counts})

    async def load(request: Request, body: bytes) -> Response:
        asked = read_as(LoadRequest, body)
        await catalogue.load(asked.lora_name, asked.lora_path, replace=asked.load_inplace)
        return PlainTextResponse("Loaded.")

    async def unload(request: Request, body: bytes) -> Response:
        catalogue.unload(read_as(UnloadRequest, body).lora_name)
        return PlainTextResponse("Unloaded.")

    async def switched_off(request: Request, body: bytes) -> Response:
        raise ApiError(404, "Adapter loading is off. Start the server with --adapter-loading.")

    # With one model there is nothing to mistake it for, so a client may call it what it likes.
    chat_completions = ChatCompletions(target, chat, catalogue, recorder, any_name=not adapter_loading)
    routes = [
        route("/health", health, "GET"),
        route("/v1/models", models, "GET"),
        route("/v1/chat/completions", chat_completions, "POST"),
        route("/v1/completions", complete, "POST"),
        route("/v1/load_lora_adapter", load if adapter_loading else switched_off, "POST"),
        route("/v1/unload_lora_adapter", unload if adapter_loading else switched_off, "POST"),
    ]
    return build_app(routes, key)
