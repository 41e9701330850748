"""Float32 logits from a stock model in 16 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from prefixflow.engine.precision import float32_linear


def logit_layers(model: PreTrainedModel) -> list[Any]:
    """The linear layers whose results are logits, and must not be rounded."""
    head: Any = model.get_output_embeddings()
    vocabulary = model.config.get_text_config().vocab_size
    # An adapter wraps the layer. One that has its own `forward` already is offloaded, and has no weight to read.
    return [
        layer
        for layer in (() if head is None else head.modules())
        if type(layer) is nn.Linear and layer.out_features >= vocabulary and "forward" not in vars(layer)
    ]


@contextmanager
def float32_head(model: PreTrainedModel) -> Iterator[None]:
    """Within it the output layer does not round, so the model's own soft cap or scale follows in float32 too."""
    layers = logit_layers(model)
    for layer in layers:
        layer.forward = partial(float32_linear, weight=layer.weight, bias=layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
