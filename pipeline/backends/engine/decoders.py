"""From a stored decoding to the engine's decoder, and from its completion back to an answer."""

import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise

from prefixflow.engine import Completion
from prefixflow.engine.decoding.constrained import ConstrainedDecoder
from prefixflow.engine.decoding.decoder import Decoder
from prefixflow.engine.decoding.labels import LabelScores, LabelSearch, LabelTrie
from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.decoding.thinking import ThinkingDecoder
from prefixflow.engine.errors import RequestError
from prefixflow.pipeline.answers.decoding import LONGEST_ANSWER, Decoding, load_decoding
from prefixflow.pipeline.answers.grammar import Grammars
from prefixflow.pipeline.answers.schema import Schema
from prefixflow.pipeline.answers.text_grammar import at_least, compile_text
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.prompts.tokenizer import ModelTokenizer
from prefixflow.pipeline.records import Answer, Logprobs
from prefixflow.pipeline.templates.template import to_json

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_SPACING = re.compile(rf"({_JSON_STRING.pattern})|([,:])|\s+")
_MARGIN = math.log(100)
"""A label that is this much less likely than the best is left out of a confidence."""
_LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity."""


class Decoders:
    def __init__(self, tokenizer: ModelTokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._decoder = lru_cache(maxsize=256)(self._build)
        self.decoder = lru_cache(maxsize=256)(self._with_limits)
        # Requests that differ only in their budgets share a grammar or a trie.
        self._without_thought = lru_cache(maxsize=256)(lambda s: load_decoding(s).changed(thought=None).stored)
        self._schema = lru_cache(maxsize=256)(lambda stored: Schema(load_decoding(stored).json_schema))

    def _with_limits(self, stored: str, max_tokens: int, seed: int) -> Decoder:
        """`max_tokens` is for the thought and the answer together."""
        decoding = load_decoding(stored)
        if not (thought := decoding.thought):
            return self._answer_decoder(stored, max_tokens, seed)
        return ThinkingDecoder(
            answer=self._answer_decoder(self._without_thought(stored), max_tokens - decoding.thought_tokens, seed),
            sampling=replace(_sampling(decoding), max_tokens=thought.budget, seed=seed),
            end_tokens=self._end_tokens,
            closings=thought.closings,
            find_closing=partial(self._find_closing, thought.mark),
        )

    def read(self, stored: str, completion: Completion, answer: Answer, must_end: bool = False) -> Answer:
        """Fills in what the model wrote, or the error."""
        if not completion.error and (thought := load_decoding(stored).thought):
            closing = self._text(thought.closings[0]).strip()  # Of a mark or a header, what is no control token.
            answer.reasoning = self._text(completion.thought).rstrip().removesuffix(closing).strip()
            stored = self._without_thought(stored)
        if error := completion.error or self._read_text(stored, completion, answer, must_end):
            answer.error_code, answer.error = error.code, answer.blame(f"row {answer.row}", error)
        return answer

    def _answer_decoder(self, stored: str, max_tokens: int, seed: int) -> Decoder:
        decoder = self._decoder(stored)
        if isinstance(decoder, TextDecoder):
            return replace(decoder, sampling=replace(decoder.sampling, max_tokens=max_tokens, seed=seed))
        return decoder

    def _read_text(self, stored: str, completion: Completion, answer: Answer, must_end: bool) -> RequestError | None:
        decoding = load_decoding(stored)
        if labels := decoding.labels:
            winner, best = next(iter(completion.label_logprobs.items()))
            answer.text, answer.probability = labels[winner], math.exp(best)
            if decoding.scores or decoding.confidence:
                weights = {labels[label]: math.exp(own - best) for label, own in completion.label_logprobs.items()}
                total = sum(weights.values())
                answer.scores = [(label, weight / total) for label, weight in weights.items()]
            return None
        spell = self._continuation if decoding.continues else self._text
        if decoding.stop_token_ids and completion.tokens[-1] in decoding.stop_token_ids:
            completion = replace(completion, tokens=completion.tokens[:-1])
        text = whole = spell(completion.tokens)
        if decoding.json_schema is None and decoding.stop:
            start = len(spell(completion.tokens[: decoding.min_tokens])) if decoding.min_tokens else 0
            found = [(at, at + len(stop)) for stop in decoding.stop if (at := text.find(stop, start)) >= 0]
            text = text[: min(found)[decoding.keeps_stop]] if found else text
        answer.text = text
        if completion.finish_reason == "length" and (must_end or decoding.json_schema is not None):
            return _cut_off(decoding, len(completion.tokens))
        if decoding.is_label_list:
            answer.text = to_json([json.loads(label) for label in dict.fromkeys(_JSON_STRING.findall(text))])
            return None
        if decoding.logprobs is not None:  # They belong to the tokens as they were written.
            answer.logprobs = self._logprobs(completion, spell, text, text != whole)
        elif decoding.json_schema is not None:
            answer.text = _respaced(text)
        fault = decoding.json_schema is not None and self._schema(stored).fault(text)
        return RequestError("invalid_answer", f"the answer {fault}") if fault else None

    def _logprobs(self, completion: Completion, spell: Callable[[list[int]], str], text: str, is_cut: bool) -> Logprobs:
        """For each token that made `text`."""
        tokens = [token for token in completion.tokens if token not in self._end_tokens]
        while is_cut and tokens and spell(tokens[:-1]).startswith(text):  # It only began a stop string.
            tokens.pop()
        return [
            [(self._grammars.spelling(token), max(logprob, _LEAST_LOGPROB)) for token, logprob in ranking]
            for ranking in completion.rankings[: len(tokens)]
        ]

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._end_tokens)

    def _build(self, stored: str) -> Decoder:
        decoding = load_decoding(stored)
        if decoding.label_tokens:
            if not self._end_tokens:
                raise JobError("a label is scored with the token that ends it, but the model names no end token")
            trie = LabelTrie(decoding.label_tokens, self._end_tokens)
            return LabelScores(trie) if decoding.scores else LabelSearch(trie, _MARGIN * decoding.confidence)
        sampling = _sampling(decoding)
        if decoding.json_schema is None:
            return self._text_decoder(decoding, sampling)
        schema, should_stop = dict(decoding.json_schema), None
        if decoding.is_label_list:  # A repeat is dropped from the answer, so it must not count towards its length.
            should_stop = partial(self._has_no_more_labels, schema.pop("maxItems"))
        return ConstrainedDecoder(sampling, self._end_tokens, should_stop, new_matcher=self._grammars.compile(schema))

    def _text_decoder(self, decoding: Decoding, sampling: Sampling) -> TextDecoder:
        ends, least = {*self._end_tokens, *decoding.stop_token_ids}, decoding.min_tokens
        should_stop = partial(self._has_stop, decoding.stop, start=least) if decoding.stop else None
        grammar = at_least(least, ends, self._grammars) if least and ends else decoding.grammar
        if grammar is None:
            return TextDecoder(sampling, ends, should_stop)
        return ConstrainedDecoder(sampling, ends, should_stop, new_matcher=compile_text(grammar, self._grammars))

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token not in self._end_tokens])

    def _continuation(self, tokens: Sequence[int]) -> str:
        """With the leading space that SentencePiece drops from the start of a text."""
        return self._text([*self._tokenizer.encode("a"), *tokens]).partition("a")[2]

    def _has_stop(self, stops: list[str], tokens: Sequence[int], start: int = 0) -> bool:
        # A token has at least one byte. The extra ones cover a space that decoding drops at the start.
        reach = max(len(stop.encode()) for stop in stops) + 2
        tail = self._tokenizer.decode(tokens[max(start, len(tokens) - reach) :], control_tokens=True)
        return any(stop in tail for stop in stops)

    def _find_closing(self, mark: str, thought: Sequence[int]) -> int | None:
        """The last token may run past the mark, so it gives way to the closing for what the others have written."""
        if not self._has_stop([mark], thought):
            return None
        before = self._tokenizer.decode(thought[-len(mark) - 1 : -1], control_tokens=True)
        return 1 + max(written for written in range(len(mark)) if before.endswith(mark[:written]))

    def _has_no_more_labels(self, count: int, tokens: Sequence[int]) -> bool:
        """Whether the list has every label, or goes round in a circle. After a single repeat, a new one may come."""
        labels = _JSON_STRING.findall(self._text(tokens))
        return len(set(labels)) == count or len(set(pairwise(labels))) < len(labels) - 1


def _cut_off(decoding: Decoding, tokens: int) -> RequestError:
    if decoding.json_schema is not None:
        cause = f"the JSON was cut off after {tokens:,} tokens: raise max_tokens, or bound the schema"
        return RequestError("json_cut_off", cause)
    limit = "the default limit" if tokens == LONGEST_ANSWER else "all that the window leaves"
    cause = f"the answer had not ended after {tokens:,} tokens, which is {limit}"
    return RequestError("answer_cut_off", f"{cause}. Set max_tokens, to give it more room or to accept it cut short.")


def _respaced(text: str) -> str:
    """JSON on one line, with a space after each comma and colon. Its values keep their spelling."""
    return _SPACING.sub(lambda found: found[1] or (f"{found[2]} " if found[2] else ""), text)


def _sampling(decoding: Decoding) -> Sampling:
    given = {name: value for name, value in decoding.given().items() if name != "stop"}
    return Sampling(**given, logprobs=decoding.logprobs)
