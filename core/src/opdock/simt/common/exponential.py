"""The exponential of a softmax, whose smallest terms do not matter."""

import triton
import triton.language as tl


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` takes three more instructions, to reach results below 2**-126."""
    return tl.exp2(x * 1.4426950408889634)
