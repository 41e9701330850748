"""The fused forward's work between matrix products, in plain PyTorch. `kernels/layers.py` has the Triton twins."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from prefixflow.engine.kv import LayerKV


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Rotation(NamedTuple):
    """Each is [tokens, head size] in float32, with two equal halves."""

    cos: Tensor
    sin: Tensor


class Ops(Protocol):
    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `hidden` [tokens, width] in place, and return its RMS norm."""

    def rotate_and_store(
        self, heads: Tensor, rotation: Rotation, norms: tuple[Norm, Norm] | None, slots: Tensor, kv: LayerKV
    ) -> Tensor:
        """Store the keys and values of `heads` [tokens, query, key and value heads, size], and return the queries.

        Queries and keys are normalized by `norms`, if there are any, and rotated. `heads` may be overwritten.
        """

    def gate(self, both: Tensor) -> Tensor:
        """SwiGLU: `both` [tokens, 2 width] to [tokens, width]. It may be overwritten."""


class TorchOps:
    def add_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            hidden += update
        return _normalized(hidden, norm).to(hidden.dtype)

    def rotate_and_store(
        self, heads: Tensor, rotation: Rotation, norms: tuple[Norm, Norm] | None, slots: Tensor, kv: LayerKV
    ) -> Tensor:
        kv_heads, half = len(kv.keys), heads.shape[2] // 2
        turning, values = heads[:, :-kv_heads], heads[:, -kv_heads:]
        if norms:
            parts = turning[:, :-kv_heads], turning[:, -kv_heads:]
            turning = torch.cat([_normalized(part, norm) for part, norm in zip(parts, norms, strict=True)], dim=1)
        turned, sin = turning * rotation.cos[:, None], rotation.sin[:, None, :half]
        turned[..., :half].addcmul_(turning[..., half:], sin, value=-1)
        turned[..., half:].addcmul_(turning[..., :half], sin)
        kv.write(slots, turned[:, -kv_heads:].transpose(0, 1), values.transpose(0, 1))
        return turned[:, :-kv_heads].to(heads.dtype)

    def gate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=1)
        return silu(gate).mul_(up)


def _normalized(rows: Tensor, norm: Norm) -> Tensor:
    """In float32."""
    length: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(rows.shape[-1]).add_(norm.epsilon).rsqrt_()
    return (rows * scale).mul_(norm.weight)
