"""The Llama family on the CPU's own kernels: packed weights, and no allocation in the layer loop."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefixflow.engine.attention.backend import Attend, Scoring
from prefixflow.engine.attention.native import NativeAttention
from prefixflow.engine.kv import KVPool, LayerKV
from prefixflow.engine.models.llama import Llama
from prefixflow.engine.models.model import Inputs
from prefixflow.engine.native.layers import PackedLinear, RmsNorm, floats
from prefixflow.engine.native.library import kernels
from prefixflow.engine.ops import Rotation


class _Room(NamedTuple):
    """Where a step's activations go. Each is [tokens, its width]."""

    hidden: Tensor
    normed: Tensor
    heads: Tensor
    mixed: Tensor
    gated: Tensor

    def first(self, rows: int) -> "_Room":
        return _Room(*(part[:rows] for part in self))


class NativeModel:
    """For a model on a CPU that `can_fuse`. Its activations are float32, and the next step overwrites its logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        stock: Any = model
        self._vocabulary, self._width = stock.lm_head.weight.shape
        self._llama = llama = Llama(model, lambda norm: RmsNorm(norm.weight, norm.variance_epsilon), PackedLinear)
        self._head = PackedLinear([stock.lm_head])
        self.kinds = llama.kinds
        first, mixed = llama.layers[0], llama.query_heads * llama.head_size
        widths = first.down.width, first.down.width, first.heads.width, mixed, first.gate_and_up.width
        self._room = _Room(*(floats(0, width) for width in widths))
        self._logits = floats(0, self._head.width)

    @torch.inference_mode()
    def forward(self, inputs: Inputs, logit_rows: Tensor, pool: KVPool, attend: Attend) -> Tensor:
        assert isinstance(attend, NativeAttention)
        llama, room = self._llama, self._room_for(len(inputs.tokens))
        room.hidden[:, : self._width] = llama.embed(inputs.tokens)
        rotation = llama.rotation(inputs.positions)
        if rotation.cos.shape[1] != llama.head_size:
            raise ValueError("it rotates only a part of each head")
        stream = _Stream(room, attend, llama.query_heads, rotation, inputs.slots.contiguous(), logit_rows, pool[-1])
        hidden = llama.run(stream, pool)
        if len(logit_rows) > len(self._logits):
            self._logits = floats(2 * len(logit_rows), self._head.width)
        self._head(hidden, self._logits)
        return self._logits[: len(logit_rows), : self._vocabulary]

    def _room_for(self, tokens: int) -> _Room:
        if tokens > len(self._room.hidden):
            self._room = _Room(*(floats(tokens, part.shape[1]).zero_() for part in self._room))
        return self._room.first(tokens)


@dataclass(slots=True)
class _Stream:
    """From the last layer's attention on, it holds only the `logit_rows`."""

    room: _Room
    attention: NativeAttention
    query_heads: int
    rotation: Rotation
    slots: Tensor
    logit_rows: Tensor
    last_kv: LayerKV

    def normalized(self, norm: RmsNorm) -> Tensor:
        norm(self.room.hidden, self.room.normed)
        return self.room.normed

    def queries(self, heads: PackedLinear, rows: Tensor, norms: tuple[RmsNorm, RmsNorm] | None, kv: LayerKV) -> Tensor:
        heads(rows, out := self.room.heads)
        kv_heads, capacity, size = kv.keys.shape
        kernels().rotate_and_store(
            *(out.data_ptr(), out.stride(0), self.query_heads, kv_heads, size),
            *(map(ctypes.byref, norms) if norms else (None, None)),
            *(tensor.data_ptr() for tensor in (*self.rotation, self.slots, kv.keys, kv.values)),
            *(capacity, kv.keys.dtype == torch.bfloat16, len(out), torch.get_num_threads()),
        )
        return out

    def attend(self, queries: Tensor, kv: LayerKV, scoring: Scoring) -> Tensor:
        rows = None
        if kv is self.last_kv:  # Its keys and values are all that is needed of a token without logits.
            read, rows = self.room.hidden[self.logit_rows], self.logit_rows.contiguous().numpy()
            self.room = self.room.first(len(rows))
            self.room.hidden.copy_(read)
        self.attention.into(self.room.mixed, queries, self.query_heads, kv, scoring, rows)
        return self.room.mixed

    def gated(self, gate_and_up: PackedLinear, rows: Tensor) -> Tensor:
        gate_and_up(rows, self.room.gated)
        return self.room.gated

    def add(self, linear: PackedLinear, rows: Tensor) -> None:
        linear(rows, self.room.hidden)
