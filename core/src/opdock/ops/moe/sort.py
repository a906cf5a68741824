"""sort: a stable sort of integers by their low bits."""

import torch
from torch import Tensor

from opdock.ops.indices import INTEGERS, check_integer, check_shape
from opdock.ops.moe import index_samples
from opdock.plugin import Call, RowAccess, like
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    check_integer(call, "x")
    check_shape(call, "x", "length")
    info, count = torch.iinfo(call.dtype), call["x"].numel
    if call["end_bit"] is not None and not 0 <= call["end_bit"] <= info.bits:
        raise call.error("end_bit", f"is {call['end_bit']}", f"None or 0 to {info.bits}, as `x` has dtype {call.dtype}")
    if isinstance(count, int) and count > info.max + 1:  # a symbolic size is checked when the graph runs
        raise call.error("x", f"has {count} elements", f"at most {info.max + 1}, as the indices are {call.dtype} too")


@define_op(
    "moe.sort",
    check=_check,
    outputs={"values": like("x"), "indices": like("x")},
    describe=lambda call: [RowAccess("scatter", call["x"].numel, 1, call["x"].numel, call.dtype, order="unique")],
    differentiable=(),
    dtypes=INTEGERS,
    samples=index_samples.sort,
    workload=index_samples.sort_workload,
)
def sort(x: Tensor, end_bit: int | None = None) -> tuple[Tensor, Tensor]:
    """The values in stable ascending order, and where each came from, both in the dtype of `x`.

    With `end_bit` below the dtype's width the key is `x mod 2**end_bit`, and the values still come back whole.
    """
    if end_bit is None or end_bit == torch.iinfo(x.dtype).bits:
        values, indices = x.sort(stable=True)
    else:
        indices = (x & (2**end_bit - 1)).sort(stable=True).indices
        values = x.index_select(0, indices)
    return values, indices.to(x.dtype)
