"""A tokenizer and a dialect together: the one way that conversations become tokens, and tokens become turns."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .dialects import Dialect, load_dialect
from .errors import UserError
from .segment import Segment
from .templating import renderer
from .tokens import Encoder, any_of, control_tokens
from .trajectory import Message, ParsedTurn, Tool, ToolCall, Trajectory
from .turns import BuiltinTurns, Openings, Turns


class ChatFormat:
    def __init__(self, tokenizer: Any, dialect: Dialect) -> None:
        self.tokenizer = tokenizer
        self.dialect = dialect.for_tokenizer(tokenizer)
        self.chat_template: str = self.dialect.template
        self._named_tokens = dict(tokenizer.special_tokens_map)
        ends = self._find_turn_ends()
        self.end_of_turn_id: int = tokenizer.convert_tokens_to_ids(ends[0])
        self.stop_ids: frozenset[int] = frozenset(
            tokenizer.convert_tokens_to_ids(token) for token in [*ends, tokenizer.eos_token] if token
        )
        self._ends = any_of(ends)
        self._openings: Openings = {}
        self._encoder = Encoder(tokenizer, ends[0])

    @classmethod
    def load(cls, model: str, dialect: str) -> "ChatFormat":
        """`model` is a Hub id or a folder."""
        chosen = load_dialect(dialect)
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the tokenizer of '{model}': {str(error).splitlines()[0]}") from None
        return cls(tokenizer, chosen)

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same conversation could get other tokens."""
        parts = [self.dialect.name, self.chat_template, repr(self._named_tokens)]
        return hashlib.sha256("\0".join([*parts, self.tokenizer.backend_tokenizer.to_str()]).encode()).hexdigest()

    def prompt(self, trajectory: Trajectory) -> list[int]:
        """The whole history and the generation prompt."""
        messages = self.dialect.arrange(trajectory.messages)
        return self._encoder.encode([self._turns(trajectory, messages).context(len(messages))])[0].tolist()

    def continuation(self, trajectory: Trajectory, turn: int) -> list[int] | None:
        """The ids after the end-of-turn token of `messages[turn]`, through the next generation prompt.

        None where the template rewrites earlier context: a new segment must then start from `prompt`.
        """
        text = self._turns(trajectory, trajectory.messages).between(turn, len(trajectory.messages))
        return None if text is None else self._encoder.encode([text], continuing=True)[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        """Sampled ids as text, without the final stop token."""
        kept = list(ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids)
        return self.tokenizer.backend_tokenizer.decode(kept, skip_special_tokens=False)

    def parse(self, ids: Sequence[int], tools: Sequence[Tool] = ()) -> ParsedTurn:
        return self.dialect.parse(self.decode(ids), tools)

    def segments(self, trajectory: Trajectory) -> list[Segment]:
        """Every assistant turn with `train` set, once, through its end-of-turn token."""
        segments = []
        for pieces in self._turns(trajectory, self.dialect.arrange(trajectory.messages)).segments():
            encoded = self._encoder.encode([text for text, _ in pieces])
            trained = np.array([trained for _, trained in pieces], dtype=np.float32)
            weights = np.repeat(trained, [len(ids) for ids in encoded])
            weights[0] = 0
            segments.append(Segment(np.concatenate(encoded), weights))
        return segments

    def _turns(self, trajectory: Trajectory, messages: list[Message]) -> Turns:
        render = renderer(self.chat_template, self._named_tokens | trajectory.variables, self.dialect.builtin)
        given = self.dialect, render, self._ends, messages, trajectory.tools
        if self.dialect.builtin:
            return BuiltinTurns(*given, openings=self._openings, variables=trajectory.variables)
        return Turns(*given)

    def _find_turn_ends(self) -> list[str]:
        """The token that ends an answer, then the one that ends a call if that is another."""
        render = renderer(self.chat_template, self._named_tokens, self.dialect.builtin)
        controls = any_of(control_tokens(self.tokenizer))

        def controls_after(turn: Message) -> list[str]:
            messages = [self.dialect.template_message(message) for message in (Message("user", "."), turn)]
            return controls.findall(render(messages, []).rpartition("PROBE")[2])

        if not (after_answer := controls_after(Message("assistant", "PROBE"))):
            raise UserError("The chat template ends an assistant turn with no special token, so nothing would stop it.")
        after_call = controls_after(Message("assistant", tool_calls=(ToolCall("PROBE", {}, "000000000"),)))
        return after_answer[:1] + ([] if after_answer[0] in after_call else after_call[-1:])
