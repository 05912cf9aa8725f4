import textwrap

import pytest
import yaml

from support.agents import Archive, call, play
from support.commands import run_command
from support.models import SMOLLM
from tooltune.rollout.episode_files import read_episodes, read_rows

# A small model that has had no cold start writes no calls, so this dialect reads a plain reply as one.
PLUGIN = """
    from tooltune.data.dialects.builtin import Mirau
    from tooltune.data.trajectory import Message, ParsedTurn, ToolCall

    class EveryReplyCalls(Mirau):
        def parse(self, text, tools=()):
            (argument,) = tools[0].parameters["required"] if tools else [None]
            calls = (ToolCall(tools[0].name, {argument: text + "."}),) if tools else ()
            return ParsedTurn(Message("assistant", text, tool_calls=calls))

    def note(text: str) -> str:
        return "Name another colour. Reply with one word."

    def brevity(trajectory):
        return 1 / sum(len(message.content) for message in trajectory.messages)
"""


def test_a_300_call_episode_is_packed_into_trees_within_the_token_budget():
    from tooltune.model.tree import build_tree
    from tooltune.train.packing import TreeLimits, pack

    turns = [*(call("look", page=page) for page in range(300)), "42"]
    episode, engine = play(turns, environment=Archive(padding=40), max_turns=301, context={"keep_tool_results": 5})
    budget = max(map(len, episode.segments)) + 8192
    (groves,) = pack([episode.segments], 1, TreeLimits(budget, budget, budget, trunk_step=8))
    trees = [build_tree([episode.segments[part] for _, part in tree]) for grove in groves for tree in grove.trees]
    assert len(trees) > 1
    assert max(map(len, trees)) <= budget
    assert sum(len(chosen) for tree in trees for chosen in tree.predictions) == sum(
        len(ids) for _, ids in engine.requests
    )


@pytest.mark.parametrize(("advantage", "moved"), [(1.0, [False, True]), (-1.0, [True, True])])
def test_a_withdrawn_turn_shares_in_a_failure_and_never_in_a_success(advantage, moved):
    import torch

    from tooltune.train.groups import Group
    from tooltune.train.grpo import make_terms
    from tooltune.train.settings import GrpoRecipe

    episode, _ = play(["I'm unable to.", "42"], rollback=True)
    slopes = []
    for term in make_terms([Group([episode], [advantage])], GrpoRecipe(model="m", environment="shop")):
        (segment,) = term.segments
        logprobs = torch.tensor(segment.sampler_logprobs[segment.trained_positions], requires_grad=True)
        slopes += torch.autograd.grad(term.loss(term, logprobs).value, logprobs)
    assert [bool(slope.any()) for slope in slopes] == moved


@pytest.mark.slow
def test_sampler_and_trainer_agree_on_a_real_model_with_rollback_omitted_results_and_a_sub_agent(tmp_path):
    plugin, tasks = tmp_path / "plugin.py", tmp_path / "tasks.jsonl"
    plugin.write_text(textwrap.dedent(PLUGIN))
    tasks.write_text('{"prompt": "Name a colour. Reply with one word."}\n')
    harness = {
        "system_prompt": "Reply with one word.",
        "rollback": {"max_consecutive_rollbacks": 6},
        "context": {"keep_tool_results": 1, "omitted_text": "Name a colour."},
        "prompts": {"rollback": "That was too long. Name a colour in one word."},
    }
    helper = harness | {"description": "Helps.", "max_turns": 3}
    recipe = {
        "stage": "grpo",
        "model": SMOLLM,
        "dtype": "float32",
        "dialect": f"{plugin}:EveryReplyCalls",
        "environment": {"tasks": str(tasks), "tools": [f"{plugin}:note"], "rewards": [f"{plugin}:brevity"]},
        "agent": harness
        | {"environment_tools": [], "sub_agents": ["helper"], "max_turns": 1, "agents": {"helper": helper}},
        "max_completion_length": 12,
        "batch_size": 1,
        "num_generations": 4,
        "max_steps": 1,
        "eval_tasks": 0,
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run_command("train", tmp_path / "recipe.yaml")

    rows = list(read_episodes(tmp_path / "run"))
    conversations = rows + [side for row in rows for side in row["side_conversations"]]
    turns = [sum(message["role"] == "assistant" for message in each["messages"]) for each in conversations]
    assert 3 in turns[len(rows) :], "no sub-agent had a turn with a result omitted"
    assert any(each["rollbacks"] for each in conversations)
    (step,) = [row for row in read_rows(tmp_path / "run/metrics.jsonl") if "sampler_kl" in row]
    assert step["sampler_logprob_gap"] < 1e-4
    assert step["grad_norm"] > 0
