"""Runs an unchanged transformers model on a flat row of tokens, with the tree's attention in place of its own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from prefixflow.engine.attention.backend import Attend, LayerKind, Scoring
from prefixflow.engine.kv import KVPool, LayerShape
from prefixflow.engine.models.config import STATE_LAYERS
from prefixflow.engine.models.head import float32_head
from prefixflow.engine.models.masks import CannotShareError, Reach, describe_mask, reach_of
from prefixflow.engine.models.model import Inputs
from prefixflow.engine.models.recurrent import Mixers
from prefixflow.engine.states import Segment

_IMPLEMENTATION = "prefixflow"
_SURVEY = "prefixflow_survey"
"""The same attention, for one call at start-up in which transformers also asks for masks."""
_LAYER_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
_PLAIN_LAYERS = {"mlp", "moe"}
_HARMLESS_TENSORS = {"position_ids", "cache_position", "logits_to_keep"}

_Layer = Callable[[Any, Tensor, Tensor, Tensor, Tensor | None, Scoring], Tensor]
"""A module, its queries, keys and values, each [1, heads, tokens, size], and its mask, to [tokens, heads, size]."""
_LAYER: ContextVar[_Layer] = ContextVar("layer")
"""Not every model hands its own arguments down to its attention."""


class _Use(NamedTuple):
    """How one call of attention uses the pool."""

    layer: int
    writes: bool
    """False if it reads the keys and values of an earlier call."""
    reach: Reach


class StockModel:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        self.mixers = Mixers(model)
        known = _LAYER_KINDS | (STATE_LAYERS | _PLAIN_LAYERS if self.mixers else set())
        if other := sorted(set(getattr(config, "layer_types", None) or ()) - known):
            raise CannotShareError(f"it has {other[0]} layers")
        if not _may_take_attention(model):
            raise CannotShareError("its attention cannot be replaced")
        self._model = model
        self.kinds: list[LayerKind] = []
        self._uses: list[_Use] = []
        self._survey()
        if not self._uses:
            raise CannotShareError("it has no attention that can be replaced")
        if not self.mixers and len(self._uses) < config.num_hidden_layers:
            raise CannotShareError("some of its layers neither attend nor keep a state that can be continued")

    @property
    def kv_shapes(self) -> list[LayerShape]:
        return [kind.shape for kind in self.kinds]

    def forward(self, inputs: Inputs, logit_rows: Tensor, pool: KVPool, attend: Attend) -> Tensor:
        tokens, positions, slots, segments = inputs
        uses = iter(self._uses)

        def layer(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, how: Scoring) -> Tensor:
            if mask is not None:
                raise CannotShareError("it makes its own attention mask")
            index, writes, (window, is_chunked) = next(uses)
            if writes:
                pool[index].write(slots, key[0], value[0])
            queries = _tempered(module, query[0].transpose(0, 1), positions)
            return attend(queries, pool[index], replace(how, window=window, is_chunked=is_chunked))

        with self.mixers.following(segments):
            return self._call(_IMPLEMENTATION, tokens, positions, logit_rows, layer)

    def _survey(self) -> None:
        """Runs one token, to learn each layer's shape and reach, and whose keys and values it reads."""
        written: dict[tuple[Tensor, Tensor, LayerKind, Reach], int] = {}  # Tensors are hashed by identity.

        def layer(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, how: Scoring) -> Tensor:
            reach, heads = reach_of(mask), query.shape[1]
            shape = LayerShape(key.shape[1], key.shape[-1], value.shape[-1])
            kind = LayerKind.of(heads, shape, replace(how, window=reach.window, is_chunked=reach.is_chunked))
            index = written.setdefault((key, value, kind, reach), len(self.kinds))
            if writes := index == len(self.kinds):
                self.kinds.append(kind)
            self._uses.append(_Use(index, writes, reach))
            return query.new_zeros(query.shape[2], heads, shape.value_size)

        zero = torch.zeros(1, dtype=torch.int64, device=self._model.device)
        with self.mixers.following([Segment(1)]), _text_masks(self._model.config.get_text_config()):
            self._call(_SURVEY, zero, zero, zero, layer)

    def _call(self, attention: str, tokens: Tensor, positions: Tensor, logit_rows: Tensor, layer: _Layer) -> Tensor:
        config = self._model.config.get_text_config()
        # Swapped for this call only, so that the model still works for whoever else holds it.
        own, config._attn_implementation = config._attn_implementation, attention
        token = _LAYER.set(layer)
        try:
            with float32_head(self._model):
                output = self._model(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    logits_to_keep=logit_rows,
                    use_cache=False,
                )
        finally:
            _LAYER.reset(token)
            config._attn_implementation = own
        logits: Tensor = output.logits[0].float()
        return logits


def _may_take_attention(model: PreTrainedModel) -> bool:
    """Many of transformers' own models can without saying so, and the probe decides. Other code has to say so."""
    is_own = type(model).__module__.startswith("transformers.")
    return model.is_backend_compatible() or (is_own and "position_ids" in inspect.signature(model.forward).parameters)


@contextmanager
def _text_masks(config: Any) -> Iterator[None]:
    """Gemma 4 lets an image's tokens see each other. Text has none, but such a mask cannot be read past its row."""
    if getattr(config, "use_bidirectional_attention", None) != "vision":
        yield
        return
    config.use_bidirectional_attention = None
    try:
        yield
    finally:
        config.use_bidirectional_attention = "vision"


def _tempered(module: Any, queries: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales the queries of its NoPE layers by their place in the row, which is not their position here."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return queries
    places = torch.stack([positions, torch.arange(len(positions), device=positions.device)])
    wanted, given = ((places + 1) // module.floor_scale).float().log1p() * module.attn_scale + 1
    tempered: Tensor = queries * (wanted / given)[:, None, None]
    return tempered.to(queries.dtype)


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls, with each tensor [1, heads, tokens, size]."""
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise CannotShareError(f"its attention takes {name}")
    if not options.get("is_causal", getattr(module, "is_causal", True)):
        raise CannotShareError("its attention is not causal")
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap=softcap, sinks=s_aux)
    return _LAYER.get()(module, query, key, value, attention_mask, scoring)[None], None


AttentionInterface.register(_IMPLEMENTATION, _tree_attention)
AttentionInterface.register(_SURVEY, _tree_attention)
AttentionMaskInterface.register(_SURVEY, describe_mask)
