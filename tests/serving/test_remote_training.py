import asyncio
import shutil

import httpx
import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support.commands import run_command
from support.serving import running
from tooltune.rollout.engines.base import Sampling
from tooltune.rollout.engines.vllm import open_vllm
from tooltune.rollout.episode_files import read_episodes, read_rows
from tooltune.rollout.settings import PlaySettings
from tooltune.ui.server.app import model_app
from tooltune.ui.target import find_target

PROMPT = list(range(3, 203))


@pytest.fixture(scope="module")
def url(adder):
    with running(
        model_app(find_target(adder, ["--dtype", "float32", "--dialect", "mirau"]), adapter_loading=True)
    ) as url:
        yield url


def served(url):
    return [card["id"] for card in httpx.get(f"{url}/models").json()["data"]]


def stock_logprobs(model, adapter, ids, temperature):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    loaded = PeftModel.from_pretrained(loaded, adapter) if adapter else loaded
    logits = loaded(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1] / temperature
    return pytest.approx(logits.log_softmax(-1)[range(len(ids)), ids].tolist(), abs=1e-3)


def test_logprobs_follow_each_update_with_a_cached_prompt_and_requests_in_flight(adder, adapters, url, tmp_path):
    async def main():
        settings = PlaySettings(model=adder, engine={"name": "vllm", "url": url}, temperature=0.6)
        async with open_vllm(settings, tmp_path) as engine:
            sampling = []
            for version, adapter in enumerate([None, *adapters]):
                if adapter:
                    await engine.update(
                        version, lambda to, source=adapter: shutil.copytree(source, to, dirs_exist_ok=True)
                    )
                sampling.append(asyncio.create_task(engine.generate(PROMPT, Sampling(60, temperature=0.6))))
                await asyncio.sleep(0)
            return await asyncio.gather(*sampling)

    completions = asyncio.run(main())
    for version, (completion, adapter) in enumerate(zip(completions, [None, *adapters], strict=True)):
        assert completion.policy_version == version
        assert completion.logprobs == stock_logprobs(adder, adapter, completion.ids, 0.6)
    assert completions[2].logprobs != stock_logprobs(adder, adapters[0], completions[2].ids, 0.6)
    assert served(url) == ["adder"]


def test_an_adapter_that_does_not_fit_leaves_the_server_as_it_was(adapters, url, tmp_path):
    def greedy():
        request = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}
        return httpx.post(f"{url}/completions", json=request, timeout=120).json()["choices"][0]["token_ids"]

    before, damaged = greedy(), shutil.copytree(adapters[0], tmp_path / "damaged")
    config = damaged / "adapter_config.json"
    config.write_text(config.read_text().replace('"r": 4', '"r": 8'))
    for path, status in [(damaged, 400), (tmp_path, 404), ("someone/on-the-hub", 404)]:
        body = {"lora_name": "bad", "lora_path": str(path)}
        assert httpx.post(f"{url}/load_lora_adapter", json=body, timeout=120).status_code == status
    assert (greedy(), served(url)) == (before, ["adder"])
    chat = {"model": "bad", "messages": [{"role": "user", "content": "Hello"}]}
    assert httpx.post(f"{url}/chat/completions", json=chat).json()["error"]["code"] == "model_not_found"


def recipe_file(folder, adder, **keys):
    keys = {"model": adder, "dialect": "mirau", "dtype": "float32", "max_completion_length": 12} | keys
    (file := folder / "recipe.yaml").write_text(yaml.safe_dump(keys))
    return file


@pytest.mark.slow
def test_rollouts_of_an_adapter_are_the_same_here_and_on_a_server(adder, adapters, url, tmp_path):
    recipe = recipe_file(tmp_path, adder, environment="support.adding:Adding", temperature=0)
    remote = ["--engine.name", "vllm", "--engine.url", url]

    def replies(name, *options):
        run_command("rollout", recipe, "--limit", 1, "--output_dir", tmp_path / name, *options)
        return [row["messages"] for row in read_episodes(tmp_path / name)]

    adapter = ["--adapter", adapters[0]]
    assert replies("local", *adapter) == replies("remote", *adapter, *remote) != replies("base", *remote)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_grpo_against_the_server_agrees_with_the_trainer_through_updates(adder, url, tmp_path, overlap):
    keys = {"stage": "grpo", "environment": "support.adding:Terse", "engine": {"name": "vllm", "url": url}}
    keys |= {"max_steps": 3, "batch_size": 2, "num_generations": 4, "temperature": 3, "eval_tasks": 0}
    keys |= {"learning_rate": 1e-3, "overlap": overlap, "max_sampler_kl": 10, "output_dir": str(tmp_path / "run")}
    run_command("train", recipe_file(tmp_path, adder, **keys))
    steps = [row for row in read_rows(tmp_path / "run/metrics.jsonl") if "sampler_logprob_gap" in row]
    assert all(row["grad_norm"] > 0 for row in steps)
    # Overlapped episodes come from the version before, which shows how far an update moves the log-probs.
    assert [row["sampler_logprob_gap"] < 1e-4 for row in steps] == [True, not overlap, not overlap]
    assert served(url) == ["adder"]
