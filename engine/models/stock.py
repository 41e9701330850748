"""Runs an unchanged transformers model on a flat row of tokens, with the tree's attention in place of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from prefixflow.engine.attention.backend import Attend, LayerKind, Scoring
from prefixflow.engine.kv import KVPool, LayerShape
from prefixflow.engine.models.config import STATE_LAYERS, sliding_window
from prefixflow.engine.models.head import float32_head
from prefixflow.engine.models.model import Inputs
from prefixflow.engine.models.recurrent import Mixers
from prefixflow.engine.states import Segment

_IMPLEMENTATION = "prefixflow"
_LAYER_KINDS = {"full_attention", "sliding_attention"}
_PLAIN_LAYERS = {"mlp", "moe"}
_HARMLESS_TENSORS = {"position_ids", "cache_position"}

_Layer = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""Queries [tokens, heads, size], and keys and values [KV heads, tokens, size], to outputs [tokens, heads, size]."""


class CannotShareError(Exception):
    """The model keeps state, or attends in a way, that the tree does not cover. The message says which."""


class StockModel:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        self.mixers = Mixers(model)
        known = _LAYER_KINDS | (STATE_LAYERS | _PLAIN_LAYERS if self.mixers else set())
        if other := sorted(set(getattr(config, "layer_types", None) or ()) - known):
            raise CannotShareError(f"it has {other[0]} layers")
        if not (model.is_backend_compatible() or self.mixers):  # Most hybrids can take it, though they do not say so.
            raise CannotShareError("its attention cannot be replaced")
        self._model = model
        self.kinds: list[LayerKind] = []
        zero = torch.zeros(1, dtype=torch.int64, device=model.device)
        with self.mixers.following([Segment(1)]):
            self._call(zero, zero, zero, self._note_kind)
        if len(self.kinds) < (1 if self.mixers else config.num_hidden_layers):
            raise CannotShareError("some of its layers are recurrent, in a way that cannot be continued")

    @property
    def kv_shapes(self) -> list[LayerShape]:
        return [kind.shape for kind in self.kinds]

    def forward(self, inputs: Inputs, logit_rows: Tensor, pool: KVPool, attend: Attend) -> Tensor:
        tokens, positions, slots, segments = inputs
        layers = iter(pool)

        def layer(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            kv = next(layers)
            kv.write(slots, keys, values)
            return attend(queries, kv, scoring)

        with self.mixers.following(segments):
            return self._call(tokens, positions, logit_rows, layer)

    def _note_kind(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        shape = LayerShape(len(keys), keys.shape[-1], values.shape[-1])
        self.kinds.append(LayerKind.of(queries.shape[1], shape, scoring))
        return queries.new_zeros(*queries.shape[:2], values.shape[-1])

    def _call(self, tokens: Tensor, positions: Tensor, logit_rows: Tensor, layer: _Layer) -> Tensor:
        config = self._model.config.get_text_config()
        # Swapped for this call only, so that the model still works for whoever else holds it.
        own, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
        try:
            with float32_head(self._model):
                output = self._model(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    logits_to_keep=logit_rows,
                    use_cache=False,
                    tree_layer=layer,
                )
        finally:
            config._attn_implementation = own
        logits: Tensor = output.logits[0].float()
        return logits


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layer: _Layer,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls, with each tensor [1, heads, tokens, size]."""
    for name, option in {**options, "attention_mask": attention_mask}.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise CannotShareError(f"its attention takes {name}")
    layer: Any = module
    if not options.get("is_causal", getattr(layer, "is_causal", True)):
        raise CannotShareError("its attention is not causal")
    # Some models leave the window to the mask, which transformers does not build for this back end.
    window = options.get("sliding_window") or sliding_window(layer.config, layer.layer_idx)
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, window, softcap, s_aux)
    return tree_layer(query[0].transpose(0, 1), key[0], value[0], scoring)[None], None


AttentionInterface.register(_IMPLEMENTATION, _tree_attention)
