import io
import json
import shutil

import httpx
import pytest
import yaml

from support.adding import Adding
from support.commands import run_command
from support.overfit import ANSWER, QUESTION, THOUGHT
from support.serving import ChatService, calling, failure, running
from tooltune.data.errors import UserError
from tooltune.train.recipe import build_recipe, dump_recipe
from tooltune.ui.server.app import model_app
from tooltune.ui.target import find_target


@pytest.fixture
def talk(monkeypatch, capsys):
    def talk(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        run_command("chat", *arguments)
        return capsys.readouterr().out.splitlines()

    return talk


def test_chat_shows_thinking_calls_and_results(adder, talk):
    options = ["--dialect", "mirau", "--environment", "support.adding:Adding", "--temperature", 0, "--dtype", "float32"]
    shown = talk([QUESTION], adder, *options)
    assert shown[1:] == [
        f"thinking: {THOUGHT}",
        "agent: Wait.",
        'call: add {"a": 2, "b": 3}',
        "result: 5",
        f"agent: {ANSWER}",
    ]


class Counting(Adding):
    async def tools(self, session):
        def count() -> str:
            """Count one more."""
            session.state["count"] = session.state.get("count", 0) + 1
            return f"\x1b[2J[red]{session.state['count']}"

        return [count]


def test_history_and_tool_state_last_until_a_reset(talk, monkeypatch):
    def answer(body):
        last = body["messages"][-1]
        if last["content"] == "fail":
            return failure(503, "Busy.")
        return calling("count", {}) if last["role"] == "user" else {"content": f"{len(body['messages'])} messages"}

    monkeypatch.setattr("support.adding.Adding", Counting)
    with running(ChatService(answer).app) as url:
        options = ["--engine", f"{{name: openai, url: '{url}', retries: 0}}", "--environment", "support.adding:Adding"]
        shown = talk(["go", "", "fail", "go", "/reset", "go", "/exit", "go"], "remote-model", *options)
    assert [line for line in shown if line.startswith("result")] == [f"result: \\x1b[2J[red]{n}" for n in (1, 2, 1)]
    assert [line for line in shown if line.startswith("agent")] == [f"agent: {n} messages" for n in (3, 7, 3)]
    assert sum("Busy." in line for line in shown) == 1


def test_a_run_its_adapter_and_its_checkpoints_bring_their_recipe(adapters, tmp_path):
    for name in ("adapter", "checkpoint-5"):
        shutil.copytree(adapters[0], tmp_path / name)
    dataset = {"sources": "gone.jsonl", "system": "Be brief."}
    keys = {"stage": "sft", "model": "base", "dialect": "mirau", "adapter": "earlier", "dataset": dataset}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(keys))
    for source, adapter in [("", "adapter"), ("adapter", "adapter"), ("checkpoint-5", "checkpoint-5")]:
        settings = find_target(str(tmp_path / source)).settings
        assert (settings.model, settings.dialect, settings.adapter) == ("base", "mirau", str(tmp_path / adapter))
        assert settings.agent.system_prompt == "Be brief."


@pytest.mark.slow
@pytest.mark.parametrize("format", ["adapter", "merged"])
def test_a_run_and_its_export_are_served_as_the_same_agent(adder, adapters, tmp_path, format):
    shutil.copytree(adapters[0], tmp_path / "run/adapter")
    dataset = {"sources": [{"path": "gone.jsonl"}], "system": "Be brief.", "variables": {"env": "Linux"}}
    keys = {"stage": "sft", "model": adder, "dialect": "mirau", "dataset": dataset}
    (tmp_path / "run/recipe.yaml").write_text(dump_recipe(build_recipe(keys)))
    run_command("export", tmp_path / "run", "-o", tmp_path / "export", "--format", format)

    def reply(source, *options, system=(), **request):
        messages = [*({"role": "system", "content": text} for text in system), {"role": "user", "content": QUESTION}]
        with running(model_app(find_target(str(source), ["--dtype", "float32", *options]))) as url:
            request |= {"messages": messages, "temperature": 0, "max_tokens": 8}
            answer = httpx.post(f"{url}/chat/completions", json=request, timeout=120).json()
        return answer["choices"], answer["usage"]

    spelt_out = reply(adapters[0], "--dialect", "mirau", system=["Be brief."], chat_template_kwargs={"env": "Linux"})
    assert (
        reply(tmp_path / "run") == reply(tmp_path / "export") == spelt_out != reply(adapters[0], "--dialect", "mirau")
    )


def test_a_pushed_export_brings_its_agent_and_sampling(adapters, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--team--agent", "0" * 40
    export = shutil.copytree(adapters[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (export / "tooltune.json").write_text(json.dumps({"dialect": "mirothinker", "system_prompt": "Be brief."}))
    (export / "generation_config.json").write_text(json.dumps({"top_p": 0.95, "repetition_penalty": 1.05}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    target = find_target("team/agent", ["--top_p", "0.5"])
    assert (target.settings.dialect, target.settings.agent.system_prompt) == ("mirothinker", "Be brief.")
    assert target.sampling_defaults == {"temperature": 1.0, "top_p": 0.5, "repetition_penalty": 1.05}
    assert find_target("team/other").settings.model == "team/other"


def test_an_unfinished_run_is_not_served_as_its_base_model(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: base\n")
    with pytest.raises(UserError, match="there is no adapter"):
        find_target(str(tmp_path))
