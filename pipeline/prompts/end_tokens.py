"""Which tokens end an answer. Many a fine-tune's generation config names only those of its base model."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from more_itertools import longest_common_prefix

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_ANSWER = "70315"
_TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]


def missing_end_tokens(
    named: Collection[int], tokenizer: "PreTrainedTokenizerFast", template_options: Mapping[str, Any]
) -> set[int]:
    """What the tokenizer and the chat template end a turn with, unless a `named` token already ends it."""
    last, earlier = (_closing(tokenizer, turns, template_options) for turns in (_TURNS, [*_TURNS, _TURNS[0]]))
    # Phi closes every turn, and then the whole text. gpt-oss closes the last turn in another way than earlier ones.
    common = list(longest_common_prefix([last, earlier]))
    closing = common or last or earlier[:1]
    if any(token in named for token in closing):
        return set()
    return {token for token in (*closing[:1], tokenizer.eos_token_id) if token is not None and token not in named}


def _closing(tokenizer: "PreTrainedTokenizerFast", turns: list[Any], options: Mapping[str, Any]) -> list[int]:
    """The added tokens behind the assistant's text, but for white space."""
    try:
        text = str(tokenizer.apply_chat_template(turns, tokenize=False, **{**options, "add_generation_prompt": False}))
    except Exception:  # There is no template, or it refuses.
        return []
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer.encode(text.partition(_ANSWER)[2], add_special_tokens=False)
    return [token for token in tokens if token in added and added[token].content.strip()]
