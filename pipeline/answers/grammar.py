"""A JSON Schema as an llguidance grammar, which leaves every choice to the model.

A model shows its choice a token early: `"` before a line break closes a list, and `":"` rules out a null. So it may lay
its JSON out in any usual way. Tokens are forced by a second grammar, with fixed spacing, while the answer keeps to it.
"""

import copy
import json
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, Self

from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from prefixflow.engine.decoding.decoder import Masks, Matcher
from prefixflow.engine.errors import RequestError
from prefixflow.pipeline.answers.empty_values import TAIL_BYTES, Emptying, EmptyValues
from prefixflow.pipeline.answers.relaxing import Relaxed, relax
from prefixflow.pipeline.answers.schema import Schema
from prefixflow.pipeline.answers.subschemas import JsonSchema, subschemas
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer

_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}
_FIXED_SPACINGS = ({"item_separator": ", ", "key_separator": ": "}, {"item_separator": ",", "key_separator": ":"})
_ANY_SPACING = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_pattern": r"\n[ \t]{0,40}"}
"""One line break at a time, so that no model can stall on whitespace."""


def check_schema(schema: Any) -> None:
    """Raises `ValueError` for one that is invalid, past a limit, or not all there."""
    Schema(schema)
    relaxed(schema)


def relaxed(schema: JsonSchema) -> Relaxed:
    """What of a valid schema is held while decoding. Raises `ValueError`."""
    return _relaxed(json.dumps(schema))


@lru_cache(maxsize=1024)
def _relaxed(text: str) -> Relaxed:
    return relax(json.loads(text), lambda schema: _refusal(_grammar(schema, _FIXED_SPACINGS[0])))


@lru_cache(maxsize=256)
def _refusal(grammar: str) -> str | None:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return " ".join(messages[0].split()) if is_error or messages else None


class Grammars:
    def __init__(self, tokenizer: ModelTokenizer, end_tokens: Collection[int]) -> None:
        """Raises `JobError` if the bytes of the tokenizer's tokens cannot be known."""
        self._source, self.threads = tokenizer, LLExecutor()
        try:
            self.tokenizer = LLTokenizer(_definition(tokenizer), eos_token=sorted(end_tokens) or None)
        except ValueError as error:
            raise JobError(
                f"'schema', 'multiple' and 'logprobs' cannot be used with this model's tokenizer: {error}"
            ) from None
        self.empty_values = EmptyValues(self.tokenizer)

    def spelling(self, token: int) -> bytes:
        """A token's bytes, which may be a part of a character."""
        if token >= self.tokenizer.vocab_size or self.tokenizer.is_special_token(token):
            return self._source.decode([token], control_tokens=True).encode()
        return self.tokenizer.decode_bytes([token])

    def compile(self, schema: JsonSchema) -> Callable[[], Matcher]:
        """Compiles once. Each matcher is a copy, and shares what the others have worked out."""
        schema = relaxed(schema).schema
        grammars = [_free_grammar(schema), *(_grammar(schema, spacing) for spacing in _FIXED_SPACINGS)]
        free, *fixed = (LLMatcher(self.tokenizer, grammar, log_level=0) for grammar in grammars)
        return lambda: SchemaMatcher(free.deep_copy(), [each.deep_copy() for each in fixed], self)


