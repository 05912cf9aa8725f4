"""A stand-in for vLLM 0.36's API server, after its completion and LoRA routes, over a table of bigram logits.

It keeps vLLM's traps: what a request leaves out comes from the generation config, log-probs are raw unless the
server is told otherwise, the model's own end token stops sampling, and weights are cached by name and path.
"""

import asyncio
import zlib
from pathlib import Path

import numpy as np
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from support.serving import failure

VOCABULARY, EOS = 512, 0
GENERATION_CONFIG = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1, "max_tokens": 16}


def logits_after(token, weights=b""):
    return np.random.default_rng([token, zlib.crc32(weights)]).normal(0, 2, VOCABULARY)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


class VllmServer:
    def __init__(self, model="base", *, served_name=None, processed=True, lora=True):
        self.root, self.name, self.processed = model, served_name or model, processed
        self.adapters, self.loads, self.requests = {}, [], []
        self.paused = False
        self.tamper = lambda choice: None
        self._weights = {}
        routes = [Route("/v1/models", self._models), Route("/v1/completions", self._complete, methods=["POST"])]
        if lora:
            routes.append(Route("/v1/load_lora_adapter", self._load, methods=["POST"]))
            routes.append(Route("/v1/unload_lora_adapter", self._unload, methods=["POST"]))
        self.app = Starlette(routes=routes)

    async def _models(self, request):
        cards = [{"id": self.name, "root": self.root, "parent": None, "max_model_len": 4096}]
        cards += [{"id": id, "root": path, "parent": self.name} for id, path in self.adapters.items()]
        return JSONResponse({"object": "list", "data": cards})

    async def _load(self, request):
        body = await request.json()
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters and not body.get("load_inplace"):
            return failure(400, f"The lora adapter '{name}' has already been loaded.")
        if not (file := Path(path, "adapter_model.safetensors")).exists():
            return failure(404, f"No adapter found for {path}")
        self._weights.setdefault((name, path), file.read_bytes())
        self.adapters[name] = path
        self.loads.append((name, path))
        return Response("Success")

    async def _unload(self, request):
        found = self.adapters.pop((await request.json())["lora_name"], None)
        return Response("Success") if found else failure(404, "No such adapter.")

    async def _complete(self, request):
        given = await request.json()
        body, name = GENERATION_CONFIG | given, given["model"]
        if name != self.name and name not in self.adapters:
            return failure(404, f"The model `{name}` does not exist.")
        path = self.adapters.get(name)
        self.requests.append(given)
        while self.paused:
            await asyncio.sleep(0.005)
        # An adapter that was pushed off the GPU is read from its files again.
        if path and not Path(path).exists():
            return failure(500, "The engine died.")
        stops = {*body.get("stop_token_ids", ()), *(() if body.get("ignore_eos") else (EOS,))}
        random, ids, logprobs = np.random.default_rng(body.get("seed")), [], []
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in stops):
            context = body["prompt"] + ids
            raw = logits_after(context[-1], self._weights.get((name, path), b""))
            processed = _process(raw, context, body)
            ids.append(int(random.choice(VOCABULARY, p=np.exp(processed))))
            logprobs.append(float((processed if self.processed else log_softmax(raw))[ids[-1]]))
        choice = {
            "text": "",
            "finish_reason": "stop" if ids[-1] in stops else "length",
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
        }
        self.tamper(choice)
        return JSONResponse({"choices": [choice]})


def _process(raw, context, body):
    logits, seen, penalty = raw.copy(), list(set(context)), body["repetition_penalty"]
    logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    logits /= body["temperature"]
    order = np.argsort(-logits)
    logits[order[body["top_k"] or VOCABULARY :]] = -np.inf
    if body["top_p"] < 1:
        shares = np.exp(log_softmax(logits))[order]
        logits[order[np.cumsum(shares) - shares >= body["top_p"]]] = -np.inf
    return log_softmax(logits)
