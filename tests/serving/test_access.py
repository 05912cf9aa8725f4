import httpx
import pytest
from starlette.responses import PlainTextResponse

from support.commands import run_command
from support.serving import running
from tooltune.data.errors import UserError
from tooltune.ui.access import listen, required_key
from tooltune.ui.server.http import build_app, route


async def hello(request, body):
    return PlainTextResponse("Hello")


def statuses(key, *headers):
    with running(build_app([route("/v1", hello, "GET")], key)) as url:
        return [httpx.get(url, headers=given).status_code for given in headers]


def test_without_a_key_only_this_machines_own_programs_and_pages_get_in():
    own = [{}, {"Host": "localhost:1"}, {"Host": "[::1]:1"}, {"Host": "localhost:1", "Origin": "http://localhost:1"}]
    assert statuses(None, *own) == [200] * 4
    foreign = [{"Host": "other.test"}, {"Host": "127.0.0.1.other.test"}, {"Host": "["}]
    foreign += [{"Origin": "http://other.test"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}]
    assert statuses(None, *foreign) == [403] * 6


def test_with_a_key_every_request_needs_it():
    given = [{"Authorization": value} for value in ("Bearer k", "Bearer", "Bearer kk", "k", "Bearer é".encode())]
    assert statuses("k", {}, *given, given[0] | {"Host": "gpu-box"}) == [401, 200, 401, 401, 401, 401, 200]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gpu-box"])
def test_only_loopback_may_go_without_a_key(host, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "k")
    assert (required_key("127.0.0.1", None), required_key(host, "SERVER_KEY")) == (None, "k")
    with pytest.raises(UserError, match="needs an API key"):
        required_key(host, None)
    monkeypatch.setenv("SERVER_KEY", " ")
    with pytest.raises(UserError, match="is not set"):
        required_key(host, "SERVER_KEY")


def test_a_taken_port_is_reported_before_the_model_loads():
    with listen("127.0.0.1", 0) as taken, pytest.raises(SystemExit, match="Cannot listen"):
        run_command("serve", "no-such-model", "--port", taken.getsockname()[1])