class SchemaMatcher:
    def __init__(self, matcher: LLMatcher, fixed: list[LLMatcher], grammars: Grammars) -> None:
        self._matcher, self._grammars = matcher, grammars
        self._fixed = fixed
        """Those with a fixed spacing that the answer has kept to so far."""
        self._tail = b""
        self._emptying: Emptying | None = None

    def forced(self) -> Sequence[int]:
        if self._tail.endswith((b"{", b"[")):  # A model that picks a bare bracket may be about to break the line.
            return ()
        if len(self._fixed) < 2:
            return (self._fixed[0] if self._fixed else self._matcher).compute_ff_tokens()
        pairs = zip(*(each.compute_ff_tokens() for each in self._fixed), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def accept(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(tokens := list(tokens))
        self._fixed = [each for each in self._fixed if each.try_consume_tokens(tokens) == len(tokens)]
        self._tail = (self._tail + self._grammars.tokenizer.decode_bytes(tokens))[-TAIL_BYTES:]

    def withheld(self) -> Collection[int]:
        self._emptying = self._grammars.empty_values.after(self._tail, self._matcher) if self._tail else None
        return self._emptying.tokens if self._emptying else ()

    def allows(self, token: int) -> bool:
        return bool(self._matcher.validate_tokens([token]))

    def joined(self, first: int, second: int) -> int | None:
        tokenizer = self._grammars.tokenizer
        spelling = tokenizer.decode_bytes([first, second])
        tokens = tokenizer.tokenize_bytes(spelling)
        return tokens[0] if len(tokens) == 1 and tokenizer.decode_bytes(tokens) == spelling else None

    def is_finished(self) -> bool:
        if not self._matcher.is_stopped():
            return False
        # A matcher that has failed raises nothing, and looks like one that has finished.
        if self._matcher.is_error():
            raise RequestError("grammar_error", f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return True

    def masks(self, matchers: Sequence[Self]) -> Masks:
        masks = allocate_token_bitmask(len(matchers), self._grammars.tokenizer.vocab_size)
        rows = [(each._matcher, row) for row, each in enumerate(matchers)]
        fill_next_token_bitmask_par(self._grammars.threads, rows, masks)
        for row, each in enumerate(matchers):
            if each._emptying and (left := masks[row] & each._emptying.others).any():
                masks[row] = left
        return masks


def _definition(tokenizer: ModelTokenizer) -> str:
    """The tokenizer in a form that llguidance reads rightly."""
    definition = json.loads(tokenizer.definition())
    # It knows SentencePiece's mark for a space only in this spelling.
    if (decoder := definition["decoder"]) and decoder["type"] == "Metaspace":
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        definition["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    # Forced text that spells a control token would be encoded as that token, which the grammar then rejects.
    if (model := definition["model"])["type"] == "BPE":
        needed = {model["unk_token"], *(token for pair in model["merges"] for token in (*pair, "".join(pair)))}
        for added in definition["added_tokens"]:
            if added["special"] and (name := added["content"]) not in needed:
                added["content"] = f"<\0{added['id']}>"  # JSON cannot hold a bare NUL.
                if name in model["vocab"]:
                    model["vocab"][added["content"]] = model["vocab"].pop(name)
    return json.dumps(definition)


def _grammar(schema: JsonSchema, spacing: dict[str, str]) -> str:
    return LLMatcher.grammar_from_json_schema(_spaced(schema, spacing))


def _free_grammar(schema: JsonSchema) -> str:
    """After a raw prompt, and under SentencePiece, an answer's first token begins with a space."""
    return LLMatcher.grammar_from_lark(f'start: " "? value\nvalue: %json {json.dumps(_spaced(schema, _ANY_SPACING))}')


def _spaced(schema: JsonSchema, spacing: dict[str, str]) -> JsonSchema:
    return _closed(schema) | {"x-guidance": {"whitespace_flexible": False, **spacing}}


def _closed(schema: JsonSchema) -> JsonSchema:
    """The schema with no keys but the listed ones, which JSON Schema would allow and no column would hold."""
    schema = copy.deepcopy(schema)
    parts = list(subschemas(schema))
    for part in parts:
        part.pop("x-guidance", None)
    # Where schemas combine, one part's unlisted key may be another's required one.
    if any(len(part.get("allOf", ())) > 1 or ("properties" in part and _COMBINERS & part.keys()) for part in parts):
        return schema
    for part in parts:
        listed = part.get("properties", {}).keys()
        if listed and listed >= set(part.get("required", ())) and len(listed) >= part.get("minProperties", 0):
            part.setdefault("additionalProperties", False)
    return schema
