"""The fallback: one request at a time through transformers' own attention and cache, with nothing shared."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefixflow.engine.decoding.decoder import Branch
from prefixflow.engine.decoding.sampler import read_logits
from prefixflow.engine.models.config import has_dynamic_rotary, rotary_switch
from prefixflow.engine.models.head import float32_head
from prefixflow.engine.request import Completion, Generation, Request

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Sequence:
    tokens: list[int]
    cached: int = 0
    cache: dict[str, Any] = field(default_factory=dict)
    """The model's own cache, under the name of the argument that takes it."""


class PlainRunner:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._switch = rotary_switch(model.config) or 0
        self._dynamic = has_dynamic_rotary(model.config)
        self._parameters = inspect.signature(model.forward).parameters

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
        trunk = _Sequence(request.prompt.tolist())
        sequences: dict[Branch | None, _Sequence] = {None: trunk}
        feeds = generation.start()
        after_prompt, completion.computed_tokens = self._catch_up(trunk)
        while True:
            readings = []
            for feed in feeds:
                sequence, logits = _sequence_of(feed.branch, sequences), [after_prompt]
                # One at a time: recurrent caches take no more once they hold a state.
                for token in feed.tokens:
                    sequence.tokens.append(token)
                    row, count = self._catch_up(sequence)
                    logits.append(row)
                    completion.decode_tokens += count
                if feed.reads:
                    readings += read_logits(torch.stack(logits[-len(feed.reads) :]), feed.reads)
            if not (feeds := generation.advance(readings)):
                return completion

    def _catch_up(self, sequence: _Sequence) -> tuple[Tensor, int]:
        """Run the tokens that the cache lacks. Returns the last one's logits, and how many ran."""
        if not sequence.cache or self._outdates_keys(sequence):
            sequence.cached, sequence.cache = 0, {}
        tokens = torch.tensor([sequence.tokens[sequence.cached :]], device=self._model.device)
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}
        with float32_head(self._model):
            output = self._model(input_ids=tokens, use_cache=True, **sequence.cache, **last_only)
        sequence.cached = len(sequence.tokens)
        sequence.cache = {name: output[name] for name in _CACHE_NAMES if name in self._parameters and name in output}
        return output.logits[0, -1].float(), tokens.shape[1]

    def _outdates_keys(self, sequence: _Sequence) -> bool:
        """Whether the sequence has just outgrown its keys' frequencies. Dynamic scaling keeps its keys regardless."""
        return not self._dynamic and sequence.cached <= self._switch < len(sequence.tokens)


def _sequence_of(branch: Branch | None, sequences: dict[Branch | None, _Sequence]) -> _Sequence:
    """A branch's sequence. A new one starts as a copy of its parent's."""
    if branch is not None and branch not in sequences:
        sequences[branch] = copy.deepcopy(_sequence_of(branch.parent, sequences))
    return sequences[branch]
