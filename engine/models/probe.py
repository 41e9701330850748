"""A small check at start-up that a way of running a model gives the model's own logits."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import Backend
from prefixflow.engine.kv import make_pool
from prefixflow.engine.models.model import Model
from prefixflow.engine.slots import Extent
from prefixflow.engine.step import StepBuilder
from prefixflow.engine.tree import Node

_PREFIX, _SUFFIX = 5, 3
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
"""For the relative error of the logits. Rounding stays well below it; a lost node or position goes far above."""


class Probe:
    """Two prompts with a common prefix. The prefix runs in one step, and both suffixes in the next."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._device, self._dtype = model.device, model.dtype
        vocabulary = model.config.get_text_config().vocab_size
        self._prompts = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, (2, _PREFIX + _SUFFIX))
        self._prompts[1, :_PREFIX] = self._prompts[0, :_PREFIX]
        tokens = torch.from_numpy(self._prompts).to(self._device)
        logits: Tensor = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        self._expected = logits[:, _PREFIX:].flatten(0, 1).float()

    def passes(self, model: Model, backend: Backend) -> bool:
        pool = make_pool(model.kv_shapes, _PREFIX + 2 * _SUFFIX, self._dtype, self._device)
        prefix = Node(None, 0, _PREFIX, [Extent(0, _PREFIX)])
        first, second = StepBuilder(), StepBuilder()
        first.add(prefix, 0, self._prompts[0, :_PREFIX].tolist())
        for row, suffix in enumerate(self._prompts[:, _PREFIX:].tolist()):
            second.add(Node(prefix, _PREFIX, _SUFFIX, [Extent(_PREFIX + row * _SUFFIX, _SUFFIX)]), _PREFIX, suffix)
        second.logit_rows += range(2 * _SUFFIX)
        _, logits = (model.forward(step, pool, backend(step)) for step in (first.build(), second.build()))
        spread = (self._expected - self._expected.mean(-1, keepdim=True)).norm()
        return bool((logits.float() - self._expected).norm() <= _TOLERANCE[self._dtype] * spread)
