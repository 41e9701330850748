"""Which tokens end an answer. Many a fine-tune's generation config names only those of its base model."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from more_itertools import longest_common_prefix

from prefixflow.pipeline.prompts.adapting import text_in_parts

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


def answer_ending(tokenizer: "PreTrainedTokenizerFast", template_options: Mapping[str, Any]) -> str:
    """The line breaks between an answer and the token that ends it, as in Nemotron's turns."""
    added = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
    for turns in (_TURNS, [*_TURNS, _TURNS[0]]):
        text = _behind_answer(tokenizer, turns, template_options)
        if (rest := text.lstrip("\n")).startswith(added):
            return text.removesuffix(rest)
    return ""


def _closing(tokenizer: "PreTrainedTokenizerFast", turns: list[Any], options: Mapping[str, Any]) -> list[int]:
    """The added tokens behind the assistant's text, but for white space."""
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer.encode(_behind_answer(tokenizer, turns, options), add_special_tokens=False)
    return [token for token in tokens if token in added and added[token].content.strip()]


def _behind_answer(tokenizer: "PreTrainedTokenizerFast", turns: list[Any], options: Mapping[str, Any]) -> str:
    """Some templates take texts only as lists of parts."""
    for shown in (turns, text_in_parts(turns)):
        with suppress(Exception):  # There is no template, or it refuses.
            text = tokenizer.apply_chat_template(shown, tokenize=False, **{**options, "add_generation_prompt": False})
            if _ANSWER in str(text):
                return str(text).partition(_ANSWER)[2]
    return ""
