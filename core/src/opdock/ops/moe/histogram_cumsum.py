"""histogram, the running sums and round_up: the steps from expert ids to end offsets."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from opdock.ops.indices import INT32_MAX, INTEGERS, check_at_least, check_integer
from opdock.ops.moe import index_samples
from opdock.plugin import Call, RowAccess, TensorMeta, like
from opdock.runtime.define import define_op

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _check_rows(call: Call) -> None:
    check_integer(call, "x")
    if call["x"].ndim not in (1, 2):
        raise call.error("x", f"has shape {list(call['x'].shape)}", "[length] or [rows, length]")


def _check_histogram(call: Call) -> None:
    _check_rows(call)
    check_at_least(call, "max_val", 1)
    length = call["x"].shape[-1]
    if isinstance(length, int) and length > INT32_MAX:
        raise call.error("x", f"has rows of {length} elements", f"at most {INT32_MAX}, as counts are int32")


def _counts(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([*call["x"].shape[:-1], call["max_val"]], torch.int32)


@define_op(
    "moe.histogram",
    check=_check_histogram,
    outputs={"counts": _counts},
    describe=lambda call: [RowAccess("scatter", _counts(call).numel, 1, call["x"].numel, torch.int32, combine="sum")],
    differentiable=(),
    dtypes=INTEGERS,
    samples=index_samples.histogram,
    workload=index_samples.histogram_workload,
)
def histogram(x: Tensor, max_val: int) -> Tensor:
    """How often each value in [0, max_val) occurs in each row of `x`, as int32. Other values are ignored."""
    values = (x if x.ndim == 2 else x[None]).long()
    rows, counted = values.shape[0], (values >= 0) & (values < max_val)
    places = torch.where(counted, values, 0) + torch.arange(rows, device=x.device)[:, None] * max_val
    counts = values.new_zeros(rows * max_val).index_add(0, places.flatten(), counted.flatten().long())
    return counts.view(*x.shape[:-1], max_val).int()


def _check_cumsum(call: Call) -> None:
    _check_rows(call)
    if call["x"].ndim == 2 and call["dim"] != 1:
        raise call.error("dim", f"is {call['dim']}", "1, as `x` has 2 dimensions")


def _define_cumsum(name: str) -> Callable[[_Function], _Function]:
    return define_op(
        name,
        check=_check_cumsum,
        outputs={"out": like("x")},
        differentiable=(),
        dtypes=INTEGERS,
        samples=index_samples.cumsum,
        workload=index_samples.cumsum_workload,
    )


@_define_cumsum("moe.inclusive_cumsum")
def inclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    """Each row's running sum, in the dtype of `x`, which wraps. `dim` must be 1 for a 2-D `x`; a 1-D one ignores it."""
    return x.long().cumsum(-1).to(x.dtype)


@_define_cumsum("moe.exclusive_cumsum")
def exclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    """As `inclusive_cumsum`, with each element left out of its own sum."""
    return x.long().cumsum(-1).to(x.dtype) - x


def _check_round_up(call: Call) -> None:
    if not 1 <= call["value"] <= INT32_MAX:
        raise call.error("value", f"is {call['value']}", f"1 to {INT32_MAX}")


@define_op(
    "moe.round_up",
    check=_check_round_up,
    outputs={"out": like("x")},
    differentiable=(),
    dtypes=[torch.int32],
    argument_dtypes={"x": [torch.int32]},
    samples=index_samples.round_up,
    workload=index_samples.round_up_workload,
    needs_kernel=False,
)
def round_up(x: Tensor, value: int) -> Tensor:
    """`trunc((x + value - 1) / value) * value`: for a count, the least multiple of `value` that holds it."""
    raised = x.long() + (value - 1)  # it may pass int32 where the result does not
    return (raised.div(value, rounding_mode="trunc") * value).int()
