import asyncio
from contextlib import ExitStack

import pytest

from support.serving import failure, running
from support.vllm_server import EOS, VllmServer, log_softmax, logits_after
from tooltune.data.errors import UserError
from tooltune.rollout.engines import replicas
from tooltune.rollout.engines.base import Sampling
from tooltune.rollout.engines.vllm import open_vllm
from tooltune.rollout.errors import Outage
from tooltune.rollout.settings import PlaySettings

PROMPT = [5, 6, 7]


@pytest.fixture
def start():
    """Starts servers, and gives the settings that reach them."""
    with ExitStack() as stack:

        def settings(*servers, engine=None, **keys):
            urls = [stack.enter_context(running(server.app)) for server in servers]
            return PlaySettings(
                model="base", engine={"name": "vllm", "url": urls, "retries": 0} | (engine or {}), **keys
            )

        yield settings


def saving(weights):
    return lambda folder: (folder / "adapter_model.safetensors").write_bytes(weights)


def scored(ids, weights=b"", temperature=1.0):
    """The log-probs that a trainer holding these weights would compute."""
    pairs = zip([PROMPT[-1], *ids], ids, strict=False)
    return pytest.approx([log_softmax(logits_after(before, weights) / temperature)[token] for before, token in pairs])


def run(settings, folder, steps):
    async def main():
        async with open_vllm(settings, folder) as engine:
            return await steps(engine)

    return asyncio.run(main())


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_generation_config_does_not_bias_the_logprobs(start, tmp_path, temperature):
    settings = start(VllmServer(), temperature=temperature)
    completion = run(settings, tmp_path, lambda engine: engine.generate(PROMPT, Sampling(40, temperature=temperature)))
    assert len(completion.ids) == 40
    assert completion.truncated
    assert completion.logprobs == scored(completion.ids, temperature=temperature)


def test_only_our_stop_tokens_end_a_turn(start, tmp_path):
    async def steps(engine):
        free = await engine.generate(PROMPT, Sampling(1500, temperature=5))
        return free, await engine.generate(PROMPT, Sampling(1500, frozenset({EOS}), temperature=5))

    free, stopped = run(start(VllmServer()), tmp_path, steps)
    assert stopped.ids == free.ids[: free.ids.index(EOS) + 1] != free.ids
    assert not stopped.truncated


def test_raw_logprobs_are_refused_where_they_would_differ(start, tmp_path):
    with pytest.raises(UserError, match="--logprobs-mode processed_logprobs"):
        run(start(VllmServer(processed=False), temperature=0.6), tmp_path, None)
    completion = run(start(VllmServer(processed=False)), tmp_path, lambda engine: engine.generate(PROMPT, Sampling(5)))
    assert completion.logprobs == scored(completion.ids)


def test_each_update_has_a_new_name_and_path_and_nothing_is_left(start, tmp_path):
    server = VllmServer()

    async def steps(engine):
        for version, weights in enumerate([b"first", b"second", b"second"]):
            await engine.update(version, saving(weights))
            completion = await engine.generate(PROMPT, Sampling(8))
            assert (completion.policy_version, completion.logprobs) == (version, scored(completion.ids, weights))
            assert len(server.adapters) == 1

    run(start(server), tmp_path, steps)
    assert [len(set(column)) for column in zip(*server.loads, strict=True)] == [3, 3]
    assert not server.adapters
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_resumed_run_does_not_meet_the_weights_of_its_earlier_life(start, tmp_path):
    settings = start(VllmServer())
    for weights in (b"before the crash", b"after it"):

        async def steps(engine, weights=weights):
            await engine.update(7, saving(weights))
            return await engine.generate(PROMPT, Sampling(8))

        completion = run(settings, tmp_path, steps)
        assert completion.logprobs == scored(completion.ids, weights)


def test_a_request_in_flight_outlives_several_updates(start, tmp_path):
    server = VllmServer()

    async def steps(engine):
        await engine.update(0, saving(b"0"))
        server.paused = True
        slow = asyncio.create_task(engine.generate(PROMPT, Sampling(8)))
        while not server.requests:
            await asyncio.sleep(0.005)
        for version in range(1, 5):
            await engine.update(version, saving(b"%d" % version))
        server.paused = False
        return await slow

    completion = run(start(server), tmp_path, steps)
    assert (completion.policy_version, completion.logprobs) == (0, scored(completion.ids, b"0"))


