"""How a model will run and what memory it takes, as plain numbers."""

from dataclasses import dataclass

_STATE_COPIES = 2
"""A state exists twice while a step moves it on."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    shares: bool | None
    """None if only the loaded model can tell."""
    reason: str | None = None
    """Why it does not, or why that is not known."""
    shares_up_to: int | None = None
    """The length past which a request runs alone all the same."""
    forward: str
    """`fused` or `stock`."""
    quantization: str | None
    weight_bytes: int | None
    """In the run's dtype. A quantized model takes less for as long as its library keeps the weights packed."""
    kv_bytes_per_token: int
    state_bytes: int = 0
    """What the recurrent layers remember of one sequence."""

    def kv_memory(self, tokens: int, states: int) -> int:
        """The `kv_memory` that holds so many of each. The inverse of `divide_memory`."""
        kv = tokens * self.kv_bytes_per_token
        if not (self.shares and self.state_bytes):
            return kv + self.state_bytes
        return 2 * max(kv, states * _STATE_COPIES * self.state_bytes)


def divide_memory(kv_memory: int, state_bytes: int) -> tuple[int, int]:
    """For a recurrent model: half as the bytes of the KV pool, and half as a number of states."""
    return kv_memory // 2, kv_memory // 2 // (_STATE_COPIES * state_bytes)
