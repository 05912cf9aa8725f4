from dataclasses import replace

import pytest

from support.agents import MALFORMED, TASK, Archive, assert_trained_once_as_sampled, call, play, settings
from tooltune.data.errors import UserError
from tooltune.data.trajectory import Message

LOOKS = [call("look", page=page) for page in range(8)]
AT_LIMIT = [{"name": "summary", "options": {"only_at_limit": True}}]


def test_the_turn_limit_asks_for_a_final_answer():
    episode, engine = play([*LOOKS[:2], r"\boxed{42}"], max_turns=2, output_processors=AT_LIMIT)
    assert (episode.stop_reason, episode.score.success) == ("turn_limit", True)
    assert "no room for more work" in engine.shown(2)
    assert engine.shown(2).count(TASK.prompt) == 2
    assert_trained_once_as_sampled(episode, engine)


def test_only_at_limit_leaves_a_finished_episode_alone():
    assert play(["42"], output_processors=AT_LIMIT)[0].turns == 1


def test_the_context_limit_hides_the_newest_work_to_make_room_for_an_answer():
    limit = len(play([*LOOKS[:3], "42"], environment=Archive(padding=100))[1].requests[3][0])
    turns = [*LOOKS[:3], r"\boxed{42}"]
    episode, engine = play(turns, environment=Archive(padding=100), max_length=limit, output_processors=AT_LIMIT)
    assert (episode.stop_reason, episode.score.success) == ("context_limit", True)
    assert ["<page 1>" in engine.shown(3), "<page 2>" in engine.shown(3)] == [True, False]
    assert sum(message.role == "tool" for message in episode.trajectory.messages) == 3
    assert_trained_once_as_sampled(episode, engine)


def test_a_final_answer_that_runs_out_of_room_is_asked_for_again_with_more():
    agent = {"environment": Archive(padding=100), "max_turns": 2, "output_processors": AT_LIMIT}
    limit = len(play([*LOOKS[:2], "42"], **agent)[1].requests[2][0]) + 3
    episode, engine = play([*LOOKS[:2], r"\boxed{42}", r"\boxed{42}"], max_length=limit, **agent)
    assert episode.score.success
    assert assert_trained_once_as_sampled(episode, engine) == [False, False, True, False]


def test_a_task_that_never_fits_is_scored_as_unanswered():
    episode, _ = play([], max_length=10, output_processors=["summary", "boxed_answer"])
    assert (episode.stop_reason, episode.score.reward, episode.segments) == ("context_limit", 0, [])


def test_a_call_in_place_of_the_final_answer_is_rolled_back():
    episode, _ = play([*LOOKS[:2], r"\boxed{42}"], max_turns=1, rollback=True, output_processors=AT_LIMIT)
    assert (episode.score.success, episode.rollback_count) == (True, 1)


def test_a_final_answer_follows_the_rollback_limit_without_crediting_the_withdrawn_turns():
    turns = [MALFORMED, MALFORMED, r"\boxed{42}"]
    episode, engine = play(turns, rollback={"max_consecutive_rollbacks": 2}, output_processors=AT_LIMIT)
    assert [message.role for message in episode.trajectory.messages] == ["user", "assistant"]
    assert assert_trained_once_as_sampled(episode, engine) == [True, True, False]


def test_a_failed_attempt_is_retried_with_the_summaries_of_all_failures():
    turns = [LOOKS[0], "Page 0 is empty.", "No idea.", "Still none.", "I forgot the box.", LOOKS[1], r"\boxed{42}"]
    episode, engine = play(
        turns, max_turns=1, max_attempts=3, output_processors=["summary", "boxed_answer", "failure_summary"]
    )
    request = episode.trajectory.messages[0].content
    assert request.startswith(TASK.prompt)
    assert "[Attempt 1]\nPage 0 is empty.\n[Attempt 2]\nI forgot the box." in request
    assert "<page 0>" not in engine.shown(-1)
    assert episode.score.success
    sides = episode.to_row()["side_conversations"]
    assert [(side["kind"], side["stop_reason"]) for side in sides] == [
        ("attempt", "turn_limit"),
        ("attempt", "finished"),
    ]
    assert_trained_once_as_sampled(episode, engine)
    assert len(set(engine.seeds)) == len(turns)


def test_only_the_last_attempt_falls_back_on_an_earlier_box():
    guess = "Perhaps \\boxed{%d}.\n" + LOOKS[0]
    episode, _ = play(
        [guess % 41, r"\boxed{?}", guess % 42, "Done."], max_attempts=2, output_processors=["boxed_answer"]
    )
    assert episode.trajectory.metadata["final_answer"] == "42"


def test_a_box_in_the_task_or_in_a_result_is_no_answer():
    task = replace(TASK, prompt=[Message("user", "1?"), Message("assistant", r"\boxed{42}"), Message("user", "2?")])
    episode, _ = play([call("echo", text=r"\boxed{42}"), "42"], task=task, output_processors=["boxed_answer"])
    assert (episode.trajectory.metadata["final_answer"], episode.score.success, episode.turns) == ("", False, 2)


