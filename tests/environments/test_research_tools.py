"""Serper, Jina and the sites are loopback servers that each test starts."""

import asyncio
import gzip
import json
import socket
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme

from support.environments import ANY_TASK, build, call, completion, endpoint, play, play_each, results, serve
from tooltune.data.errors import UserError
from tooltune.data.trajectory import ToolCall
from tooltune.rollout.tool import Toolbox

HIT = {"title": "Tides", "link": "https://sea.example/caf%C3%A9", "snippet": "Twice a day."}
PAGE = "<html><head><script>track()</script></head><body><article><p>High tide is at 14:05.</p></article></body></html>"


@pytest.fixture
def start():
    with ExitStack() as servers:
        yield lambda answer: servers.enter_context(serve(answer if callable(answer) else lambda _: answer))


@pytest.fixture
def web(start, monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "serper-key")
    monkeypatch.setenv("JINA_API_KEY", "jina-key")
    unused = start((500, "unused"))

    def block(serper=unused, jina=None, sites=(), **options):
        options = {"retry_seconds": 0, "requests_per_second": 10_000, "serper_url": serper.url} | options
        options |= {"jina_url": (jina or unused).url, "reader": "jina" if jina else "direct"}
        return {"tools": [{"name": "web", "options": options | {"allowed_hosts": [site.host for site in sites]}}]}

    return block


def scrape(url, wanted="high tide", **more):
    return call("scrape_and_extract_info", url=url, info_to_extract=wanted, **more)


def only_result(block, turn):
    (result,) = results(play(block, [turn]))
    return result.content if result.is_error else json.loads(result.content)


def test_search_speaks_serpers_protocol_and_drops_blocked_links(start, web):
    blocked = [{"link": "https://huggingface.co/datasets/a"}, {"link": "https://spoilers.example/a"}]
    serper = start((200, {"organic": [HIT, *blocked], "credits": 1}))
    found = only_result(web(serper, blocked=["spoilers.example"]), call("google_search", q="tides", page=2))
    (request,) = serper.requests
    assert (request.path, request.headers["x-api-key"]) == ("/search", "serper-key")
    assert request.json == {"q": "tides", "gl": "us", "hl": "en", "num": 10, "page": 2}
    assert found == {"organic": [HIT | {"link": "https://sea.example/café"}], "searchParameters": request.json}


def test_a_quoted_search_without_results_is_tried_unquoted(start, web):
    serper = start(lambda request: (200, {"organic": [] if '"' in request.json["q"] else [HIT]}))
    assert only_result(web(serper), call("google_search", q='"spring tides"'))["organic"]


def test_equal_searches_are_paid_for_once(start, web):
    serper = start((200, {"organic": [HIT]}))
    episodes = play_each(build(web(serper)), [ANY_TASK] * 8, lambda _: [call("google_search", q="tides")] * 2)
    assert len(serper.requests) == 1
    assert sum("Twice a day" in result.content for episode in episodes for result in results(episode)) == 16


def test_passing_failures_are_retried_and_a_lasting_one_is_an_outage_that_is_not_cached(start, web):
    replies = iter([(429, ""), (503, "serper-key"), (502, ""), (200, {"organic": [HIT]})])
    environment = build(web(start(lambda _: next(replies)), retries=1))
    lost, found = play_each(environment, [ANY_TASK] * 2, lambda _: [call("google_search", q="tides")], together=False)
    assert (lost.score, lost.outage) == (None, "Serper answered 503: [key]")
    assert "Twice a day" in results(found)[0].content


def test_the_rate_limit_holds_a_second_search_back(start, web):
    serper = start((200, {"organic": [HIT]}))
    environment = build(web(serper, requests_per_second=1e-6))

    async def main():
        async with environment, environment.session(ANY_TASK) as session:
            toolbox = Toolbox(await environment.tools(session))
            await toolbox.call(ToolCall("google_search", {"q": "first"}))
            return await toolbox.call(ToolCall("google_search", {"q": "second"}), timeout_s=0.3)

    assert asyncio.run(main()).is_error
    assert len(serper.requests) == 1


def test_no_credits_is_an_outage_and_a_wrong_or_missing_key_stops_the_run(start, web, monkeypatch):
    search = [call("google_search", q="tides")]
    assert "credits" in play(web(start((400, {"message": "Not enough credits", "statusCode": 400}))), search).outage
    with pytest.raises(UserError, match="refused the key in SERPER_API_KEY"):
        play(web(start((403, {"message": "Unauthorized.", "statusCode": 403}))), search)
    monkeypatch.delenv("SERPER_API_KEY")
    with pytest.raises(UserError, match="SERPER_API_KEY"):
        play_each(build(web()), [])


def test_jina_reads_the_page_and_the_model_cannot_set_its_key(start, web):
    site, jina = start((200, PAGE)), start((200, "Low tide is at 07:50."))
    headers = {"Authorization": "mine", "X-Proxy-Url": site.url, "Accept-Language": "fr", "Referer": "a\r\nb: c"}
    read = only_result(web(jina=jina, sites=[site]), scrape(f"{jina.url}/{site.url}/tides", custom_headers=headers))
    (request,) = jina.requests
    assert (request.path, request.headers["authorization"]) == (f"/{site.url}/tides", "Bearer jina-key")
    assert [request.headers[name] for name in ("accept-language", "x-proxy-url", "referer")] == ["fr", None, None]
    assert (read["extracted_info"], site.requests) == ("Low tide is at 07:50.", [])


