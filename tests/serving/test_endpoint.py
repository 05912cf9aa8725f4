import asyncio

import pytest
from starlette.responses import HTMLResponse, Response

from support.serving import ChatService, failure, running
from tooltune.data.errors import UserError
from tooltune.data.settings import validate
from tooltune.rollout.endpoint import Endpoint, EndpointSettings, PromptTooLong
from tooltune.rollout.engines.settings import EngineSettings
from tooltune.rollout.errors import Outage

KEY = "sk-the-secret-key"


@pytest.fixture(scope="module")
def served():
    service = ChatService(None)
    with running(service.app) as url:
        yield service, url


@pytest.fixture
def ask(served, monkeypatch):
    service, url = served
    monkeypatch.setenv("TEACHER_KEY", KEY)

    def ask(*answers, **settings):
        async def main():
            async with Endpoint(EndpointSettings(url=url, model="m", **settings)) as endpoint:
                return await endpoint.ask("Hello?")

        waiting = iter(answers)
        service.answer, service.requests = lambda body: next(waiting), []
        return asyncio.run(main())

    return ask


def test_only_the_named_key_is_sent(ask, served, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer ambient\nX-Key: ambient")
    assert ask({"content": "Hi."}) == "Hi."
    assert "ambient" not in str(served[0].requests)
    ask({"content": "Hi."}, api_key_env="TEACHER_KEY")
    assert served[0].requests[0][0]["authorization"] == f"Bearer {KEY}"
    assert "ambient" not in str(served[0].requests)


def test_passing_failures_are_retried(ask):
    assert ask(failure(429, "Slow down."), failure(503, "Busy."), {"content": "Hi."}, retries=2) == "Hi."


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (failure(500, f"It broke on {KEY}."), Outage, r"It broke on \[key\]"),
        (failure(401, f"{KEY[:9]}*** is wrong."), UserError, "Check TEACHER_KEY"),
        (failure(404, "No such model."), UserError, "the model 'm'"),
        (failure(400, "This model's maximum context length is 8 tokens."), PromptTooLong, "8 tokens"),
        (HTMLResponse("<p>Log in</p>"), Outage, "did not answer with a chat completion"),
        (Response('{"choi', media_type="application/json"), Outage, "no usable answer"),
        ({"content": None}, Outage, "empty reply"),
    ],
)
def test_failures_are_told_apart_and_never_quote_the_key(ask, answer, kind, message):
    with pytest.raises(kind, match=message) as raised:
        ask(answer, api_key_env="TEACHER_KEY", retries=0)
    assert KEY[:9] not in str(raised.value)


def test_an_unset_variable_is_named(ask):
    with pytest.raises(UserError, match="NO_SUCH_KEY"):
        ask(api_key_env="NO_SUCH_KEY")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "openai", "url": "http://127.0.0.1/v1", "api_key_env": KEY}, "never the key itself"),
        ({"name": "openai", "url": f"http://me:{KEY}@127.0.0.1/v1"}, "no password"),
        ({"name": "openai", "url": f"http://127.0.0.1/v1?key={KEY}"}, "no password or query"),
        ({"name": "vllm", "url": "127.0.0.1:8000"}, "must start with http"),
        ({"url": "http://127.0.0.1/v1"}, "needs a name"),
        ("vllm", "needs a url"),
    ],
)
def test_bad_settings_are_refused_without_echoing_a_key(given, message):
    with pytest.raises(UserError, match=message) as raised:
        validate(EngineSettings, given, "engine")
    assert KEY not in str(raised.value)
