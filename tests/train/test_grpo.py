"""What GRPO does around its loss: groups, refills, guards and overlapped rollouts."""

import numpy as np
import pytest

from support.training import CHATTER, changed_model, column, run
from tooltune.data.errors import UserError
from tooltune.data.segment import Segment
from tooltune.data.trajectory import Message, ToolCall, Trajectory
from tooltune.rollout.environment import Score
from tooltune.rollout.episode import Episode, StopReason
from tooltune.rollout.episode_files import read_episodes
from tooltune.train.groups import is_uninformative, make_groups
from tooltune.train.settings import GrpoRecipe


def chatter(**options):
    return {"environment": {"name": CHATTER, "options": options}}


def episode(reward, messages=(), **fields):
    segments = [Segment(np.arange(2, dtype=np.int32), np.array([0, 1], np.float32))]
    score = None if reward is None else Score(reward, reward == 1)
    return Episode("task", 0, Trajectory(list(messages)), score=score, segments=segments, **fields)


def advantages(episodes, **keys):
    (group,) = make_groups(episodes, GrpoRecipe(model="m", environment="shop", **keys), seed=0)
    return group.advantages


def calls(arguments, failing=False):
    turns = [Message("assistant", tool_calls=(ToolCall("search", {"q": argument}),)) for argument in arguments]
    return [message for turn in turns for message in (turn, Message("tool", "result", is_error=failing))]


def test_an_outage_is_left_out_of_its_group():
    assert advantages([episode(1), episode(None), episode(0)]) == [0.5, -0.5]


def test_equal_rewards_give_no_advantage_even_when_scaled():
    assert advantages([episode(0.1)] * 3, scale_rewards="group") == [0, 0, 0]


def test_the_overlong_penalty_ramps_to_one():
    episodes = [episode(1, completion_tokens=tokens) for tokens in (10, 60, 80, 100, 500)]
    assert advantages(episodes, overlong_tokens=100, overlong_ramp=40) == [0.5, 0.5, 0, -0.5, -0.5]


ANSWER = [Message("assistant", "\\boxed{4}")]


@pytest.mark.parametrize(
    ("played", "dropped"),
    [
        (episode(1, calls("abc") + ANSWER), False),
        (episode(0, calls("abc") + ANSWER), False),
        (episode(1, calls("abcde", failing=True) + ANSWER), False),
        (episode(1, calls("abcdef", failing=True) + ANSWER), True),
        (episode(1, calls("aaaa") + ANSWER), True),
        (episode(0, calls("aaaa"), stop_reason=StopReason.TURN_LIMIT), True),
        (episode(0, calls("abcd"), stop_reason=StopReason.TURN_LIMIT), False),
        (episode(0, ANSWER), True),
    ],
)
def test_filters(played, dropped):
    assert is_uninformative(played) == dropped
    assert len(advantages([played, episode(1, ANSWER)], filter_episodes=True)) == 2 - dropped


def test_groups_without_signal_are_refilled(recipes, tmp_path):
    keys = recipes["grpo"] | chatter(constant_below=5) | {"max_steps": 3, "num_generations": 6}
    run(keys | {"output_dir": tmp_path / "plain"})
    run(keys | {"output_dir": tmp_path / "refilled", "max_refills": 8})
    assert min(column(tmp_path / "plain", "groups_with_signal")) < 1
    assert column(tmp_path / "refilled", "groups_with_signal") == [1, 1, 1]
    played = [(row["step"], row["task_id"], row["sample"]) for row in read_episodes(tmp_path / "refilled")]
    assert len(set(played)) == len(played) > 3 * 2 * 6


def test_a_batch_is_reused_and_never_saved_half_way(recipes, tmp_path):
    reusing = {"num_iterations": 2, "max_steps": 4, "save_steps": 1, "save_total_limit": 9}
    run(recipes["grpo"] | reusing | {"output_dir": tmp_path})
    assert len(column(tmp_path, "loss")) == 4 and len(column(tmp_path, "reward")) == 2
    assert sorted(folder.name for folder in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    for name in ("rewards/length", "turns", "tool_errors", "stop/finished", "entropy", "sampler_kl", "tokens_saved"):
        assert column(tmp_path, name)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"constant_below": 8}, "for 4 steps every episode .* same reward"), ({"outages_below": 8}, "The judge is down")],
)
def test_a_run_that_cannot_learn_stops_with_the_cause(recipes, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        run(
            recipes["grpo"]
            | chatter(**options)
            | {"output_dir": tmp_path, "max_steps": 9, "max_steps_without_signal": 4}
        )


def test_a_server_with_another_model_is_caught(recipes, serve, talker, tmp_path):
    other = changed_model(talker, tmp_path / "other", lambda weights: weights["lm_head.weight"].neg_())
    with serve(other) as engine, pytest.raises(UserError, match="step 1: the sampler has drifted"):
        run(recipes["grpo"] | {"engine": engine | {"model": other}, "output_dir": tmp_path / "run"})


@pytest.mark.parametrize(("overlap", "staleness"), [(True, [0, 1, 1]), (False, [0, 0, 0])])
def test_overlapped_rollouts_are_at_most_one_step_stale(recipes, serve, talker, tmp_path, overlap, staleness):
    with serve(talker) as engine:
        run(recipes["grpo"] | {"engine": engine, "overlap": overlap, "max_steps": 3, "output_dir": tmp_path})
    assert column(tmp_path, "staleness") == staleness
    assert [gap > 1e-4 for gap in column(tmp_path, "sampler_logprob_gap")] == [bool(steps) for steps in staleness]
    assert not list(tmp_path.glob("sampler-adapters/tooltune-*"))