def test_ranks_share_one_copy_and_the_last_to_leave_removes_it(start, tmp_path):
    server = VllmServer()
    settings = start(server)

    async def steps(slow):
        async with open_vllm(settings, tmp_path) as fast:
            await asyncio.gather(slow.update(0, saving(b"0")), fast.update(0, saving(b"0")))
            await fast.update(1, saving(b"1"))
        return await slow.generate(PROMPT, Sampling(8))

    completion = run(settings, tmp_path, steps)
    assert completion.logprobs == scored(completion.ids, b"0")
    assert len(server.loads) == 2
    assert not server.adapters


def test_a_restarted_server_gets_the_adapter_again(start, tmp_path):
    server = VllmServer()

    async def steps(engine):
        await engine.update(3, saving(b"3"))
        server.adapters.clear()
        return await engine.generate(PROMPT, Sampling(8))

    completion = run(start(server), tmp_path, steps)
    assert completion.logprobs == scored(completion.ids, b"3")


def test_a_group_stays_on_one_replica_and_all_get_the_adapter(start, tmp_path):
    servers = [VllmServer(), VllmServer(), VllmServer()]

    async def steps(engine):
        await engine.update(0, saving(b"0"))
        groups = [group for _ in range(3) for group in (1, 2, 3, 4, 5, 6, 1)]
        await asyncio.gather(*(engine.generate([group], Sampling(1), group=str(group)) for group in groups))

    run(start(*servers), tmp_path, steps)
    assert [{request["prompt"][0] for request in server.requests} for server in servers] == [{1, 4}, {2, 5}, {3, 6}]


class MortalServer(VllmServer):
    def __init__(self):
        super().__init__()
        self.down, self.turned_away, alive = False, 0, self.app

        async def app(scope, receive, send):
            dead = self.down and scope["type"] == "http"
            self.turned_away += dead
            await (failure(503, "Down.") if dead else alive)(scope, receive, send)

        self.app = app


def test_a_dead_replicas_groups_move_and_it_catches_up_when_it_is_back(start, tmp_path, monkeypatch):
    servers = dying, *others = [MortalServer() for _ in range(3)]

    async def steps(engine):
        await engine.update(0, saving(b"0"))
        dying.down = True
        for group in range(6):
            await engine.generate([group], Sampling(1), group=str(group))
        assert dying.turned_away == 1
        assert [{request["prompt"][0] for request in server.requests} for server in others] == [{0, 1, 4}, {2, 3, 5}]
        await engine.update(1, saving(b"1"))
        dying.down = False
        monkeypatch.setattr(replicas, "REST_SECONDS", 0)
        return await engine.generate(PROMPT, Sampling(8), group="0")

    completion = run(start(*servers), tmp_path, steps)
    assert (len(dying.requests), completion.logprobs) == (1, scored(completion.ids, b"1"))


def test_with_every_replica_dead_a_request_is_an_outage_and_an_update_stops_the_run(start, tmp_path):
    servers = [MortalServer(), MortalServer()]

    async def steps(engine):
        for server in servers:
            server.down = True
        with pytest.raises(Outage, match="Down"):
            await engine.generate(PROMPT, Sampling(1))
        await engine.update(0, saving(b"0"))

    with pytest.raises(UserError, match="was not loaded"):
        run(start(*servers), tmp_path, steps)


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda choice: choice["logprobs"]["token_logprobs"].pop(), "4 token ids with 3 log-probs"),
        (lambda choice: choice["logprobs"]["token_logprobs"].__setitem__(1, None), "4 token ids with 3 log-probs"),
        (lambda choice: choice.update(token_ids=None), "did not return token ids"),
        (lambda choice: choice.update(finish_reason="abort"), "gave the request up"),
    ],
)
def test_a_reply_that_cannot_be_trained_on_is_refused(start, tmp_path, tamper, message):
    server = VllmServer()
    server.tamper = tamper
    with pytest.raises(Outage, match=message):
        run(start(server), tmp_path, lambda engine: engine.generate(PROMPT, Sampling(4)))


def test_the_server_must_hold_the_recipes_model(start, tmp_path):
    async def length(engine):
        return engine.context_length

    with pytest.raises(UserError, match="serves other, and not base"):
        run(start(VllmServer("other")), tmp_path, length)
    assert run(start(VllmServer("other"), engine={"model": "other"}), tmp_path, length) == 4096
    assert run(start(VllmServer("base", served_name="alias")), tmp_path, length) == 4096


def test_a_server_without_adapter_loading_is_explained(start, tmp_path):
    with pytest.raises(UserError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
        run(start(VllmServer(lora=False)), tmp_path, lambda engine: engine.update(0, saving(b"0")))
    assert not list(tmp_path.rglob("*.safetensors"))
