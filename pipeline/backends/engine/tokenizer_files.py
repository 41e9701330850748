"""A model's tokenizer and chat template, from whichever files hold them."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from prefixflow.engine.models.adapter import Adapter
    from prefixflow.engine.models.options import ModelOptions

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEKKEN_TURNS = (
    "<s>{% for turn in messages %}"
    "{% if turn.role == 'user' %}[INST]{{ turn.content }}[/INST]"
    "{% elif turn.role == 'assistant' %}{{ turn.content }}</s>"
    "{% elif turn.role == 'system' %}[SYSTEM_PROMPT]{{ turn.content }}[/SYSTEM_PROMPT]"
    "{% endif %}{% endfor %}"
)
"""Mistral keeps its format in a library, so a checkpoint in its own layout may have no template."""


def load_tokenizer(
    name: str, commit: str | None, adapter: "Adapter | None", config: "PreTrainedConfig", loading: "ModelOptions"
) -> Any:
    """The model's, but for what the adapter brings: a whole tokenizer, a chat template, or both."""
    from transformers import AutoTokenizer

    own = _own_tokenizer(name, commit, loading)
    if adapter is None:
        return own
    if any(map(adapter.file, _VOCABULARIES)):
        where = {"revision": adapter.commit, **loading.hub}
        brought = AutoTokenizer.from_pretrained(adapter.name, config=config, mistral_format=False, **where)
        brought.chat_template = brought.chat_template or own.chat_template
        return brought
    own.chat_template = _template_in(adapter.file, "tokenizer_config.json") or own.chat_template
    return own


def _own_tokenizer(name: str, commit: str | None, loading: "ModelOptions") -> Any:
    from transformers import AutoTokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    find = partial(_find_file, name, commit, loading.download)
    if not any(map(find, ("tokenizer_config.json", "tokenizer.json"))) and (tekken := find("tekken.json")):
        # AutoTokenizer would not know its start and end tokens.
        own: Any = convert_tekken_tokenizer(str(tekken), _template_in(find, "chat_template.json") or _TEKKEN_TURNS)
        own.add_bos_token = True
        return own
    # Where mistral-common is installed, transformers would pick it, and it has no chat template or tokenizer.json.
    own = AutoTokenizer.from_pretrained(name, revision=commit, mistral_format=False, **loading.hub)
    # A model that also sees images may keep its template with its processor.
    own.chat_template = own.chat_template or _template_in(find, "chat_template.json")
    return own


def _template_in(find: Callable[[str], Path | None], settings_name: str) -> str | None:
    if template := find("chat_template.jinja"):
        return template.read_text(encoding="utf-8")
    settings = find(settings_name)
    return json.loads(settings.read_bytes()).get("chat_template") if settings else None


def _find_file(name: str, commit: str | None, download: dict[str, Any], file: str) -> Path | None:
    from transformers.utils.hub import cached_file

    with suppress(OSError):
        if found := cached_file(name, file, revision=commit, **download):
            return Path(found)
    return None
