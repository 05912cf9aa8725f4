"""Real ms-swift, in its own environment, run with the command that `tooltune export` prints."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from support.exports import (
    CONVERSATION,
    TOOL,
    assert_grpo_continues,
    export_command,
    printed_commands,
    train_run,
    write_conversation,
)
from support.models import build_tiny_model
from support.serving import wait_until
from tooltune.data.chat_format import ChatFormat
from tooltune.data.openai_format import message_to_openai, tool_to_openai
from tooltune.data.trajectory import Message, Trajectory
from tooltune.model.loading import load_model
from tooltune.model.settings import ModelSettings
from tooltune.rollout.engines.base import Sampling
from tooltune.rollout.engines.local import LocalEngine

pytestmark = pytest.mark.slow

SYSTEM, VARIABLES = "You add.", {"date": "2030-01-01", "env": "Indoors."}


@pytest.fixture(scope="module")
def swift_environment():
    if not (swift := os.environ.get("TOOLTUNE_SWIFT")):
        pytest.skip("set TOOLTUNE_SWIFT to the `swift` executable of an ms-swift environment")
    assert Path(swift).is_file()
    path = f"{Path(swift).absolute().parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def deployed(command, folder, environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = command.replace("--port 8000", f"--port {probe.getsockname()[1]}")
    log = folder / "swift.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, shell=True, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )

    def address():
        assert server.poll() is None, log.read_text()
        # ms-swift takes the next port if the one it was given is busy.
        return re.search(r"Uvicorn running on (http://127\.0\.0\.1:\d+)", log.read_text())

    try:
        wait_until(address, seconds=600)
        with openai.OpenAI(base_url=f"{address()[1]}/v1", api_key="none", max_retries=0) as client:
            yield client
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def save_qwen_base(corpus, folder):
    """The real Qwen2.5 tokenizer and sampling settings, on a tiny model."""
    import torch
    from transformers import AutoTokenizer

    real = corpus / "qwen2.5-0.5b-instruct"
    tokenizer = AutoTokenizer.from_pretrained(real)
    model = build_tiny_model("qwen2", vocab_size=len(tokenizer), tie_word_embeddings=True)
    # Tokens that the conversation never holds start out unlikely, so that a few steps are enough.
    text = "".join(map(chr, range(32, 127)))
    chat = ChatFormat.load(str(real), "native")
    used = {*chat.segments(Trajectory(CONVERSATION, [TOOL]))[0].ids.tolist(), *tokenizer.encode(text)}
    with torch.no_grad():
        model.lm_head.weight[sorted(set(range(len(tokenizer))) - used)] *= 0.01
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    shutil.copyfile(real / "generation_config.json", folder / "generation_config.json")
    return str(folder)


def greedy_turns(base, run, dialect, repetition_penalty):
    """What tooltune's own engine makes of the run: the prompt and the reply of each assistant turn."""
    chat = ChatFormat.load(base, dialect)
    engine = LocalEngine(load_model(ModelSettings(model=base, adapter=str(run), dtype="float32", device="cpu")))
    sampling = Sampling(200, chat.stop_ids, temperature=0, repetition_penalty=repetition_penalty)

    async def play():
        history, turns = [Message("system", SYSTEM)], []
        for message in CONVERSATION:
            if message.role == "assistant":
                prompt = chat.prompt(Trajectory(history, [TOOL], VARIABLES))
                turns.append((prompt, (await engine.generate(prompt, sampling)).ids))
                message = chat.parse(turns[-1][1], [TOOL]).message
            history.append(message)
        return turns

    return asyncio.run(play())


def calls_of(tool_calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in tool_calls or ()]


@pytest.mark.parametrize(
    ("dialect", "format"), [("mirau", "adapter"), ("mirothinker", "merged"), ("native", "adapter")]
)
def test_ms_swift_serves_the_trained_agent(swift_environment, tiny_model, tmp_path, capsys, request, dialect, format):
    base = save_qwen_base(request.getfixturevalue("corpus"), tmp_path / "base") if dialect == "native" else tiny_model()
    dataset = {"path": write_conversation(tmp_path / "rows.jsonl"), "system": SYSTEM, "variables": VARIABLES}
    steps = 60 if dialect == "native" else 120
    keys = {"max_steps": steps, "batch_size": 1, "lora": {"r": 32}, "save_steps": steps}
    run = train_run(tmp_path / "run", model=base, dialect=dialect, dataset=dataset, **keys)
    expected = iter(greedy_turns(base, run, dialect, 1.05 if dialect == "mirothinker" else 1))
    capsys.readouterr()
    export_command(run, "-o", tmp_path / "my agent", "--format", format)

    with deployed(printed_commands(capsys.readouterr().out)["ms-swift"], tmp_path, swift_environment) as client:
        assert [model.id for model in client.models.list()] == ["my-agent"]
        shared = {"model": "my-agent", "tools": [tool_to_openai(TOOL)], "temperature": 0, "max_tokens": 200}

        def ask(messages):
            return client.chat.completions.create(messages=messages, extra_body={"return_details": True}, **shared)

        echoed = []
        for message in CONVERSATION:
            if message.role != "assistant":
                echoed.append(message_to_openai(message))
                continue
            response = ask(echoed)
            reply, (prompt, sampled) = response.choices[0], next(expected)
            assert response.prompt_token_ids == prompt
            assert reply.token_ids == sampled
            assert calls_of(reply.message.tool_calls) == [(call.name, call.arguments) for call in message.tool_calls]
            echoed.append(reply.message.model_dump(exclude_none=True))

        # A client that keeps clean OpenAI messages, in place of echoing ms-swift's, gets the same prompt.
        clean = [message_to_openai(message) for message in CONVERSATION]
        assert ask(clean[:-1]).prompt_token_ids == prompt
        result = {"role": "tool", "content": "14"}
        without_text = ask([*clean[:-1], clean[-1] | {"content": None}, result])
        assert without_text.prompt_token_ids == ask([*echoed, result]).prompt_token_ids

        chunks = list(client.chat.completions.create(messages=clean[:1], stream=True, **shared))
        assert calls_of(chunks[-1].choices[0].delta.tool_calls) == [("add", {"a": 2, "b": 3})]


def test_an_adapter_trained_by_ms_swift_is_continued_with_grpo(swift_environment, tiny_model, tmp_path):
    options = {"model": tiny_model(), "model_type": "llama", "template": "qwen2_5", "use_hf": "true", "use_cpu": "true"}
    options |= {"dataset": write_conversation(tmp_path / "rows.jsonl"), "output_dir": tmp_path / "swift"}
    options |= {"max_steps": 2, "learning_rate": 0.01, "torch_dtype": "float32", "add_version": "false"}
    options |= {"report_to": "none", "dataloader_num_workers": 0, "gradient_accumulation_steps": 1}
    command = ["swift", "sft", *(f"--{key}={value}" for key, value in options.items())]
    done = subprocess.run(command, cwd=tmp_path, env=swift_environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    assert_grpo_continues(tiny_model(), tmp_path / "swift" / "checkpoint-2", tmp_path)
