"""Answers that are not JSON, but are held to a choice, a pattern, a grammar or a least length."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, grammar_from

from prefixflow.engine.decoding.decoder import Matcher
from prefixflow.pipeline.answers.grammar import Grammars, SchemaMatcher


def text_grammar(kind: str, given: Any) -> str:
    """From a `choice`, a `regex`, or a `grammar` in EBNF or Lark. Raises `ValueError`."""
    if kind == "choice":
        if not isinstance(given, list) or not given or not all(isinstance(each, str) for each in given):
            raise ValueError("expected a list of texts")
        return _checked("grammar", "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in given))
    if not isinstance(given, str):
        raise ValueError("expected text")
    return _checked(kind, given)


def at_least(tokens: int, end_tokens: Collection[int], grammars: Grammars) -> str:
    """Any answer that does not end within so many tokens."""
    ends = ",".join(str(token) for token in sorted(end_tokens) if token < grammars.tokenizer.vocab_size)
    return LLMatcher.grammar_from_lark(f"start: other{{{tokens}}} any*\nother: <[^{ends}]>\nany: <[*]>")


def compile_text(grammar: str, grammars: Grammars) -> Callable[[], Matcher]:
    matcher = LLMatcher(grammars.tokenizer, grammar, log_level=0)
    return lambda: _TextMatcher(matcher.deep_copy(), [], grammars)


class _TextMatcher(SchemaMatcher):
    """Its masks are made with those of a step's schemas. What suits JSON alone is left out."""

    def forced(self) -> Sequence[int]:
        return ()

    def withheld(self) -> Collection[int]:
        return ()


@lru_cache(maxsize=1024)
def _checked(kind: str, text: str) -> str:
    try:
        grammar = grammar_from("regex" if kind == "regex" else "grammar", text)
    except Exception as error:  # Its reader of EBNF raises no narrower kind.
        raise ValueError(f"it cannot be read: {error}") from None
    if fault := LLMatcher.validate_grammar(grammar):
        raise ValueError(f"it cannot be enforced while decoding: {' '.join(fault.split())}")
    return grammar
