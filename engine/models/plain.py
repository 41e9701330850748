"""The fallback: one request at a time through transformers' own attention and cache, with nothing shared."""

import copy
import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefixflow.engine.decoding.decoder import AS_PROMISED, Feed, Reading
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.decoding.search import Searches
from prefixflow.engine.decoding.trie import Search
from prefixflow.engine.errors import EngineError
from prefixflow.engine.models.config import has_dynamic_rotary, rotary_switch
from prefixflow.engine.models.head import float32_head
from prefixflow.engine.request import Completion, Generation, Request
from prefixflow.engine.step import Scored

logger = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_PROMPT, _ANSWER = 5, 3
"""The tokens of the check at start-up."""


@dataclass
class _Sequence:
    tokens: list[int]
    cached: int = 0
    cache: dict[str, Any] = field(default_factory=dict)
    """The model's own cache, under the name of the argument that takes it."""


class PlainRunner:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._sampler = model, Sampler()
        self._switch = rotary_switch(model.config) or 0
        self._dynamic = has_dynamic_rotary(model.config)
        self._parameters = inspect.signature(model.forward).parameters
        self._uses_cache = True

    def check(self) -> None:
        """Raises `EngineError` unless the model continues a text. One whose cache is at fault goes without it."""
        name, vocabulary = type(self._model).__name__, self._model.config.get_text_config().vocab_size
        tokens = [(vocabulary // 4 + step) % vocabulary for step in range(_PROMPT + _ANSWER)]
        with suppress(Exception):  # Whatever failed is tried again below.
            if self._continues(tokens):
                return
        self._uses_cache = False
        try:
            is_causal = self._continues(tokens)
        except Exception as error:  # An unknown architecture can fail in any way.
            raise EngineError(f"{name} cannot run on text alone: {error}") from error
        if not is_causal:
            raise EngineError(f"{name} is not a causal language model: its logits depend on later tokens")
        logger.warning("The cache of %s does not work, so each new token runs its whole text again.", name)

    def _continues(self, tokens: list[int]) -> bool:
        """Whether token by token gives the logits of one pass. Rounding could hide that in all but plain float32."""
        sequence = _Sequence(tokens[:_PROMPT])
        rows = [self._catch_up(sequence)[0], *self._append(sequence, tokens[_PROMPT:], Completion(0))]
        if self._model.dtype != torch.float32 or getattr(self._model.config, "quantization_config", None):
            return True
        whole = self._model(input_ids=torch.tensor([tokens], device=self._model.device), use_cache=False)
        expected = whole.logits[0, -len(rows) :]
        # Logits that are no numbers tell nothing here. They fail each row by name.
        return not (torch.stack(rows) - expected).norm() > 1e-3 * expected.norm()

    def run(self, request: Request, span: int) -> Completion:
        try:
            return self._decode(request, span)
        finally:
            if self._dynamic:
                # The model keeps the frequencies of its longest sequence so far, until it sees a short one.
                self._catch_up(_Sequence([0]))

    def _decode(self, request: Request, span: int) -> Completion:
        generation = Generation(request, span)
        completion = generation.completion
        sequence, feed = _Sequence(request.prompt.tolist()), generation.start()
        after_prompt, completion.computed_tokens = self._catch_up(sequence)
        while True:
            if feed.replaces_last:  # Not every cache can step back.
                sequence = _Sequence(sequence.tokens[:-1])
            logits = [after_prompt, *self._append(sequence, feed.tokens, completion)]
            readings = []
            if feed.reads and (search := feed.reads[-1].search):
                readings = [self._search(search, sequence, logits[-1], completion)]
            elif feed.reads:
                readings, _ = self._sampler.read(torch.stack(logits[-len(feed.reads) :]), feed.reads).wait()
            if (following := generation.advance(readings)) is None:
                return completion
            is_promised = following is AS_PROMISED
            feed = Feed([readings[-1].token], [feed.reads[-1].following()]) if is_promised else following

    def _search(self, search: Search, prompt: _Sequence, after_prompt: Tensor, completion: Completion) -> Reading:
        """Each move goes on from a copy of its origin's sequence."""
        searches, sequences = Searches(1), {-1: prompt}
        ways, logits, names = searches.ways(searches.start([0], [search]), np.ones(1, np.int64)), [after_prompt], [-1]
        while True:
            _, logprobs = self._sampler.read(torch.stack(logits), (), Scored(ways.queries, ways.tokens)).wait()
            if ended := searches.receive(ways, logprobs, np.array(names)):
                return ended[0]
            moves = searches.choose(search.trie.size, np.array([search.trie.size]))
            runs, logits, names = np.split(searches.tokens(moves)[0], moves.counts.cumsum()[:-1]), [], []
            for origin, tokens in zip(moves.paths.origins.tolist(), runs, strict=True):
                names.append(len(sequences))
                sequences[names[-1]] = sequence = copy.deepcopy(sequences[origin])
                logits += self._append(sequence, tokens.tolist(), completion)
            searches.commit(moves)
            ways = searches.ways(moves.paths, moves.counts)
            completion.decode_steps += 1

    def _append(self, sequence: _Sequence, tokens: Sequence[int], completion: Completion) -> list[Tensor]:
        """The logits after each token. They run one at a time: recurrent caches take no more once they hold a state."""
        logits = []
        for token in tokens:
            sequence.tokens.append(token)
            row, count = self._catch_up(sequence)
            logits.append(row)
            completion.decode_tokens += count
        return logits

    def _catch_up(self, sequence: _Sequence) -> tuple[Tensor, int]:
        """Run the tokens that the cache lacks. Returns the last one's logits, and how many ran."""
        if not sequence.cache or self._outdates_keys(sequence):
            sequence.cached, sequence.cache = 0, {}
        tokens = torch.tensor([sequence.tokens[sequence.cached :]], device=self._model.device)
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}
        with float32_head(self._model):
            output = self._model(input_ids=tokens, use_cache=self._uses_cache, **sequence.cache, **last_only)
        sequence.cached = len(sequence.tokens)
        names = _CACHE_NAMES if self._uses_cache else ()
        sequence.cache = {name: output[name] for name in names if name in self._parameters and name in output}
        return output.logits[0, -1].float(), tokens.shape[1]

    def _outdates_keys(self, sequence: _Sequence) -> bool:
        """Whether the sequence has just outgrown its keys' frequencies. Dynamic scaling keeps its keys regardless."""
        return not self._dynamic and sequence.cached <= self._switch < len(sequence.tokens)
