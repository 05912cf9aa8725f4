import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from support.conversations import WEATHER, call, chat_format, episode, trained_texts, write_jsonl
from tooltune.data import templating
from tooltune.data.chat_format import ChatFormat
from tooltune.data.dataset import DatasetSettings, prepare
from tooltune.data.dialects import load_dialect
from tooltune.data.errors import UserError
from tooltune.data.openai_format import from_row, pair_to_row, to_row
from tooltune.data.pairs import make_pairs
from tooltune.data.settings import validate
from tooltune.data.trajectory import Message, PreferencePair, Trajectory


@pytest.fixture
def prepared(tmp_path):
    def run(rows, *, pairs=False, max_length=None, seed=0, chat=None, transform=None, **settings):
        sources = write_jsonl(tmp_path / "rows.jsonl", rows) if rows else settings.pop("sources")
        given = validate(DatasetSettings, {"sources": sources, **settings}, "recipe")
        options = {"pairs": pairs, "max_length": max_length, "tools": None, "seed": seed, "transform": transform}
        return prepare(given, chat or chat_format(), transform_key=str(bool(transform)), **options)

    return run


def trained(side):
    return trained_texts(chat_format(), side)


def text(example):
    return chat_format().tokenizer.decode(example[0][0].ids)


def length(trajectory):
    return len(chat_format().segments(trajectory)[0])


@pytest.mark.parametrize("given", ["a.jsonl", ["a.jsonl"], {"path": "a.jsonl"}, {"sources": [{"path": "a.jsonl"}]}])
def test_a_data_set_can_be_named_briefly(given):
    assert [source.path for source in validate(DatasetSettings, given, "recipe").sources] == ["a.jsonl"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"min_rewards": 1}, "min_reward"), ({"validation": 1.5}, "share"), ({"drop": ["loops"]}, "looping_text")],
)
def test_bad_settings_are_explained(given, cause):
    with pytest.raises(UserError, match=cause):
        validate(DatasetSettings, {"path": "a.jsonl", **given}, "recipe")


def test_examples_are_the_segments_of_the_rows(prepared):
    rows = [episode("Oslo"), episode("Rio de Janeiro"), episode("Rome")]
    data = prepared(rows)
    for row, ((stored,),) in zip(rows, data.train, strict=True):
        (expected,) = chat_format().segments(row)
        assert (stored.ids.tolist(), stored.weights.tolist()) == (expected.ids.tolist(), expected.weights.tolist())
    assert (len(data.validation), data.longest, data.counts["rows"]) == (0, length(rows[1]), 3)


def test_the_cache_serves_a_second_run_and_notices_every_change(prepared, monkeypatch):
    real, calls = ChatFormat.segments, []
    monkeypatch.setattr(ChatFormat, "segments", lambda *given: calls.append(1) or real(*given))
    first = prepared([episode("Oslo")])
    assert prepared([episode("Oslo")]).fingerprint == first.fingerprint and len(calls) == 1
    changed = [
        prepared([episode("Rome")]),
        prepared([episode("Oslo")], system="Hi"),
        prepared([episode("Oslo")], chat=chat_format("native")),
        prepared([episode("Oslo")], transform=lambda whole: [whole, whole]),
    ]
    assert len({data.fingerprint for data in [first, *changed]}) == 5 and len(changed[-1].train[0][0]) == 2


def test_callers_at_once_build_the_cache_once(prepared, tmp_path, monkeypatch):
    real, calls = ChatFormat.segments, []
    monkeypatch.setattr(ChatFormat, "segments", lambda *given: calls.append(1) or real(*given))
    path = write_jsonl(tmp_path / "many.jsonl", [episode(str(city)) for city in range(20)])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: prepared(None, sources=path), range(4)))
    assert [len(data.train) for data in results] == [20] * 4 and len(calls) == 20


def test_memory_does_not_grow_with_the_file(prepared, tmp_path):
    def peak(rows):
        path = write_jsonl(tmp_path / f"{rows}.jsonl", [episode(metadata={"log": "x" * 300_000}) for n in range(rows)])
        tracemalloc.start()
        prepared(None, sources=path)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(2)
    assert peak(40)[0] < 1.5 * peak(10)[0]


