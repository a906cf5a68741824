"""Finds the bin that a position lies in."""

import triton
import triton.language as tl


@triton.jit
def bins_before(
    ENDS: tl.tensor, stride: tl.tensor, bins: tl.tensor, steps: tl.tensor, position: tl.tensor,
    MASK: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """How many bins end at or before each int64 position: from 0 to `bins`, whatever they hold.

    `steps` is `bins.bit_length()`. With MASK, only those bits of each end count.
    """
    owner = tl.zeros_like(position)
    for step in range(steps):
        further = owner + (tl.full([], 1, tl.int64) << (steps - 1 - step))
        end = tl.load(ENDS + (further - 1) * stride, further <= bins)
        if MASK is not None:
            end = end & MASK
        owner = tl.where((further <= bins) & (end <= position), further, owner)
    return owner