def test_a_model_extracts_the_answer_only_where_no_box_was_found():
    both = ["boxed_answer", "llm_answer"]
    episode, engine = play(["It is forty-two.", r"\boxed{42}"], output_processors=both)
    assert episode.score.success
    assert "<report>\nIt is forty-two." in engine.shown(1)
    assert [side["kind"] for side in episode.to_row()["side_conversations"]] == ["llm_answer"]
    assert play([r"\boxed{42}"], output_processors=both)[0].score.success


def test_attachments_and_hints_reach_the_first_message():
    files = {"a.csv": "\ufeffname,code\r\ndoor,42\r\n".encode(), "b.png": b"\x89PNG\0", "c.txt": b"y" * 99}
    processors = [{"name": "file_content", "options": {"max_chars": 30}}, "hints"]
    episode, _ = play(["Mind the units.", "42"], task=replace(TASK, files=files), input_processors=processors)
    request = episode.trajectory.messages[0].content
    assert '<attachment name="a.csv">\nname,code\ndoor,42\n' in request
    assert "5 bytes that are not UTF-8 text" in request
    assert "y" * 30 + "\n[Cut at 30 of 99 characters.]" in request
    assert request.endswith("Mind the units.")


def test_a_tasks_spacing_is_kept_when_nothing_is_added():
    assert play(["42"], task=replace(TASK, prompt="  def f():\n"))[0].trajectory.messages[0].content == "  def f():\n"


def test_prompts_are_components_that_can_be_replaced_reordered_and_included(tmp_path):
    file = tmp_path / "prompts.yaml"
    text = """
system:
  components: [role, empty]
  role: "You serve {{ variables.team }}. {% include 'rule' %}"
  rule: Be brief.
  empty: "{% if files %}Files!{% endif %}"
first_message:
  components: [greeting, request]
  greeting: |
    Hello.
"""
    file.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    task = replace(TASK, prompt=[Message("system", "The policy."), Message("user", "Go.")])
    episode, _ = play(["42"], task=task, prompts=str(file), variables={"team": "sales"})
    contents = [message.content for message in episode.trajectory.messages]
    assert contents == ["You serve sales. Be brief.\n\nThe policy.", "Hello.\n\nGo.", "42"]


def test_a_conversation_that_is_taken_up_again_gets_its_system_prompt_once():
    first, _ = play(["Hello."], prompts={"system": "Be brief."})
    task = replace(TASK, prompt=[*first.trajectory.messages, Message("user", "Go on.")])
    assert play(["42"], task=task, prompts={"system": "Be brief."})[0].trajectory.messages[0].content == "Be brief."


def test_tasks_results_and_replies_are_never_evaluated_as_templates():
    trap = "{{ 6 * 7 }}{% include 'x' %}"
    task = replace(TASK, prompt=trap, files={"f.txt": trap.encode()})
    turns = [trap, call(trap), call("echo", text=trap), trap, trap, trap]
    _, engine = play(
        turns,
        task=task,
        rollback=True,
        system_prompt=trap,
        input_processors=["file_content", "hints"],
        output_processors=["summary", "llm_answer"],
    )
    assert [engine.shown(request).count(trap) for request in range(6)] == [1, 4, 5, 6, 8, 2]


def test_a_template_cannot_reach_python():
    with pytest.raises(UserError, match=r"'system' cannot be rendered\. SecurityError"):
        play([], prompts={"system": "{{ task.__class__.__mro__ }}"})


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"prompts": {"sumary": "x"}}, "Did you mean 'summary'"),
        ({"prompts": {"system": "{{ taks }}"}}, "Did you mean 'task'"),
        ({"prompts": {"system": "{% if %}"}}, "system.text, line 1"),
        ({"prompts": {"system": "{{ task | shout }}"}}, "No filter named 'shout'"),
        ({"prompts": {"summary": {"components": ["closng"]}}}, "Did you mean 'closing'"),
        ({"prompts": "missing.yaml"}, "cannot read missing.yaml"),
        ({"input_processors": ["summary"]}, "belongs in output_processors"),
        ({"input_processors": ["first_message", "hints"]}, "after `file_content` and `hints`"),
        ({"input_processors": ["hints"], "prompts": {"first_message": "{{ task }}"}}, "never uses `hints`"),
        ({"output_processors": ["failure_summary"]}, "max_attempts"),
    ],
)
def test_mistakes_are_found_when_the_recipe_is_read(agent, message):
    with pytest.raises(UserError, match=message):
        settings(**agent)


def test_a_misspelt_processor_or_option_gets_the_nearest_one():
    with pytest.raises(UserError, match="Did you mean 'summary'"):
        play([], output_processors=["summery"])
    with pytest.raises(UserError, match="Did you mean 'only_at_limit'"):
        play([], output_processors=[{"name": "summary", "options": {"only_at_limits": True}}])


def test_a_summary_that_is_cut_off_is_no_example_to_imitate():
    episode, _ = play(["Done.", "\\boxed{42}" + " the tool" * 50], max_tokens=20, output_processors=["summary"])
    turns = [message.train for message in episode.trajectory.messages if message.role == "assistant"]
    assert turns == [True, False]
