"""The tokenizer, chat template, stop tokens and sampling defaults that go with the weights."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ...data.chat_format import ChatFormat
from ...data.errors import UserError
from .servers.agent import AGENT_FILE
from .source import Source, write_json

FORMAT_VERSION = 1
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}
# From MiroThinker's model card.
_BY_DIALECT = {"mirothinker": {"temperature": 1.0, "top_p": 0.95, "repetition_penalty": 1.05}}


def write_defaults(source: Source, chat: ChatFormat, folder: Path) -> None:
    tokenizer = deepcopy(chat.tokenizer)
    tokenizer.chat_template = _with_prelude(chat.chat_template, source.agent)
    # Saved so that servers need no TRL to read native calls. A template that TRL cannot read still exports.
    with suppress(UserError):
        tokenizer.response_template = chat.dialect.response_template
    tokenizer.save_pretrained(folder)
    write_json(folder / AGENT_FILE, {"format_version": FORMAT_VERSION} | source.agent)

    config = AutoConfig.from_pretrained(source.model, trust_remote_code=source.trust_remote_code).get_text_config()
    chosen = {key: source.recipe[key] for key, value in _NEUTRAL.items() if source.recipe.get(key, value) != value}
    sampling = _NEUTRAL | _BY_DIALECT.get(chat.dialect.name, {}) | chosen
    # Training never cuts to the top k. Libraries disagree on how to say so, but all accept the whole vocabulary.
    sampling |= {"do_sample": sampling["temperature"] > 0, "top_k": config.vocab_size}
    stops = {"eos_token_id": sorted(chat.stop_ids), "pad_token_id": tokenizer.pad_token_id}
    write_json(folder / "generation_config.json", sampling | stops)


def _with_prelude(template: str, agent: dict[str, Any]) -> str:
    """The template, set to supply the trained system prompt and variables to requests that bring none."""
    lines = [
        f"{{%- set {name} = {name} | default({value!r}) %}}\n"
        for name, value in agent["variables"].items()
        if name.isidentifier()
    ]
    if agent["system_prompt"] is not None:
        system = {"role": "system", "content": agent["system_prompt"]}
        lines.append(
            "{%- if messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{%- set messages = [{system!r}] + messages %}}{{%- endif %}}\n"
        )
    # Our own templates are recognised by the comment on their first line.
    start = template.index("#}\n") + 3 if template.startswith("{#- The ") else 0
    return template[:start] + "".join(lines) + template[start:]
