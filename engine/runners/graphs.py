"""Runs decode and small mixed steps as CUDA graphs, with the tree's attention inside them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prefixflow.engine.attention.tiled import Kernels, TiledAttention
from prefixflow.engine.attention.tiles import Tiling
from prefixflow.engine.kv import KVPool
from prefixflow.engine.models.model import GraphModel, Inputs
from prefixflow.engine.runners.buffers import StepLayout
from prefixflow.engine.runners.eager import Runner, with_picks
from prefixflow.engine.step import Step
from prefixflow.engine.transfer import staged, upload

BUCKETS = (1, 2, 4, 8, 16, 32, *range(64, 512, 64), *range(512, 2049, 128))
"""Sizes in tokens. Beyond the last, a step's arithmetic hides its launches."""

Replay = Callable[[], Tensor]


@dataclass(frozen=True)
class _Bucket:
    layouts: dict[Tiling, StepLayout]
    buffers: dict[Tiling, Tensor]
    """Layers whose heads differ cut a step into different tiles, so each tiling has its own copy of it."""
    tokens: Tensor
    replay: Replay


class GraphRunner:
    """On a CPU nothing can be captured, and the same padded step runs eagerly. The pool's last slot takes padding."""

    def __init__(self, model: GraphModel, pool: KVPool, kernels: Kernels, max_tokens: int, eager: Runner) -> None:
        self.steps = 0
        """Those that a graph held. The others went to `eager`."""
        self._model, self._pool, self._kernels, self._eager = model, pool, kernels, eager
        keys = pool[0].keys
        self._device, self._spare_slot = keys.device, keys.shape[1] - 1
        self._tilings = list(dict.fromkeys(kernels[kind].tiling for kind in model.kinds))
        self._capture = _recorder(keys.device)
        sizes = [size for below, size in zip((0, *BUCKETS), BUCKETS, strict=False) if below < max_tokens]
        # The largest is captured first, so that the others fit in the memory that it leaves behind.
        self._buckets = [self._bucket(size) for size in reversed(sizes)][::-1]

    def __call__(self, step: Step, picks: Tensor | None = None) -> Tensor:
        if len(step.tokens) > len(self._buckets[-1].tokens):
            return self._eager(step, picks)
        plans = {tiling: tiling.plan(step) for tiling in self._tilings}
        for bucket in self._buckets:
            if all(bucket.layouts[tiling].holds(plan) for tiling, plan in plans.items()):
                break
        else:
            return self._eager(step, picks)
        for tiling, plan in plans.items():
            packed = bucket.layouts[tiling].pack(step, plan, self._spare_slot)
            bucket.buffers[tiling].copy_(staged(packed, self._device), non_blocking=True)
        if picks is not None:
            bucket.tokens.copy_(with_picks(bucket.tokens, picks))
        # The output layer stays outside, so that it runs on the rows that are read and on no padding.
        logits = self._model.logits(bucket.replay(), upload(step.logit_rows, self._device))
        self.steps += 1
        return logits

    def _bucket(self, size: int) -> _Bucket:
        layouts = {tiling: StepLayout(size, tiling) for tiling in self._tilings}
        buffers = {tiling: upload(layout.padding(self._spare_slot), self._device) for tiling, layout in layouts.items()}
        views = {tiling: layout.views(buffers[tiling]) for tiling, layout in layouts.items()}
        tokens, positions, slots, _ = views[self._tilings[0]]

        def forward() -> Tensor:
            attend = TiledAttention(positions, lambda tiling: views[tiling][3], self._kernels)
            return self._model.hidden(Inputs(tokens, positions, slots), self._pool, attend)

        return _Bucket(layouts, buffers, tokens, self._capture(forward))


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
