"""The web page's server on loopback, and an agent for its playground."""

import asyncio
import json
from contextlib import contextmanager

import httpx

from support.serving import calling, failure, running
from tooltune.rollout.environment import Environment
from tooltune.rollout.tools.python import python_tools
from tooltune.ui.web.app import web_app

SCRIPT = "<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


class Workbench(Environment):
    async def tools(self, session):
        async def wait() -> str:
            """Never returns."""
            await asyncio.Event().wait()

        return [*python_tools(session), wait]


def obey(body):
    """Runs the first line of a request as Python, and repeats the result."""
    last = body["messages"][-1]
    if last["role"] == "tool":
        return {"content": f"It gave {last['content']}"}
    request = last["content"].splitlines()[0]
    if request == "fail":
        return failure(503, "Busy.")
    if request == "ramble":
        return {"content": "Well, so", "finish_reason": "length"}
    return calling("wait", {}) if request == "wait" else calling("python", {"code": request})


@contextmanager
def web(runs, playground, **options):
    """A client of the API. Its `page` is the address of the page."""
    with running(web_app(runs, playground, **options)) as url:
        page = url.removesuffix("v1")
        with httpx.Client(base_url=f"{page}api", timeout=300, trust_env=False) as client:
            client.page = page
            yield client


def get(client, path, **parameters):
    response = client.get(path, params=parameters)
    assert response.is_success, response.text
    return response.json()


def episodes(client, run, **filters):
    while (found := get(client, "episodes", run=run, **filters))["indexed"] < 1:
        pass
    return found


def begin(client, agent, adapter=None):
    return f"conversations/{client.post('conversations', json={'agent': agent, 'adapter': adapter}).json()['id']}"


def events(client, conversation):
    with client.stream("GET", f"{conversation}/events") as response:
        yield from (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def say(client, conversation, text, files=()):
    """The exchange, once it has ended."""
    sent = client.post(f"{conversation}/messages", data={"text": text}, files=[("files", file) for file in files])
    assert sent.status_code == 202, sent.text
    assert list(events(client, conversation))[-1]["type"] == "end"
    return get(client, conversation)["exchanges"][-1]


def answer(exchange):
    assert exchange["episode"], exchange
    return exchange["episode"]["messages"][-1]["content"]
