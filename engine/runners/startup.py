"""Chooses the fastest way to run a model that passes its checks, falling back one level at a time."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import Backend, LayerKind
from prefixflow.engine.attention.native import NativeAttention
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.tile_shapes import Kernel
from prefixflow.engine.errors import EngineError
from prefixflow.engine.footprint import divide_memory
from prefixflow.engine.kv import KVPool, LayerShape, make_pool, slot_bytes
from prefixflow.engine.memory import is_out_of_memory
from prefixflow.engine.models.fused import FusedModel, can_fuse
from prefixflow.engine.models.model import GraphModel, Model
from prefixflow.engine.models.native import NativeModel
from prefixflow.engine.models.packed import packed_twin
from prefixflow.engine.models.projection import can_copy
from prefixflow.engine.models.split import SplitModel, can_split
from prefixflow.engine.models.stock import StockModel
from prefixflow.engine.ops import TorchOps
from prefixflow.engine.runners.eager import EagerRunner, Runner
from prefixflow.engine.runners.kernel_checks import OPERATIONS, check_backend, check_operation
from prefixflow.engine.runners.probe import TOLERANCE, InFloat32, Probe
from prefixflow.engine.runners.sizing import default_kv_bytes

if TYPE_CHECKING:
    from prefixflow.engine.runners.graphs import GraphRunner

logger = logging.getLogger(__name__)

_TRITON_DEVICES = {"cuda"}
"""Where `auto` tries the kernels."""
_MATRIX_UNITS = ("amx_bf16", "bf16")
"""Intel's and ARM's. PyTorch's bfloat16 products use them, and the C kernels do not."""
_PROBE_SLOTS = 32
_NATIVE_KIND = LayerKind(1, LayerShape(1, 16, 16))

_Check = Callable[[Runner], None]


@dataclass(frozen=True)
class Setup:
    runner: Runner
    pool: KVPool
    attention: str
    forward: str
    capacity: int
    slot_bytes: int
    max_tokens: int
    eager: EagerRunner
    graphs: "GraphRunner | None"
    most_states: int | None
    """None unless the model has recurrent layers."""


