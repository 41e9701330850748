"""What makes Triton's interpreter round as a card does, so that the errors measured in it are a card's."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rounded(numbers: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 `numbers` as the nearest of `dtype`. The interpreter's own cast to bfloat16 cuts the low bits off."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = numbers.to(tl.uint32, bitcast=True)
        numbers = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
    return numbers.to(dtype)
