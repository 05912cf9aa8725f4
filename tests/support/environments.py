"""Playing given turns against an environment, and loopback stand-ins for outside services."""

import asyncio
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tooltune.data.settings import validate
from tooltune.data.trajectory import Message, ToolCall
from tooltune.rollout.environment import Task
from tooltune.rollout.environments.settings import EnvironmentSettings
from tooltune.rollout.loop import Player
from tooltune.rollout.policy import Dialogue, Policy, Reply, ScriptedPolicy

ANY_TASK = Task("any", "Go.")


def build(block):
    return validate(EnvironmentSettings, block, "environment").build()


def call(tool, /, **arguments):
    return Message("assistant", tool_calls=(ToolCall(tool, arguments),))


class Turns(Policy):
    """Says what `write(task)` lists: texts, messages or replies, and then an empty turn."""

    def __init__(self, write):
        self.write = write

    def open(self, task, seed):
        return _Said(iter(self.write(task)))


@dataclass
class _Said(Dialogue):
    turns: object

    async def reply(self, view, on_text=None):
        turn = next(self.turns, "")
        turn = Message("assistant", turn) if isinstance(turn, str) else turn
        return turn if isinstance(turn, Reply) else Reply(turn)


def play_each(environment, tasks, write=None, *, together=True):
    """One episode for each task, by the environment's script unless `write` is given."""

    async def main():
        async with environment, Player(environment, Turns(write) if write else ScriptedPolicy(environment)) as player:
            if together:
                return await asyncio.gather(*map(player.play, tasks))
            return [await player.play(task) for task in tasks]

    return asyncio.run(main())


def play(block, turns, task=ANY_TASK):
    return play_each(build(block), [task], lambda _: turns)[0]


def results(episode):
    return [message for message in episode.trajectory.messages if message.role == "tool"]


def write_rows(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


@dataclass
class Request:
    path: str
    headers: object
    json: object


@contextmanager
def serve(answer, tls=None):
    """`answer(request)` gives a status, a body and perhaps headers. The server has `url`, `host` and `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = Request(self.path, self.headers, json.loads(sent) if sent else None)
            server.requests.append(request)
            status, body, *headers = answer(request)
            kind = "application/json" if isinstance(body, dict) else "text/html; charset=utf-8"
            body = json.dumps(body) if isinstance(body, dict) else body
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in ({"content-type": kind, "content-length": len(body)} | dict(*headers)).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def completion(text):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}


def endpoint(server):
    return {"url": f"{server.url}/v1", "model": "any", "retries": 0}
