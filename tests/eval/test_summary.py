import pytest

from tooltune.data.trajectory import Message, Tool, ToolCall, Trajectory
from tooltune.eval.summary import summarize
from tooltune.rollout.environment import Score
from tooltune.rollout.episode import Episode, StopReason

ADD = Tool("add", parameters={"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]})
ANSWER = [Message("assistant", "It is 4.")]
MALFORMED = [Message("assistant", "<call>{"), Message("tool", "Not JSON.", is_error=True)]


def called(name="add", **arguments):
    return [Message("assistant", tool_calls=(ToolCall(name, arguments),)), Message("tool", "result", name=name)]


def episode(task="t", success=False, played=ANSWER, stop=StopReason.FINISHED, **more):
    score = None if success is None else Score.of("answer", success)
    outage = "The judge is down." if success is None else None
    return Episode(task, 0, Trajectory([Message("user", "Add."), *played], [ADD]), stop, score, outage, **more)


@pytest.mark.parametrize(
    ("played", "stop", "kind"),
    [
        (MALFORMED * 3, "turn_limit", "malformed_call"),
        (called("sum", a=1) + ANSWER, "finished", "unknown_tool"),
        (called(a=1, invented=2) + ANSWER, "finished", "wrong_arguments"),
        (called(a="one") + ANSWER, "finished", "wrong_arguments"),
        (called(a=1) * 3, "turn_limit", "loop"),
        ([Message("assistant", "and again " * 200)], "truncated", "loop"),
        (called(a=1) + called(a=2) + called(a=3), "turn_limit", "limit_reached"),
        (ANSWER, "truncated", "limit_reached"),
        ([], "context_limit", "limit_reached"),
        (ANSWER, "finished", "wrong_answer"),
        (MALFORMED + called("sum") + called(a=1) + ANSWER, "finished", "wrong_answer"),
    ],
)
def test_a_failure_has_the_one_kind_that_the_model_did_not_recover_from(played, stop, kind):
    assert summarize([episode(played=played, stop=StopReason(stop))]).failures == {kind: 1}


def test_outages_are_counted_apart_and_never_as_wrong():
    summary = summarize(
        [episode("a", True, seconds=2), episode("b", False, seconds=4), episode("c", None), episode("d", None)]
    )
    assert (summary.total, summary.correct, summary.outages, summary.accuracy) == (4, 1, 2, 0.5)
    assert summary.failures == {"wrong_answer": 1}
    assert summary.bounds == (0.25, 0.75)
    assert summary.means["seconds"] == 3


def test_tasks_weigh_the_same_however_many_attempts_were_graded():
    episodes = [episode("a", True), *(episode("b", success) for success in (True, False, False))]
    summary = summarize(episodes)
    assert summary.accuracy == pytest.approx(2 / 3)
    assert summary.pass_at_k == pytest.approx({1: 2 / 3, 2: 2 / 3, 3: 1})
    assert summary.pass_all_k == pytest.approx({1: 2 / 3, 2: 0, 3: 0})
    assert summarize(one.to_row() for one in episodes) == summary


@pytest.mark.parametrize("episodes", [[], [episode(success=None)]])
def test_nothing_graded_is_no_score_rather_than_zero(episodes):
    assert summarize(episodes).accuracy is None
