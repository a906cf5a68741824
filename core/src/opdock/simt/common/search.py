"""Finds the bin that a position lies in."""

import triton
import triton.language as tl


@triton.jit
def bins_before(
    ENDS: tl.tensor, stride: tl.tensor, bins: tl.tensor, steps: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """How many bins end at or before each int64 position: from 0 to `bins`, whatever they hold.

    `steps` is `bins.bit_length()`.
    """
    owner = tl.zeros_like(position)
    for step in range(steps):
        further = owner + (tl.full([], 1, tl.int64) << (steps - 1 - step))
        end = tl.load(ENDS + (further - 1) * stride, further <= bins)
        owner = tl.where((further <= bins) & (end <= position), further, owner)
    return owner