def test_a_bad_row_stops_training_unless_it_is_skipped_and_counted(prepared):
    rows = [episode(), {"messages": "?"}, episode("Rome")]
    with pytest.raises(UserError, match=r"(?s)rows\.jsonl, row 2: .*skip_bad_rows"):
        prepared(rows)
    counts = prepared(rows, skip_bad_rows=True).counts
    assert (counts["rows"], counts["skipped"], counts["train"]) == (3, 1, 2)


def test_a_limit_shorter_than_the_system_prompt_is_an_error(prepared):
    with pytest.raises(UserError, match=r"Nothing is left.*1 filtered too long.*max_length"):
        prepared([episode()], max_length=20)


def test_a_limit_inside_a_turn_keeps_whole_turns_and_counts_the_rest(prepared):
    data = prepared([episode()], max_length=length(episode()) - 1)
    assert trained(data.train[0][0]) == trained(chat_format().segments(episode()))[:1]
    assert (data.counts["cut_rows"], data.counts["cut_turns"]) == (1, 1)
    assert prepared([episode()], max_length=length(episode())).counts["cut_turns"] == 0


def test_a_pair_with_one_side_too_long_is_left_out_and_counted(prepared):
    rows = [pair_to_row(PreferencePair(episode(), episode(answer=answer))) for answer in ("No.", "No. " * 200)]
    data = prepared(rows, pairs=True, max_length=length(episode()) + 5)
    assert (len(data.train), data.counts["filtered_too_long"]) == (1, 1)
    assert list(map(trained, data.train[0])) == [["It rains.<|im_end|>"], ["No.<|im_end|>"]]


def test_rejected_response_replaces_all_after_the_last_question(prepared):
    whole = episode(result="RESULT")
    whole.messages[:0] = [Message("user", "Hi"), Message("assistant", "Hello")]
    chosen, rejected = prepared([to_row(whole) | {"rejected_response": "No idea."}], pairs=True).train[0]
    assert trained(chosen) == trained(chat_format().segments(episode()))
    assert trained(rejected) == ["No idea.<|im_end|>"] and "RESULT" not in text((rejected,))


