"""A JSON Schema as an llguidance grammar."""

import copy
import json
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any, Self

from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from prefixflow.engine.decoding.decoder import Masks, Matcher
from prefixflow.engine.errors import RequestError
from prefixflow.pipeline.answers.schema import JsonSchema, Schema, subschemas
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer

_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}


def check_schema(schema: Any) -> None:
    """Raises `ValueError`, naming the keyword, unless decoding can enforce all of it."""
    Schema(schema)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(_grammar(schema))
    if is_error or messages:
        raise ValueError(f"this cannot be enforced while decoding: {' '.join(messages[0].split())}")


class Grammars:
    def __init__(self, tokenizer: ModelTokenizer, end_tokens: Collection[int]) -> None:
        """Raises `JobError` if the bytes of the tokenizer's tokens cannot be known."""
        self._source, self._threads = tokenizer, LLExecutor()
        try:
            self._tokenizer = LLTokenizer(_definition(tokenizer), eos_token=sorted(end_tokens) or None)
        except ValueError as error:
            raise JobError(
                f"'schema', 'multiple' and 'logprobs' cannot be used with this model's tokenizer: {error}"
            ) from None

    def spelling(self, token: int) -> bytes:
        """A token's bytes, which may be a part of a character."""
        if token >= self._tokenizer.vocab_size or self._tokenizer.is_special_token(token):
            return self._source.decode([token], control_tokens=True).encode()
        return self._tokenizer.decode_bytes([token])

    def compile(self, schema: JsonSchema) -> Callable[[], Matcher]:
        """Compiles once. Each matcher is a copy, and shares what the others have worked out."""
        start = LLMatcher(self._tokenizer, _grammar(schema), log_level=0)
        return lambda: SchemaMatcher(start.deep_copy(), self)

    def masks(self, matchers: Sequence[LLMatcher]) -> Masks:
        masks = allocate_token_bitmask(len(matchers), self._tokenizer.vocab_size)
        fill_next_token_bitmask_par(self._threads, list(zip(matchers, count())), masks)
        return masks


class SchemaMatcher:
    def __init__(self, matcher: LLMatcher, grammars: Grammars) -> None:
        self._matcher, self._grammars = matcher, grammars

    def forced(self) -> Sequence[int]:
        return self._matcher.compute_ff_tokens()

    def accept(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def is_finished(self) -> bool:
        if not self._matcher.is_stopped():
            return False
        # A matcher that has failed raises nothing, and looks like one that has finished.
        if self._matcher.is_error():
            raise RequestError("grammar_error", f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return True

    def masks(self, matchers: Sequence[Self]) -> Masks:
        return self._grammars.masks([each._matcher for each in matchers])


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


def _grammar(schema: JsonSchema) -> str:
    # With the spacing fixed to what models usually write, keys and punctuation are forced, and none can stall on
    # whitespace. All three settings are needed for that.
    return LLMatcher.grammar_from_json_schema(
        _closed(schema),
        overrides={"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "lenient": False},
    )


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
