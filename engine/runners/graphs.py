"""Runs decode and small mixed steps as CUDA graphs, with the tree's attention inside them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prefixflow.engine.attention.tiled import Kernel, TiledAttention
from prefixflow.engine.kv import KVPool
from prefixflow.engine.models.fused import FusedModel
from prefixflow.engine.models.model import Inputs
from prefixflow.engine.runners.buffers import StepLayout
from prefixflow.engine.runners.eager import Runner, with_picks
from prefixflow.engine.step import Step
from prefixflow.engine.transfer import staged, upload

BUCKETS = (1, 2, 4, 8, 16, 32, *range(64, 512, 64), *range(512, 2049, 128))
"""Sizes in tokens. Beyond the last, a step's arithmetic hides its launches."""

Replay = Callable[[], Tensor]


@dataclass(frozen=True)
class _Bucket:
    layout: StepLayout
    buffer: Tensor
    tokens: Tensor
    replay: Replay


class GraphRunner:
    """On a CPU nothing can be captured, and the same padded step runs eagerly. The pool's last slot takes padding."""

    def __init__(self, model: FusedModel, pool: KVPool, max_tokens: int, eager: Runner) -> None:
        self._model, self._pool, self._eager = model, pool, eager
        keys = pool[0].keys
        self._device, self._spare_slot = keys.device, keys.shape[1] - 1
        self._tiling = Kernel.choose(model.query_heads, len(keys), keys.shape[2], keys.dtype, keys.device).tiling
        self._capture = _recorder(keys.device)
        sizes = [size for below, size in zip((0, *BUCKETS), BUCKETS, strict=False) if below < max_tokens]
        # The largest is captured first, so that the others fit in the memory that it leaves behind.
        self._buckets = [self._bucket(size) for size in reversed(sizes)][::-1]

    def __call__(self, step: Step, picks: Tensor | None = None) -> Tensor:
        if len(step.tokens) > self._buckets[-1].layout.tokens:
            return self._eager(step, picks)
        plan = self._tiling.plan(step)
        bucket = next((bucket for bucket in self._buckets if bucket.layout.holds(plan)), None)
        if bucket is None:
            return self._eager(step, picks)
        packed = bucket.layout.pack(step, plan, self._spare_slot)
        bucket.buffer.copy_(staged(packed, self._device), non_blocking=True)
        if picks is not None:
            bucket.tokens.copy_(with_picks(bucket.tokens, picks))
        # The output layer stays outside, so that it runs on the rows that are read and on no padding.
        return self._model.logits(bucket.replay(), upload(step.logit_rows, self._device))

    def _bucket(self, size: int) -> _Bucket:
        layout = StepLayout(size, self._tiling)
        buffer = upload(layout.padding(self._spare_slot), self._device)
        tokens, positions, slots, plan = layout.views(buffer)

        def forward() -> Tensor:
            attend = TiledAttention(positions, lambda _: plan)
            return self._model.hidden(Inputs(tokens, positions, slots), self._pool, attend)

        return _Bucket(layout, buffer, tokens, self._capture(forward))


def _recorder(device: torch.device) -> Callable[[Replay], Replay]:
    """Turns functions into graphs that share their working memory, so a replay's result lasts until the next."""
    if device.type != "cuda":
        return lambda forward: forward
    # PyTorch's own stream for captures belongs to whichever card the process captured on first.
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(forward: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        # `torch.cuda.graph` does not switch back from its stream when a capture fails.
        with torch.cuda.stream(stream):
            forward()  # Kernels compile, and libraries set themselves up for this stream, outside the graph.
            # Other threads of the process, such as the orchestrator's, are no concern of the capture.
            with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                hidden = forward()

        def replay() -> Tensor:
            graph.replay()
            return hidden

        return replay

    return capture