def test_dpo_refuses_plain_trajectories_and_equal_sides(prepared):
    with pytest.raises(UserError, match="data pairs"):
        prepared([episode()], pairs=True)
    with pytest.raises(UserError, match="nothing to compare"):
        prepared([pair_to_row(PreferencePair(episode(), episode()))], pairs=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("with_ids", [False, True])
def test_duplicates_never_straddle_the_validation_split(prepared, seed, with_ids):
    rows = [episode(f"c{n % 10}", task_id=str(n) if with_ids else None) for n in range(30)]
    data = prepared(rows, validation=0.2, seed=seed, system="Be brief.")
    held_out = list(map(text, data.validation))
    assert held_out and not set(held_out) & set(map(text, data.train))
    assert len(data.train) + len(held_out) == 30
    assert [text((chat_format().segments(row),)) for row in data.validation_trajectories()] == held_out


def test_attempts_at_a_task_are_held_out_together(prepared):
    rows = [episode(answer=str(n), task_id=str(n % 5)) for n in range(20)]
    assert len({row.task_id for row in prepared(rows, validation=0.2).validation_trajectories()}) == 1


def test_a_validation_file_loses_the_rows_that_are_trained(prepared, tmp_path):
    data = prepared([episode()], validation=write_jsonl(tmp_path / "held.jsonl", [episode(), episode("Rome")]))
    assert data.validation_trajectories() == [episode("Rome")] and data.counts["validation_rows_also_in_train"] == 1


def test_sources_are_mixed_by_weight(prepared, tmp_path):
    small = write_jsonl(tmp_path / "a.jsonl", [{"talk": to_row(episode("Rome"))["messages"]}])
    large = write_jsonl(tmp_path / "b.jsonl", [episode(f"Oslo {n}") for n in range(8)])
    sources = [{"path": small, "weight": 3, "columns": {"messages": "talk"}}, {"path": large, "weight": 0.25}]
    assert ["Rome" in text(example) for example in prepared(None, sources=sources).train] == [True] * 3 + [False] * 2


def test_an_empty_source_is_an_error_even_in_a_mix(prepared, tmp_path):
    sources = [write_jsonl(tmp_path / "a.jsonl", [episode()]), write_jsonl(tmp_path / "empty.jsonl", [])]
    with pytest.raises(UserError, match=r"empty\.jsonl holds no rows"):
        prepared(None, sources=sources)


def test_filters_count_what_they_drop(prepared):
    rewards = {"a": 1.0, "b": 0.0, "c": None}
    rows = [episode(city, reward=reward) for city, reward in rewards.items()] + [episode("a", reward=1.0)]
    rows.append(replace(episode("d", reward=1.0), tools=[replace(WEATHER, name="other")]))
    counts = prepared(rows, min_reward=0.5, drop=["duplicate", "unknown_tool"]).counts
    reasons = ["filtered_low_reward", "filtered_no_reward", "filtered_duplicate", "filtered_unknown_tool"]
    assert [counts[name] for name in ["rows", "train", "filtered", *reasons]] == [5, 1, 4, 1, 1, 1, 1]


def played(city, **outcome):
    return to_row(episode(city, task_id="t")) | {"stop_reason": "finished", "rewards": {}, "reward": 1.0} | outcome


def test_a_runs_failed_and_held_out_episodes_are_not_learnt(prepared, tmp_path):
    held_out = played("Bern", success=True, split="test")
    rows = [played("Rome", success=True), played("Riga", success=False, reward=0.0), held_out]
    rows.append(played("Graz", success=None, reward=None, stop_reason="outage"))
    data = prepared(rows)
    assert ["Rome" in text(example) for example in data.train] == [True]
    assert [data.counts[f"filtered_{reason}"] for reason in ("failed", "held_out", "cut_short")] == [1, 1, 1]
    assert len(prepared(rows, keep_failed=True).train) == 3
    assert len(prepared(rows, validation=write_jsonl(tmp_path / "test.jsonl", [held_out])).validation) == 1
    (pair,) = make_pairs(map(from_row, rows))
    assert "Rome" in pair.chosen.messages[0].content


def test_the_day_changes_neither_the_split_nor_the_fingerprint(prepared, tmp_path, monkeypatch):
    def on_day(day):
        monkeypatch.setenv("TOOLTUNE_CACHE", str(tmp_path / f"machine-{day}"))
        monkeypatch.setattr(templating, "datetime", SimpleNamespace(now=lambda: datetime(2030, 1, day)))
        chat = ChatFormat(chat_format().tokenizer, load_dialect("mirothinker"))
        data = prepared([episode(f"City {number}") for number in range(12)], chat=chat, validation=0.3)
        assert f"2030-01-0{day}" in text(data.train[0])
        return data.fingerprint, data.validation_trajectories()

    assert on_day(1) == on_day(2)


def test_faulty_turns_can_be_left_untrained(prepared):
    broken = [Message("assistant", "<tool_call>{"), Message("tool", "Not JSON.", is_error=True)]
    row = Trajectory([Message("user", "Go"), *broken, call(city=7), Message("tool", ""), call()], [WEATHER])
    assert len(trained(prepared([row]).train[0][0])) == 2
    data = prepared([row], untrained_turns=["malformed_call", "invalid_arguments"])
    assert ["Oslo" in turn for turn in trained(data.train[0][0])] == [True] and data.counts["untrained_turns"] == 2


def test_a_rows_own_system_prompt_is_kept_unless_replaced(prepared):
    rows = [episode(), replace(episode(), messages=[Message("system", "OWN"), *episode().messages])]
    assert [("OURS" in text(row), "OWN" in text(row)) for row in prepared(rows, system="OURS").train] == [
        (True, False),
        (False, True),
    ]
    assert not any("OWN" in text(row) for row in prepared(rows, system="OURS", replace_system=True).train)


def test_text_that_a_native_template_omits_is_counted(prepared):
    row = Trajectory([Message("user", "Go"), call(content="Wait.")], [WEATHER])
    assert prepared([row], chat=chat_format("native", "llama3_1")).counts["turns_with_text_omitted_by_template"] == 1
