from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from support.agents import (
    MALFORMED,
    Archive,
    ScriptedEngine,
    assert_trained_once_as_sampled,
    call,
    chat_format,
    play,
    settings,
)
from tooltune.data.segment import distinct_tokens
from tooltune.data.tokens import Encoder
from tooltune.data.trajectory import Message, ToolCall, Trajectory
from tooltune.rollout.agents.window import ContextSettings
from tooltune.rollout.token_policy import TokenDialogue

OMITTED = ContextSettings().omitted_text


def looks(count):
    return [call("look", page=page) for page in range(count)]


def test_the_plain_loop_gives_one_segment_and_leaves_the_task_as_it_is():
    episode, engine = play([*looks(2), MALFORMED, "42"])
    assert len(episode.segments) == 1
    assert_trained_once_as_sampled(episode, engine)
    assert episode.trajectory.messages[0] == Message("user", "What is the code?")
    assert (episode.turns, episode.malformed_calls, episode.stop_reason) == (4, 1, "finished")
    assert episode.score.success
    assert "final_answer" not in episode.trajectory.metadata


def test_the_model_sees_the_last_results_and_the_record_keeps_them_all():
    episode, engine = play([*looks(4), "42"], context={"keep_tool_results": 2})
    assert [f"<page {page}>" in engine.shown(-1) for page in range(4)] == [False, False, True, True]
    assert engine.shown(-1).count(OMITTED) == 2
    assert [m.content for m in episode.trajectory.messages if m.role == "tool"] == [f"<page {n}>" for n in range(4)]


def test_no_result_is_omitted_before_the_model_has_seen_it():
    calls = "".join(f'<call id="{n}">\n{{"name": "look", "args": {{"page": {n}}}}}\n</call>\n' for n in range(3))
    _, engine = play(
        [f"<tool_call>\n{calls}</tool_call>", call("look", page=9), "42"], context={"keep_tool_results": 1}
    )
    assert OMITTED not in engine.shown(1)
    assert engine.shown(2).count(OMITTED) == 3


def test_a_users_words_are_never_omitted_or_cut():
    turns = [*looks(1), "Which?", *looks(3)[1:], "42"]
    policy = {"keep_tool_results": 1, "max_result_chars": 3}
    _, engine = play(turns, environment=Archive(replies=["The door code."]), context=policy)
    assert "The door code." in engine.shown(-1)
    assert "<pa" + ContextSettings().cut_text in engine.shown(-1)


def test_sampled_ids_outlive_a_rewritten_context():
    chat = chat_format()
    spelt_out = [chat.tokenizer.encode(letter)[0] for letter in call("look", page=0)]
    assert spelt_out != chat.tokenizer.encode(call("look", page=0))
    _, engine = play([spelt_out, *looks(4)[1:], "42"], context={"keep_tool_results": 1})
    first = engine.requests[0][0] + engine.requests[0][1]
    assert engine.requests[-1][0][: len(first)] == first


@pytest.fixture
def tokenised(monkeypatch):
    """Counts the characters that reach the tokenizer."""
    counts, encode = [], Encoder.encode

    def counting(self, texts, **options):
        counts.append(sum(map(len, texts)))
        return encode(self, texts, **options)

    monkeypatch.setattr(Encoder, "encode", counting)
    return counts


def test_300_calls_with_five_results_kept_train_every_token_once_as_sampled(tokenised):
    archive = Archive(padding=40)
    episode, engine = play([*looks(300), "42"], environment=archive, max_turns=301, context={"keep_tool_results": 5})
    assert (archive.looked, episode.stop_reason, episode.score.success) == (list(range(300)), "finished", True)
    assert not any(assert_trained_once_as_sampled(episode, engine))
    assert engine.shown(-1).count(OMITTED) == 295
    # A result is tokenised in each of the five turns that show it, and its stand-in once.
    whole = chat_format().tokenizer.decode(chat_format().prompt(episode.trajectory))
    assert sum(tokenised[:-1]) < 7 * len(whole)
    assert distinct_tokens(episode.segments) < 7 * len(chat_format().prompt(episode.trajectory))


def test_a_256k_token_context_is_tokenised_once(tokenised):
    episode, engine = play([*looks(64), "42"], environment=Archive(padding=1400), max_turns=65)
    (segment,) = episode.segments
    assert len(segment) > 262_144
    assert sum(tokenised) <= len(engine.shown(-1))


TURNS = st.lists(st.sampled_from(["look", "look", "malformed", "long", "again", "refuse", "ask"]), max_size=9)


@hypothesis_settings(derandomize=True, deadline=None, max_examples=40)
@given(kinds=TURNS, keep=st.sampled_from([None, 1, 2]), rollback=st.booleans())
def test_every_prompt_is_the_templates_render_of_the_view(kinds, keep, rollback):
    texts = {"malformed": MALFORMED, "again": call("look", page=0), "refuse": "I'm unable to.", "ask": "Which?"}
    texts["long"] = "x" * 200 if rollback else "Which?"
    turns = [texts.get(kind) or call("look", page=page) for page, kind in enumerate(kinds)]
    engine, views, reply = ScriptedEngine([*turns, "42"]), [], TokenDialogue.reply

    async def watched(self, view, on_text=None):
        views.append(replace(view, messages=list(view.messages)))
        return await reply(self, view, on_text)

    questions = sum(turn == "Which?" or (turn == texts["refuse"] and not rollback) for turn in turns)
    limits = {"max_consecutive_rollbacks": 20, "max_duplicate_rollbacks": 20}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TokenDialogue, "reply", watched)
        episode, _ = play(
            engine,
            environment=Archive(replies=["This one."] * questions),
            max_tokens=100,
            context={"keep_tool_results": keep},
            rollback=rollback and limits,
        )
    assert [prompt for prompt, _ in engine.requests] == [chat_format().prompt(view) for view in views]
    assert sum(assert_trained_once_as_sampled(episode, engine)) == episode.rollback_count


@pytest.mark.parametrize("policy", [{}, {"keep_tool_results": 2}, {"keep_tool_results": 1, "max_result_chars": 9}])
def test_sft_on_an_episode_trains_the_contexts_that_the_episode_had(policy):
    episode, _ = play([*looks(5), "42"], environment=Archive(padding=5), context=policy)
    views = settings(context=policy).training_views(episode.trajectory)
    from_data = [segment for view in views for segment in chat_format().segments(view)]
    assert [(s.ids.tolist(), s.weights.tolist()) for s in from_data] == [
        (s.ids.tolist(), s.weights.tolist()) for s in episode.segments
    ]


def test_training_views_leave_untrained_turns_untrained():
    messages = [Message("user", "Go.")]
    for page in range(4):
        turn = Message("assistant", str(page), tool_calls=(ToolCall("look", {"page": page}),), train=page != 2)
        messages += [turn, Message("tool", "text")]
    views = settings(context={"keep_tool_results": 1}).training_views(Trajectory(messages))
    trained = [[m.content for m in view.messages if m.role == "assistant" and m.train] for view in views]
    assert trained == [["0", "1"], ["3"]]
