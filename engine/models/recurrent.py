"""Runs a model's recurrent layers over a step's segments, each from its own state, through transformers' cache."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from prefixflow.engine.states import Segment, State, Trail

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_TENSORS = ("conv_states", "recurrent_states")
_SHORTEST_CHUNK, _LONGEST_CHUNK = 16, 64
"""A scan pads each row to whole chunks, and its work grows with their square. Their size changes no result."""
_SCANNED_ROWS = 64

Group = list[tuple[int, Segment]]
"""Segments of one length that need none of each other's states, each with the place of its first token."""


class Mixers:
    """Those modules of a model that pass a state from token to token. Each has a short convolution."""

    def __init__(self, model: PreTrainedModel) -> None:
        found = [(module, name) for module in model.modules() if (name := _cache_argument(module))]
        cache = DynamicCache(config=model.config) if found else None
        self._mixers = [_Mixer(module, argument, cache) for module, argument in found]

    def __bool__(self) -> bool:
        return bool(self._mixers)

    @property
    def state_bytes(self) -> int:
        """Known once a step has run."""
        return sum(tensor.nbytes for mixer in self._mixers for tensor in mixer.zeros)

    @contextmanager
    def following(self, segments: Sequence[Segment]) -> Iterator[None]:
        """Within it the model takes its flat row of tokens for these segments."""
        groups = _groups(segments) if self._mixers else []
        try:
            for mixer in self._mixers:
                vars(mixer.module)["forward"] = partial(mixer, groups)
            yield
        finally:
            for mixer in self._mixers:
                mixer.restore()


class _Mixer:
    def __init__(self, module: Any, argument: str, cache: Any) -> None:
        self.module, self._index = module, int(module.layer_idx)
        self._forward, self._hooked = partial(module.forward, **{argument: cache}), vars(module).get("forward")
        self._layer, self._chunk = cache.layers[self._index], getattr(module, "chunk_size", None)
        self._places: list[tuple[dict[int, Tensor | None], int]] = []
        """Where the cache keeps each tensor of the state."""
        self.zeros: list[Tensor] = []

    def restore(self) -> None:
        vars(self.module).pop("forward", None)
        vars(self.module).update({"forward": self._hooked} if self._hooked else {})
        if self._chunk:
            self.module.chunk_size = self._chunk

    def __call__(self, groups: Sequence[Group], hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """`hidden_states` [1, tokens, size] to outputs of that shape."""
        if not self.zeros:
            self._find_state(hidden_states[:, :1].repeat(1, 2, 1))
        outputs: dict[int, Tensor] = {}
        for group in groups:
            rows = self._run(torch.stack([self._inputs(hidden_states[0], *member) for member in group]), group)
            outputs |= {first: row[-segment.tokens :] for (first, segment), row in zip(group, rows, strict=True)}
        return torch.cat([outputs[first] for first in sorted(outputs)])[None]

    def _find_state(self, tokens: Tensor) -> None:
        self._forward(tokens)
        held = [getattr(self._layer, name) for name in _TENSORS]
        self._places = [(tensors, key) for tensors in held for key in tensors if tensors[key] is not None]
        self.zeros = [torch.zeros_like(tensor[0]) for tensor in self._take_state()]

    def _inputs(self, flat: Tensor, first: int, segment: Segment) -> Tensor:
        own = flat[first : first + segment.tokens]
        return torch.cat([segment.before.layers[self._index], own]) if segment.before else own

    def _run(self, inputs: Tensor, group: Group) -> Tensor:
        """`inputs` is [rows, tokens, size]. Stacking copies the states, which transformers changes in place."""
        sources = [segment.source.layers[self._index] if segment.source else self.zeros for _, segment in group]
        for (tensors, key), parts in zip(self._places, zip(*sources, strict=True), strict=True):
            tensors[key] = torch.stack(parts)
        if self._chunk:
            fitting = max(_SHORTEST_CHUNK, 1 << (inputs.shape[1] - 1).bit_length())
            self.module.chunk_size = min(self._chunk, _LONGEST_CHUNK, fitting)
        outputs: Tensor = self._forward(inputs)
        states = zip(*(tensor.unbind() for tensor in self._take_state()), strict=True)
        for (_, segment), row, state in zip(group, inputs, states, strict=True):
            if isinstance(target := segment.target, Trail):
                target.layers[self._index] = row
            elif target:  # A view would keep its whole group's states alive.
                target.layers[self._index] = [tensor.clone() for tensor in state] if target.is_saved else state
        return outputs

    def _take_state(self) -> list[Tensor]:
        taken = [tensors[key] for tensors, key in self._places]
        for tensors, key in self._places:
            tensors[key] = None
        return [tensor for tensor in taken if tensor is not None]


def _cache_argument(module: nn.Module) -> str | None:
    if not (hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())):
        return None
    return next(filter(inspect.signature(module.forward).parameters.__contains__, _CACHE_ARGUMENTS), None)


def _groups(segments: Sequence[Segment]) -> list[Group]:
    """In an order in which each state is filled before it is read."""
    waves: dict[State | Trail | None, int] = {}
    found: defaultdict[tuple[int, int], Group] = defaultdict(list)
    for first, segment in zip(accumulate((each.tokens for each in segments), initial=0), segments, strict=False):
        wave = waves.get(segment.source, 0)
        if segment.target:
            waves[segment.target] = wave + 1
        found[wave, segment.tokens + (segment.before.length if segment.before else 0)].append((first, segment))
    groups = []
    for (_, length), group in sorted(found.items(), key=lambda item: item[0]):
        size = len(group) if length == 1 else _SCANNED_ROWS
        groups += [group[start : start + size] for start in range(0, len(group), size)]
    return groups