class Startup:
    """With `attention` as `native` or `triton`, it raises `EngineError` where `auto` falls back."""

    def __init__(self, model: PreTrainedModel, attention: str) -> None:
        self._source, self._attention = model, attention
        self._device, self._dtype = model.device, model.dtype
        self._tries_triton = attention == "triton" or (attention == "auto" and self._device.type in _TRITON_DEVICES)
        # Quantized layers may round their inputs to 16 bits or fewer, whatever the model's dtype.
        rounds_as = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype
        self._probe = Probe(model.config.get_text_config().vocab_size, rounds_as)
        self._rounding = 0.0
        """The error of this model's logits on the probe that is known to be rounding alone."""

    def set_up(self, fuse: bool, kv_memory: int | None, max_tokens: int, max_reads: int) -> Setup | None:
        """None if the model cannot run on the tree."""
        backend = self._host_backend()
        if (model := self._tree_model(fuse, backend)) is None:
            return None
        attention = "native" if backend is NativeAttention else "portable"
        kernels: dict[LayerKind, Kernel] = {}
        if self._tries_triton:
            kernels = self._kernels(model)
            check = self._whole_model_check(model, kernels)
            if kernels:
                with self._or_else("The Triton attention cannot run this model", "Using the portable back end"):
                    backend = self._tiled_backend(model, kernels, check)
                    attention = "triton" if kernels.keys() == set(model.kinds) else "triton+portable"
            if isinstance(model, FusedModel):
                self._fuse_operations(model, check)

        if kv_memory is None:
            kv_memory, max_tokens = self._measure(partial(self._runner, model, backend), max_tokens, max_reads)
        size, most_states = slot_bytes(_shapes(model), self._dtype), None
        if isinstance(model, StockModel) and model.mixers:
            kv_memory, most_states = divide_memory(kv_memory, model.mixers.state_bytes)
        try:
            eager = self._runner(model, backend, kv_memory // size)
        except RuntimeError as error:
            raise EngineError(f"no room for a KV pool of {kv_memory / 1e6:,.1f} MB: lower --kv-memory") from error

        graphs = None
        forward = "fused" if isinstance(model, FusedModel | NativeModel) else "stock"
        if attention == "triton" and (isinstance(model, FusedModel) or can_split(self._source)):
            with self._or_else("CUDA graphs cannot run this model", "Going on without them"):
                parts = model if isinstance(model, FusedModel) else SplitModel(self._source, model)
                graphs = self._graphs(parts, eager, kernels, max_tokens, check)
                forward = "graphs" if self._device.type == "cuda" else forward
        eager.steps = 0
        runner, capacity = graphs or eager, kv_memory // size
        return Setup(runner, eager.pool, attention, forward, capacity, size, max_tokens, eager, graphs, most_states)

    def _host_backend(self) -> Backend:
        is_usable = self._device.type == "cpu" and self._dtype in (torch.float32, torch.bfloat16)
        if self._attention == "native" and not is_usable:
            raise EngineError("--attention native needs float32 or bfloat16 on a CPU")
        if self._attention == "auto" and self._dtype == torch.bfloat16:
            is_usable &= not any(map(torch.cpu.get_capabilities().get, _MATRIX_UNITS))
        if is_usable and self._attention != "portable" and not self._tries_triton:
            with self._or_else("The CPU kernels cannot be used", "Going on without them, which is slower"):
                # On its own, so that a miscompiled kernel is not taken for a model that cannot share.
                check_backend(NativeAttention, _NATIVE_KIND, self._dtype, self._device)
                return NativeAttention
        return PortableAttention

    def _tree_model(self, fuse: bool, backend: Backend) -> Model | None:
        name = type(self._source).__name__
        if fuse and can_fuse(self._source):
            with self._or_else(f"The fused forward cannot run {name}", "Using the stock model", is_asked_for=False):
                is_native = backend is NativeAttention and can_copy(self._source)
                return self._checked(NativeModel if is_native else FusedModel, backend, is_packed=is_native)
        with self._or_else(f"{name} cannot share prefixes", "Requests run one at a time through transformers"):
            stock = self._checked(StockModel, backend)
            if fuse and backend is NativeAttention and can_copy(self._source):
                with self._or_else(f"The packed products cannot run {name}", "Using PyTorch's", is_asked_for=False):
                    return self._checked(lambda source: StockModel(packed_twin(source)), backend, is_packed=True)
            return stock
        return None

    def _checked(self, build: Callable[[PreTrainedModel], Model], backend: Backend, is_packed: bool = False) -> Model:
        """Raises unless the model that is built gives transformers' logits."""
        expected = self._probe.own_logits(self._source)
        if self._dtype == torch.float16 and not expected.isfinite().all():
            raise EngineError(f"{type(self._source).__name__} overflows in float16: use --dtype bfloat16 or float32")
        model = build(self._source)
        error = self._probe.error(self._runner(model, backend, 0), expected)
        is_near = error <= TOLERANCE[self._probe.dtype]
        if not (is_near or (math.isfinite(error) and self._agrees_in_float32(model, is_packed))):
            raise ArithmeticError("its logits on a shared prefix differ from its own")
        if isinstance(model, StockModel) and model.mixers:  # A single token takes another way through them.
            probe = replace(self._probe, suffix=1)
            probe.check(self._runner(model, backend, 0), probe.own_logits(self._source), "its own", error)
        self._rounding = error
        return model

    def _agrees_in_float32(self, model: Model, is_packed: bool) -> bool:
        """Tells rounding from a fault. Large key biases can make 16 bits as noisy as a lost prefix.

        Packed products may round their inputs all the same, so they keep their dtype's tolerance.
        """
        if self._dtype != torch.float32:
            with suppress(RuntimeError), InFloat32():  # Quantized layers may take nothing but 16 bits.
                pool = make_pool(_shapes(model), _PROBE_SLOTS, torch.float32, self._device)
                runner = EagerRunner(model, pool, NativeAttention if is_packed else PortableAttention)
                error = self._probe.error(runner, self._probe.own_logits(self._source))
                return error <= TOLERANCE[self._dtype if is_packed else torch.float32]
        return False

    def _kernels(self, model: Model) -> dict[LayerKind, Kernel]:
        """For each kind of layer on which the attention kernel is right, and no slower than the portable back end."""
        kernels = {}
        for kind in dict.fromkeys(model.kinds):
            with self._or_else(f"The Triton attention cannot run layers with {kind}", "They use the portable back end"):
                from prefixflow.engine.runners.tuning import tune

                if kernel := tune(kind, self._dtype, self._device, may_yield=self._attention == "auto"):
                    kernels[kind] = kernel
        return kernels

    def _whole_model_check(self, model: Model, kernels: dict[LayerKind, Kernel]) -> _Check:
        """Holds a runner to plain PyTorch, on a step of wide tiles and one of narrow tiles."""
        narrow = max((kernel.tiling.narrow for kernel in kernels.values()), default=1)
        probe = replace(self._probe, prefix=narrow + 1, suffix=1)
        expected = probe.logits(self._runner(model, PortableAttention, 0))
        return lambda runner: probe.check(runner, expected, "the portable back end's", self._rounding)

    def _tiled_backend(self, model: Model, kernels: dict[LayerKind, Kernel], check: _Check) -> Backend:
        from prefixflow.engine.attention.tiled import tiled_or_portable

        backend = partial(tiled_or_portable, device=self._device, kernels=kernels)
        check(self._runner(model, backend, 0))
        return backend

    def _fuse_operations(self, model: FusedModel, check: _Check) -> None:
        """Gives the model each Triton operation that equals its plain twin."""
        plain, model.ops = model.ops, TorchOps()
        with self._or_else("The Triton operations cannot run this model", "Using PyTorch's"):
            from prefixflow.engine.kernels.layers import TritonOps

            fused = TritonOps()
            for name in OPERATIONS:
                with self._or_else(f"The Triton operation {name} cannot run this model", "Using PyTorch's"):
                    check_operation(fused, name, model.llama)
                    setattr(model.ops, name, getattr(fused, name))
            check(self._runner(model, PortableAttention, 0))
            return
        model.ops = plain

    def _graphs(
        self,
        model: GraphModel,
        eager: EagerRunner,
        kernels: dict[LayerKind, Kernel],
        max_tokens: int,
        check: _Check,
    ) -> "GraphRunner":
        from prefixflow.engine.runners.graphs import GraphRunner

        graphs = GraphRunner(model, eager.pool, kernels, max_tokens, eager)
        check(graphs)
        graphs.steps = 0
        return graphs

    def _measure(self, runner_for: Callable[[int], Runner], max_tokens: int, max_reads: int) -> tuple[int, int]:
        """The default pool's bytes, and the token budget, which is halved until a step of that size fits."""
        while True:
            try:
                return default_kv_bytes(self._device, runner_for, max_tokens, max_reads), max_tokens
            except RuntimeError as error:
                if not is_out_of_memory(error) or max_tokens == 1:
                    raise EngineError(f"the warm-up step failed: {error}") from error
            max_tokens //= 2

    def _runner(self, model: Model, backend: Backend, capacity: int) -> EagerRunner:
        """With a new pool, which also has room for the probes and a last slot for padding."""
        slots = max(capacity, _PROBE_SLOTS) + 1
        return EagerRunner(model, make_pool(_shapes(model), slots, self._dtype, self._device), backend)

    @contextmanager
    def _or_else(self, failure: str, instead: str, is_asked_for: bool = True) -> Iterator[None]:
        """Turns any failure into a warning: an unknown architecture, compiler or driver can fail in any way."""
        try:
            yield
        except EngineError:
            raise
        except Exception as error:
            cause = _cause(error)
            if is_asked_for and self._attention in ("native", "triton"):
                raise EngineError(f"{failure}: {cause}. --attention auto would fall back.") from error
            logger.warning("%s: %s. %s.", failure, cause, instead)


def _shapes(model: Model) -> list[LayerShape]:
    return [kind.shape for kind in model.kinds]


def _cause(error: BaseException) -> str:
    """One line. Triton puts source code before its message, and CUDA puts advice on debugging after it."""
    while error.__cause__:
        error = error.__cause__
    message = str(getattr(error, "error_message", None) or error)
    return message.strip().partition("\n")[0] or type(error).__name__


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a card the current one, which is where Triton launches. On other devices it does nothing."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
