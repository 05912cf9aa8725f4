"""From a row that has been read to a training example: the recipe's filters, tokens and the length limit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .chat_format import ChatFormat
from .dataset_settings import DatasetSettings
from .errors import UserError
from .findings import content_digest, find_problems
from .pairs import compared_sides, is_held_out, passed
from .reading import Record
from .segment import Segment, turn_spans
from .store import Example
from .trajectory import Message, PreferencePair, Trajectory

Transform = Callable[[Trajectory], list[Trajectory]]


@dataclass
class ExampleMaker:
    settings: DatasetSettings
    chat: ChatFormat
    pairs: bool
    max_length: int | None = None
    transform: Transform | None = None
    counts: Counter[str] = field(default_factory=Counter)
    _seen: set[bytes] = field(default_factory=set)

    def admits(self, record: Record, *, validating: bool) -> bool:
        """False for a row that must not be learnt from, whatever it says. It is counted as left out."""
        row, reason = record.sides[0], None
        if is_held_out(row) and not validating:
            reason = "held_out"
        elif not (self.pairs or self.settings.keep_failed):
            cut_short = row.metadata.get("stop_reason") in ("outage", "truncated")
            reason = "failed" if passed(row) is False else "cut_short" if cut_short else None
        if reason:
            self._leave_out(reason)
        return reason is None

    def identity(self, record: Record, example: Example) -> bytes:
        """Equal for equal examples, on whichever day they were made."""
        segments = [segment for side in example for segment in side]
        if "strftime_now" not in self.chat.chat_template:
            return b"".join(segment.ids.tobytes() for segment in segments)
        said = content_digest([self.with_defaults(side) for side in record.sides[: len(example)]])
        return said + b"".join(segment.ids[segment.weights > 0].tobytes() for segment in segments)

    def make(self, record: Record) -> Example | None:
        """None if the row is left out. Everything that is left out is counted, under its reason."""
        if self.pairs and isinstance(record.item, Trajectory):
            raise UserError("DPO needs preference pairs, and this is one trajectory. See `tooltune data pairs`.")
        if not self.pairs and isinstance(record.item, PreferencePair):
            self.counts["rejected_sides_unused"] += 1
        sides = [self.with_defaults(side) for side in record.sides[: 1 + self.pairs]]
        if reason := self._filter(sides):
            return self._leave_out(reason)
        if self.pairs:
            sides = list(compared_sides(PreferencePair(*sides)))
        sides[0] = self._mask_turns(sides[0])
        example = tuple(self._segments(side) for side in sides)
        if not all(example):
            return self._leave_out("nothing_to_compare" if self.pairs else "no_trained_turn")
        if (limit := self.max_length) and any(len(segment) > limit for side in example for segment in side):
            # Half of a pair would be judged on an outcome that was cut off.
            if self.pairs or "too_long" in self.settings.drop or not (kept := _whole_turns(example[0], limit)):
                return self._leave_out("too_long")
            self.counts["cut_rows"] += 1
            self.counts["cut_turns"] += _turn_count(example[0]) - _turn_count(kept)
            example = (kept,)
        turns = [message for side in sides for message in side.messages if message.role == "assistant"]
        self.counts["turns_with_text_omitted_by_template"] += sum(map(self.chat.dialect.omits_text, turns))
        self.counts["rows_calling_without_schemas"] += not sides[0].tools and any(turn.tool_calls for turn in turns)
        self.counts["rows_with_zero_reward"] += not self.pairs and sides[0].reward == 0
        self.counts["side_conversations_unused"] += len(_as_list(sides[0].metadata.get("side_conversations")))
        self.counts["tokens"] += sum(len(segment) for side in example for segment in side)
        self.counts["trained_tokens"] += sum(int(segment.weights.sum()) for side in example for segment in side)
        return example

    def _leave_out(self, reason: str) -> None:
        self.counts["filtered"] += 1
        self.counts[f"filtered_{reason}"] += 1

    def with_defaults(self, trajectory: Trajectory) -> Trajectory:
        messages, system = trajectory.messages, self.settings.system
        has_system = bool(messages) and messages[0].role == "system"
        if system is not None and (self.settings.replace_system or not has_system):
            messages = [Message("system", system), *messages[has_system:]]
        return replace(trajectory, messages=messages, variables=self.settings.variables | trajectory.variables)

    def _filter(self, sides: list[Trajectory]) -> str | None:
        settings, reward = self.settings, sides[0].reward
        if settings.min_reward is not None and (reward is None or reward < settings.min_reward):
            return "no_reward" if reward is None else "low_reward"
        if problem := next(find_problems(sides[0], settings.drop), None):
            return problem.kind
        if "duplicate" in settings.drop:
            if (digest := content_digest(sides)) in self._seen:
                return "duplicate"
            self._seen.add(digest)
        return None

    def _mask_turns(self, trajectory: Trajectory) -> Trajectory:
        problems = find_problems(trajectory, self.settings.untrained_turns)
        turns = {problem.turn for problem in problems if trajectory.messages[problem.turn].train}
        self.counts["untrained_turns"] += len(turns)
        messages = enumerate(trajectory.messages)
        return replace(trajectory, messages=[replace(m, train=False) if turn in turns else m for turn, m in messages])

    def _segments(self, trajectory: Trajectory) -> list[Segment]:
        views = self.transform(trajectory) if self.transform else [trajectory]
        return [segment for view in views for segment in self.chat.segments(view)]


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _turn_count(segments: list[Segment]) -> int:
    return sum(len(turn_spans(segment)) for segment in segments)


def _whole_turns(segments: list[Segment], limit: int) -> list[Segment]:
    kept = []
    for segment in segments:
        if end := max((end for _, end in turn_spans(segment) if end <= limit), default=0):
            kept.append(Segment(segment.ids[:end], segment.weights[:end]))
    return kept
