"""Labels: checking a set of them, and finding their tokens after a prompt."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

from more_itertools import ilen, longest_common_prefix

from prefixflow.pipeline import limits
from prefixflow.pipeline.answers.decoding import Decoding, load_decoding
from prefixflow.pipeline.prompts.encoding import last_word_end
from prefixflow.pipeline.prompts.tokenizer import Tokenizer
from prefixflow.pipeline.records import TOKEN_BYTES, Packed, packed

Labels = dict[str, str | None]
"""Each label, with its description if it has one."""


def label_text(value: Any) -> str:
    """A number, a boolean or an enum's member as the label that spells it."""
    value = value.value if isinstance(value, Enum) else value
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_label(value: Any, labels: Collection[str]) -> str:
    """The label that a cell means: a table may hold the label `1` as 1.0, and `True` as a boolean or as TRUE."""
    text = label_text(value)
    if value is None and text not in labels:  # YAML's null, which among the labels is that word.
        return next((label for label in labels if label.lower() == "null"), "null")
    if text in labels or not (isinstance(value, int | float) or re.fullmatch(r"(?i)true|false|-?\d+\.0", text)):
        return text
    spellings = {text.lower(), text.removesuffix(".0")}
    return next((label for label in labels if label.lower() in spellings), text)


def check_labels(given: Any) -> Labels:
    """From a list of labels or of `{label: description}`, or one such mapping. Raises `ValueError`."""
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise ValueError("expected a list of labels, or label: description pairs")
    labels: Labels = {}
    for item in [given] if isinstance(given, Mapping) else given:
        if isinstance(item, Mapping) and item.keys() == {"label", "description"}:
            pairs: Iterable[tuple[Any, Any]] = [(item["label"], item["description"])]
        else:
            pairs = item.items() if isinstance(item, Mapping) else [(item, None)]
        for value, description in pairs:
            if not isinstance(value, str | int | float | Enum) or not (label := label_text(value)).strip():
                raise ValueError(f"a label must be text that is not empty, but one is {value!r}")
            if label in labels:
                raise ValueError(f"the label '{label}' is repeated")
            labels[label] = None if description is None else str(description)
            if len(labels) > limits.LABELS:
                raise ValueError(f"there are more labels than the limit of {limits.LABELS:,}; choose a group first")
    return labels


class LabelFitter:
    """A label's tokens are those that the tokenizer gives it behind the prompt, not alone.

    The two can merge: after `Answer: ` the space belongs to the label's first token. The prompt then gives up its last
    tokens, and each label starts with its own spelling of them.
    """

    def __init__(self, tokenizer: Tokenizer, ending: str = "") -> None:
        """`ending` is what the model writes between a label and its end token."""
        self._tokenizer, self._ending = tokenizer, ending
        self._behind_tail = lru_cache(maxsize=1024)(self._behind)

    def fit(self, text: str, prompt: Packed, decoding: Decoding) -> tuple[Packed, Decoding]:
        """The prompt less what it gives up, and the decoding with its labels' tokens. Raises `RowError`."""
        # Only what follows the last word can merge. Behind a stand-in word, most rows have the same such tail.
        if end := last_word_end(text, len(text)):
            tail, given_up, fitted = self._behind_tail(f"a{text[end:]}", decoding.stored)
            if given_up < len(tail) <= len(prompt) and prompt.endswith(tail[TOKEN_BYTES:]):
                return prompt[: len(prompt) - given_up], fitted
        _, given_up, fitted = self._behind(text, decoding.stored)
        return prompt[: len(prompt) - given_up], fitted

    def _behind(self, text: str, stored: str) -> tuple[Packed, int, Decoding]:
        """The text's tokens, the bytes of them that it gives up, and the decoding."""
        decoding = load_decoding(stored)
        labels = self._tokenizer.escape(list(decoding.labels or ()))
        alone, *joined = self._tokenizer.encode_many([text, *(text + label + self._ending for label in labels)])
        kept = min(ilen(longest_common_prefix([alone, tokens[:-1]])) for tokens in joined)
        fitted = decoding.with_label_tokens([tuple(tokens[kept:]) for tokens in joined])
        return packed(alone), (len(alone) - kept) * TOKEN_BYTES, fitted