@pytest.mark.parametrize(
    ("failure", "is_outage"),
    [((503, ""), True), ((200, {"name": "InsufficientBalanceError"}), True), ((200, ""), False), ((422, ""), False)],
)
def test_when_jina_fails_the_page_is_fetched_directly(start, web, failure, is_outage):
    site = start(lambda request: (200, PAGE) if request.path == "/tides" else (404, ""))
    block = web(jina=start(failure), sites=[site])
    assert only_result(block, scrape(f"{site.url}/tides"))["extracted_info"] == "High tide is at 14:05."
    assert "authorization" not in site.requests[0].headers
    assert (play(block, [scrape(f"{site.url}/gone")]).score is None) == is_outage


def test_a_private_or_blocked_address_is_refused_after_a_redirect_too(start, web):
    inner = start((200, PAGE))
    targets = {"/inner": inner.url, "/blocked": "/spoilers", "/loop": "/loop", "/moved": "/page"}
    site = start(lambda asked: (302, "", {"location": targets[asked.path]}) if asked.path in targets else (200, PAGE))
    turns = [scrape(inner.url), *(scrape(site.url + path) for path in targets)]
    direct, redirected, blocked, looped, moved = results(play(web(sites=[site], blocked=["spoilers"]), turns))
    assert "not a public address" in direct.content
    assert "not a public address" in redirected.content
    assert "block list" in blocked.content
    assert "too often" in looped.content
    assert "14:05" in moved.content
    assert not inner.requests


def test_https_goes_to_the_address_that_was_checked_and_verifies_the_name(web, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("sea.example").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    looked_up = []

    def loopback(host, *_, **__):
        looked_up.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", loopback)
    with serve(lambda _: (200, PAGE), tls) as site:
        hosts = [f"{name}.example:{site.server_port}" for name in ("sea", "other")]
        block = web(sites=[SimpleNamespace(host=host) for host in hosts])
        named, misnamed = results(play(block, [scrape(f"https://{host}/") for host in hosts]))
    assert "14:05" in named.content
    assert "CERTIFICATE_VERIFY_FAILED" in misnamed.content
    assert [request.headers["host"] for request in site.requests] == hosts[:1]
    assert looked_up == [b"sea.example", b"other.example"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ((200, "marée".encode("latin-1"), {"content-type": "text/plain; charset=latin-1"}), "marée"),
        ((200, gzip.compress(PAGE.encode()), {"content-encoding": "gzip"}), "14:05"),
        ((200, b"%PDF", {"content-type": "application/pdf"}), "only text and HTML"),
        ((200, ""), "no text"),
        ((500, "oops"), "answered 500"),
    ],
)
def test_what_a_site_sends(start, web, reply, expected):
    site = start(reply)
    assert expected in str(only_result(web(sites=[site]), scrape(site.url)))


def test_the_extractor_gets_the_page_quoted_and_a_shorter_one_if_it_is_too_long(start, web):
    site = start((200, "Sand and gulls. " * 2000 + "High tide is at 14:05.", {"content-type": "text/plain"}))
    too_long = (400, {"error": {"message": "This model's maximum context length is 4096 tokens."}})
    model = start(lambda asked: too_long if len(asked.json["messages"][1]["content"]) > 20_000 else completion("14:05"))
    assert only_result(web(sites=[site], extractor=endpoint(model)), scrape(site.url))["extracted_info"] == "14:05"
    _, shorter = (json.loads(request.json["messages"][1]["content"]) for request in model.requests)
    assert shorter["wanted"] == "high tide"
    assert "14:05" in shorter["page"]
    assert play(web(sites=[site], extractor=endpoint(start((503, "")))), [scrape(site.url)]).score is None


def documents(folder):
    return {"tools": [{"name": "documents", "options": {"folder": str(folder)}}]}


def test_a_folder_is_searched_and_read(tmp_path):
    folder = tmp_path / "library"
    (folder / "sea").mkdir(parents=True)
    (folder / "sea/tide table.html").write_text(PAGE)
    (folder / "birds.md").write_text("# Birds\r\n" + "Gulls fly. " * 900 + "Puffins dive.", encoding="utf-8-sig")
    (folder / "chao.txt").write_text("今天的潮汐很高", encoding="utf-8")
    (tmp_path / "outside.txt").write_text("private")

    def links(query, **more):
        return [
            hit["link"] for hit in only_result(documents(folder), call("google_search", q=query, **more))["organic"]
        ]

    (tides,), (birds,) = links("High TIDE"), links("puffins")
    assert only_result(documents(folder), scrape(tides))["extracted_info"] == "High tide is at 14:05."
    passage = only_result(documents(folder), scrape(birds, "what do puffins do?"))["extracted_info"]
    assert "Puffins dive." in passage
    assert len(passage) <= 4000
    assert links("潮汐") == ["https://library.example/chao.txt"]
    assert links("volcano") == links("?!") == links("puffins", page=2) == []
    assert "no page" in only_result(documents(folder), scrape("../outside.txt"))


def test_a_folder_that_cannot_be_read_says_why(tmp_path):
    for message, folder in (("does not exist", tmp_path / "none"), ("holds no documents", tmp_path)):
        with pytest.raises(UserError, match=message):
            play(documents(folder), [])
    (tmp_path / "old.txt").write_text("marée", encoding="utf-16")
    with pytest.raises(UserError, match=r"old\.txt as UTF-8"):
        play(documents(tmp_path), [])
