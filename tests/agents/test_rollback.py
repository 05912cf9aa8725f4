import json

import pytest

from support.agents import MALFORMED, Archive, assert_trained_once_as_sampled, call, chat_format, play
from support.commands import run_command
from tooltune.data.openai_format import from_row
from tooltune.data.pairs import compared_sides
from tooltune.rollout.agents.pairs import rollback_pairs
from tooltune.rollout.loop import Observer

LOOK = call("look", page=1)
BAD_TURNS = [
    ("malformed", MALFORMED),
    ("malformed", call("lok", page=1)),
    ("truncated", "x" * 500),
    ("refusal", "I’M UNABLE TO find that."),
    ("duplicate", LOOK),
]


@pytest.mark.parametrize(("reason", "bad"), BAD_TURNS, ids=range(len(BAD_TURNS)))
def test_a_bad_turn_leaves_the_history_and_gets_a_segment_of_its_own(reason, bad):
    archive = Archive()
    episode, engine = play([LOOK, bad, call("look", page=2), "42"], environment=archive, rollback=True, max_turns=3)
    clean, _ = play([LOOK, call("look", page=2), "42"])
    assert episode.trajectory.messages == clean.trajectory.messages
    assert (archive.looked, episode.score.success) == ([1, 2], True)
    assert assert_trained_once_as_sampled(episode, engine) == [False, True, False, False]
    (rollback,) = episode.to_row()["rollbacks"]
    assert (rollback["position"], rollback["reason"]) == (3, reason)
    assert ["discarded" in engine.shown(request) for request in range(4)] == [False, False, True, False]


def test_feedback_accumulates_and_never_makes_two_user_messages():
    _, engine = play([MALFORMED, "I cannot continue.", "42"], rollback=True)
    assert "1. Call 0" in engine.shown(2)
    assert "2. It gave up" in engine.shown(2)
    assert engine.shown(2).count("<|im_start|>user") == 1


def test_five_failures_in_a_row_stop_the_episode():
    episode, engine = play([LOOK, *[MALFORMED] * 5], rollback=True)
    assert (episode.stop_reason, episode.turns, episode.score.reward) == ("rollback_limit", 1, 0)
    assert assert_trained_once_as_sampled(episode, engine) == [False] + [True] * 5


def test_three_duplicates_in_a_row_stop_the_episode_and_none_runs():
    archive = Archive()
    episode, _ = play([LOOK] * 4, environment=archive, rollback=True)
    assert (episode.stop_reason, archive.looked) == ("rollback_limit", [1])


def test_a_good_turn_resets_the_counts():
    turns = [LOOK, *[MALFORMED] * 4, LOOK, LOOK, call("look", page=2), *[MALFORMED] * 4, LOOK, LOOK, "42"]
    episode, _ = play(turns, rollback=True)
    assert (episode.stop_reason, episode.rollback_count) == ("finished", 12)


def test_a_call_may_be_repeated_for_a_repeatable_tool_or_a_new_request():
    assert play([LOOK, LOOK, "42"], rollback={"repeatable_tools": ["look"]})[0].rollback_count == 0
    asked_again = Archive(replies=["Check again."])
    assert play([LOOK, "41", LOOK, "42"], environment=asked_again, rollback=True)[0].rollback_count == 0


def test_a_turn_cut_by_the_end_of_the_context_is_the_context_limit():
    opening = len(play(["42"])[1].requests[0][0])
    episode, _ = play(["x" * 50], rollback=True, max_length=opening + 10)
    assert (episode.stop_reason, [segment.rolled_back for segment in episode.segments]) == ("context_limit", [True])


def test_an_observer_is_told_that_the_streamed_text_is_withdrawn():
    class Screen(Observer):
        text = ""

        def on_text(self, text):
            self.text += text

        def on_rollback(self, rollback):
            self.text += f"[{rollback.reason}]"

    screen = Screen()
    play(["I'm unable to.", "42"], rollback=True, observer=screen)
    assert screen.text == "I'm unable to.[refusal]42"


def test_withdrawn_turns_become_the_rejected_sides_of_pairs():
    episode, _ = play([LOOK, MALFORMED, MALFORMED, "x" * 500, LOOK, call("look", page=2), "42"], rollback=True)
    row = json.loads(json.dumps(episode.to_row()))
    assert from_row(row).messages == episode.trajectory.messages

    def trained(side):
        (segment,) = chat_format().segments(side)
        return chat_format().decode(segment.ids[segment.trained_positions].tolist())

    pairs = [tuple(map(trained, compared_sides(pair))) for pair in rollback_pairs(row)]
    assert pairs == [(call("look", page=2), MALFORMED), (call("look", page=2), LOOK)]


def test_a_wrong_answer_is_not_preferred_to_a_refusal():
    episode, _ = play(["I'm unable to.", "41"], rollback=True)
    assert list(rollback_pairs(episode.to_row())) == []


def test_the_pairs_command_saves_rollbacks_as_dpo_data(tmp_path):
    episode, _ = play([MALFORMED, LOOK, "42"], rollback=True)
    (tmp_path / "episodes.jsonl").write_text(json.dumps(episode.to_row()))
    run_command("data", "pairs", tmp_path / "episodes.jsonl", "--rollbacks", "-o", tmp_path / "pairs.jsonl")
    pair = json.loads((tmp_path / "pairs.jsonl").read_text())
    assert pair["rejected"][-1]["content"] == MALFORMED
    assert pair["chosen"][-1]["tool_calls"][0]["function"]["name"] == "look"
