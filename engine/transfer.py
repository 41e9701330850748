"""Copies between host and device that do not make the host wait for a CUDA device. On others they block."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on the host, contiguous, and pinned if they are bound for a GPU."""
    tensor = torch.as_tensor(values, dtype=dtype).contiguous()
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=device.type == "cuda")


class Download:
    """A copy to the host. Waiting for it does not wait for work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> NDArray[Any]:
        if self._done:
            self._done.synchronize()
        return self._copy.numpy()
