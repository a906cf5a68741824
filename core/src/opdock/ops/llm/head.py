"""What the ops that fuse a model's head share: the checks of its tensors, and the reference's loop over its chunks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opdock.ops.floats import check_floating, check_same_dtype, working_dtype
from opdock.ops.indices import check_shape
from opdock.plugin import Call, ChunkedHead, Tolerance

INPUTS = ("x", "weight", "bias")
# A gradient takes on the errors of two matrix products, each of whose operands is rounded to x's dtype.
TOLERANCE = Tolerance(half=4, full=256)
_CHUNK = 2**25  # logits at a time, of which the reference holds several copies in fp32
_MOST_ROWS = 4096  # a product that sums more of them loses precision


def check(call: Call) -> None:
    check_floating(call, "x")
    check_shape(call, "x", "rows", "hidden")
    check_same_dtype(call, "weight", "x")
    check_shape(call, "weight", "classes", call["x"].shape[1])
    if call["bias"] is not None:
        check_same_dtype(call, "bias", "x")
        check_shape(call, "bias", call["weight"].shape[0])


def check_positive(call: Call, *names: str) -> None:
    for name in names:
        if not 0 < call[name] < math.inf:
            raise call.error(name, f"is {call[name]}", "a finite number above 0")


def sweep(
    step: Callable[[slice, Tensor], Tensor | None],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: frozenset[str],
    like: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The wanted gradients of x, weight and bias in the working dtype. `step` and `like` are `ChunkedHead`'s."""
    chunk = max(1, min(_CHUNK // weight.shape[0], _MOST_ROWS, (x.shape[0] + 1) // 2))
    dtype = x.dtype if x.dtype == torch.bfloat16 else working_dtype(x.dtype)  # a mean's gradients underflow fp16
    return ChunkedHead(x, weight, bias, [name in wanted for name in INPUTS], like=like).run(step, chunk, dtype=dtype)
