import json
import re
import signal
import subprocess
import sys

import httpx
import pytest

from support.commands import run_command
from support.web import episodes, get, web

ROW = json.dumps({"messages": [{"role": "user", "content": "private"}], "step": 1, "loss": 1}) + "\n"


def test_other_sites_are_refused(tmp_path):
    with web(tmp_path, tmp_path) as client:
        for url in ("runs", client.page):
            assert "default-src 'none'" in client.get(url).raise_for_status().headers["content-security-policy"]
            assert client.get(url, headers={"Host": "site.test"}).status_code == 403
            assert client.get(url, headers={"Origin": "http://site.test"}).status_code == 403


def test_with_a_key_every_call_needs_it(tmp_path):
    with web(tmp_path, tmp_path, key="sesame") as client:
        paths = client.get("openapi.json", headers={"Authorization": "Bearer sesame"}).json()["paths"]
        calls = [(method, client.page + path[1:]) for path in paths for method in paths[path]]
        assert {client.request(method, url).status_code for method, url in calls} == {401}
        assert client.get(client.page).status_code == 200
        assert client.get(f"{client.page}%2e%2e/app.py").status_code == 404


def test_paths_and_links_cannot_leave_the_runs_folder(tmp_path):
    outside, runs = tmp_path / "outside", tmp_path / "runs"
    for run in (outside, runs / "a"):
        (run / "episodes").mkdir(parents=True)
    for name in ("episodes/train-1.jsonl", "metrics.jsonl", "recipe.yaml", "rows.jsonl"):
        (outside / name).write_text(ROW)
        (runs / "a" / name).symlink_to(outside / name)
    (runs / "linked").symlink_to(outside)
    with web(runs, tmp_path / "playground") as client:
        assert [run["id"] for run in get(client, "runs")] == ["a"]
        assert get(client, "run", run="a") == {"recipe": "", "summary": {}, "curves": {}}
        assert (episodes(client, "a")["total"], get(client, "datasets")) == (0, [])
        refused = [
            *(client.get("episodes", params={"run": run}) for run in ("../outside", outside, "linked", "a\0")),
            client.get("episode", params={"run": "a", "file": "../../outside/rows.jsonl", "line": 1}),
            *(client.get("dataset", params={"dataset": name}) for name in (outside / "rows.jsonl", "a/rows.jsonl")),
            client.post("conversations", json={"agent": str(outside)}),
            client.get("conversations/..x"),
        ]
        assert {response.status_code for response in refused} == {404}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0", "--port", 99999], "needs an API key"),
        (["missing"], "no folder missing"),
        (["--port", 0, "--data", "missing.jsonl"], "does not exist"),
        (["--port", 0, "--agent", "missing.yaml"], "no recipe"),
        (["--port", 0, "--temprature", 0], "temperature"),
    ],
)
def test_a_bad_start_says_why(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run_command("ui", *arguments)


def test_the_command_serves_on_loopback_and_writes_nothing(tmp_path):
    command = [sys.executable, "-m", "tooltune.cli", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            assert httpx.get(f"{address}/api/runs", timeout=120, trust_env=False).json() == []
        finally:
            server.send_signal(signal.SIGTERM)
    assert list(tmp_path.iterdir()) == []
