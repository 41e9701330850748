"""A small check at start-up that two ways of running a model give the same logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, layer_norm, linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from prefixflow.engine.precision import float32_linear
from prefixflow.engine.runners.eager import Runner
from prefixflow.engine.slots import Extent
from prefixflow.engine.states import Segment, State
from prefixflow.engine.step import Indices, StepBuilder
from prefixflow.engine.tree import Node

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
"""For the relative error of the logits. docs/gpu.md has what rounding and a lost prefix measure on real weights."""


@dataclass(frozen=True)
class Probe:
    """Prompts with a common prefix. The prefix runs in one step, and all suffixes in the next."""

    vocabulary: int
    dtype: torch.dtype
    prefix: int = 5
    rows: int = 2
    suffix: int = 3

    @property
    def slots(self) -> int:
        return self.prefix + self.rows * self.suffix

    def own_logits(self, model: PreTrainedModel) -> Tensor:
        """What transformers gives for the suffixes, with nothing shared."""
        tokens = torch.from_numpy(self._prompts()).to(model.device)
        logits: Tensor = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return logits[:, self.prefix :].flatten(0, 1).float()

    def logits(self, runner: Runner) -> Tensor:
        prompts, size = self._prompts(), self.suffix
        prefix = Node(None, 0, self.prefix, [Extent(0, self.prefix)])
        first, second = StepBuilder(), StepBuilder()
        first.add(prefix, 0, prompts[0, : self.prefix].tolist())
        for row, suffix in enumerate(prompts[:, self.prefix :].tolist()):
            second.add(Node(prefix, self.prefix, size, [Extent(self.prefix + row * size, size)]), self.prefix, suffix)
        second.logit_rows += range(self.rows * size)
        runner(replace(first.build(), segments=[Segment(self.prefix, None, state := State())]))
        return runner(replace(second.build(), segments=[Segment(size, state)] * self.rows)).to(torch.float32, copy=True)

    def error(self, runner: Runner, expected: Tensor) -> float:
        """The distance of the runner's logits from `expected`, as a share of their spread."""
        spread = (expected - expected.mean(-1, keepdim=True)).norm()
        return float((self.logits(runner) - expected).norm() / spread)

    def check(self, runner: Runner, expected: Tensor, source: str, rounding: float = 0) -> None:
        """Raises `ArithmeticError` unless the runner gives the logits that came from `source`.

        `rounding` is an error that this model is known to show with nothing wrong.
        """
        if not self.error(runner, expected) <= max(TOLERANCE[self.dtype], 2 * rounding):
            raise ArithmeticError(f"its logits on a shared prefix differ from {source}")

    def _prompts(self) -> Indices:
        shape = (self.rows, self.prefix + self.suffix)
        prompts = np.random.default_rng(0).integers(self.vocabulary // 8, self.vocabulary // 2, shape)
        prompts[1:, : self.prefix] = prompts[0, : self.prefix]
        return prompts


class InFloat32(TorchFunctionMode):
    """Within it a 16-bit model computes in float32. Each weight is widened as it is used, and only for that long."""

    _NEED_ONE_DTYPE = frozenset({torch.addmm, torch.bmm, torch.matmul, Tensor.matmul, layer_norm})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is embedding:
            return func(*args, **kwargs).float()
        if func is linear:
            return float32_linear(*args, **kwargs)
        if func in self._NEED_ONE_DTYPE:
            args, kwargs = list(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
