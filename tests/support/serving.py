"""Servers on loopback for tests: any ASGI app in a thread, and a scripted chat endpoint."""

import json
import threading
import time
from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tooltune.ui.access import address_of, http_server, listen


@contextmanager
def running(app):
    """The base URL of `app`, ending in /v1."""
    with listen("127.0.0.1", 0) as listener:
        server, url = http_server(app), f"{address_of(listener)}/v1"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class ChatService:
    """Answers chats with `answer(body)`: a message, or a whole response. It checks histories as OpenAI does."""

    def __init__(self, answer):
        self.answer = answer
        self.requests = []
        self.app = Starlette(routes=[Route("/v1/chat/completions", self._chat, methods=["POST"])])

    async def _chat(self, request):
        body = await request.json()
        self.requests.append((dict(request.headers), body))
        waiting = set()
        for message in body["messages"]:
            if message["role"] == "tool" and message.get("tool_call_id") in waiting:
                waiting.remove(message["tool_call_id"])
            elif message["role"] == "tool" or waiting:
                return failure(400, "A tool message must answer a call of the turn before it.")
            waiting |= {call["id"] for call in message.get("tool_calls", ())}
        message = self.answer(body)
        if isinstance(message, Response):
            return message
        finish = message.pop("finish_reason", "tool_calls" if message.get("tool_calls") else "stop")
        choice = {"index": 0, "message": {"role": "assistant", "content": None} | message, "finish_reason": finish}
        return JSONResponse({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}})


def failure(status, message):
    return JSONResponse({"error": {"message": message, "code": status}}, status, {"retry-after-ms": "1"})


def calling(name, arguments, id="call_1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"tool_calls": [{"id": id, "type": "function", "function": {"name": name, "arguments": text}}]}
