"""The running state of a reduction, a pair of values, for each KIND.

"sum" and "top" use the first alone. "weighted" is two sums. "first" is a maximum and the lowest edge that reached it,
"split" a maximum and how many did, and "softmax" a maximum and the sum of exp(term - maximum). NaN beats any number.
"""

import triton
import triton.language as tl

_NO_EDGE = tl.constexpr(2**31 - 1)


@triton.jit
def identity(KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.full([], 0 if KIND == "sum" or KIND == "weighted" else float("-inf"), tl.float32)
    if KIND == "first" or KIND == "split":
        second = tl.full([], _NO_EDGE if KIND == "first" else 0, tl.int32)
    else:
        second = tl.full([], 0, tl.float32)
    return first, second


@triton.jit
def _rescaled(total: tl.tensor, own_top: tl.tensor, top: tl.tensor) -> tl.tensor:
    return total * tl.exp(own_top - tl.where(top == float("-inf"), 0.0, top))


@triton.jit
def _reaches(value: tl.tensor, top: tl.tensor) -> tl.tensor:
    return (value == top) | (value != value)


@triton.jit
def merged(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The state (a, b) with (c, d) taken in."""
    if KIND == "sum":
        a += c
    elif KIND == "weighted":
        a, b = a + c, b + d
    else:
        top = tl.maximum(a, c, propagate_nan=tl.PropagateNan.ALL)
        if KIND == "first":
            b = tl.minimum(tl.where(_reaches(a, top), b, _NO_EDGE), tl.where(_reaches(c, top), d, _NO_EDGE))
        elif KIND == "split":
            b = tl.where(_reaches(a, top), b, 0) + tl.where(_reaches(c, top), d, 0)
        elif KIND == "softmax":
            b = _rescaled(b, a, top) + _rescaled(d, c, top)
        a = top
    return a, b


@triton.jit
def collapsed(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The states along axis 1 merged into one. The axis stays, with size 1."""
    if a.shape[1] == 1:
        first, second = a, b
    elif KIND == "sum" or KIND == "weighted":
        first, second = tl.sum(a, 1, keep_dims=True), tl.sum(b, 1, keep_dims=True)
    else:
        first = tl.max(tl.where(a == a, a, float("-inf")), 1, keep_dims=True)
        first = tl.where(tl.max((a != a).to(tl.int32), 1, keep_dims=True) > 0, float("nan"), first)
        same = _reaches(a, first)
        if KIND == "first":
            second = tl.min(tl.where(same, b, _NO_EDGE), 1, keep_dims=True)
        elif KIND == "split":
            second = tl.sum(tl.where(same, b, 0), 1, keep_dims=True)
        else:
            # The choice keeps the product from fusing into the sum, which would round it differently in each thread.
            second = tl.sum(tl.where(b == 0, 0.0, _rescaled(b, a, first)), 1, keep_dims=True)
    return first, second


@triton.jit
def weighted_mean(sums: tl.tensor, weights: tl.tensor, total: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """`total / weight`, corrected from their parts along axis 1. A softmax's gradient cancels against this mean."""
    weight = tl.where(weight == 0, 1.0, weight)
    mean = total / weight
    error = tl.sum(sums - mean * weights, 1, keep_dims=True) / weight
    return tl.where(error == error, mean + error, mean)
