"""replicate and topology: each spreads something that an expert has over the positions in its bin.

Every row of a result depends on all the bins. Where bad ones do not raise, it is NaN throughout, or -1 for integers.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import FLOATS, widen
from opdock.ops.indices import (
    INT32_MAX,
    INTEGERS,
    are_end_offsets,
    check_at_least,
    check_bins,
    check_shape,
    end_offsets,
    owners_of,
    starts_of,
)
from opdock.ops.moe import index_samples
from opdock.plugin import Call, IndexRule, RowAccess, TensorMeta
from opdock.runtime.define import define_op

_INT16_VALUES = 2**15


def _check_replicate(call: Call) -> None:
    check_bins(call, "bins")
    check_shape(call, "x", "rows", call["bins"].shape[0])
    check_at_least(call, "num_outputs", 0)


def _describe_replicate(call: Call) -> list[RowAccess]:
    rows, experts = call["x"].shape
    return [RowAccess("gather", rows * experts, 1, rows * call["num_outputs"], call.dtype, order="sorted")]


def _replicate_backward(call: Call, grad_out: Tensor, bins: Tensor) -> tuple[Tensor]:
    """Sums by doubling within each bin. `index_add` would round differently from run to run on a GPU."""
    ends, count = bins.long(), grad_out.shape[1]
    owners, sums, step = owners_of(ends, count), widen(grad_out), 1
    while step < count:
        sums = sums + F.pad(torch.where(owners[step:] == owners[:-step], sums[:, :-step], 0), (step, 0))
        step *= 2
    last = torch.where(ends > starts_of(ends), ends.clamp(0, count), 0)  # an empty bin reads the padding
    grad = F.pad(sums, (1, 0)).index_select(1, last)
    return (torch.where(are_end_offsets(ends, count), grad, torch.nan).to(grad_out.dtype),)


@define_op(
    "moe.replicate",
    check=_check_replicate,
    index_rules=lambda args: [end_offsets("bins", args["bins"], args["num_outputs"])],
    outputs={"out": lambda call: TensorMeta.contiguous([call["x"].shape[0], call["num_outputs"]], call.dtype)},
    describe=_describe_replicate,
    differentiable=["x"],
    dtypes=(*FLOATS, *INTEGERS),
    argument_dtypes={"x": (*FLOATS, *INTEGERS)},
    saves=["bins"],
    backward=_replicate_backward,
    differentiable_backward=True,
    samples=index_samples.replicate,
    workload=index_samples.replicate_workload,
)
def replicate(x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
    """[rows, experts] to [rows, num_outputs]: `x[:, e]` at each position in bin e, and zero past the last bin."""
    ends = bins.long()
    table, bad = (widen(x), torch.nan) if x.is_floating_point() else (x, -1)  # so that autograd sums in fp32
    out = F.pad(table, (0, 1)).index_select(1, owners_of(ends, num_outputs))
    return torch.where(are_end_offsets(ends, num_outputs), out, bad).to(x.dtype)


def _check_topology(call: Call) -> None:
    check_bins(call, "padded_bins")
    if not 1 <= call["block_size"] <= INT32_MAX:
        raise call.error("block_size", f"is {call['block_size']}", f"1 to {INT32_MAX}")
    check_at_least(call, "output_block_rows", 0)
    check_at_least(call, "output_block_columns", 0)
    experts, columns = call["padded_bins"].shape[0], call["output_block_columns"]
    if experts * columns > _INT16_VALUES:
        expected = f"at most {_INT16_VALUES // experts} for {experts} experts, as the column indices are int16"
        raise call.error("output_block_columns", f"is {columns}", expected)


def _padded_bin_rules(args: Mapping[str, Any]) -> Iterator[IndexRule]:
    ends, block_size = args["padded_bins"].long(), args["block_size"]
    total = args["output_block_rows"] * block_size
    yield end_offsets("padded_bins", ends, total)
    yield IndexRule("padded_bins", ends, ends % block_size == 0, f"multiples of `block_size`, {block_size}")
    expected = f"an end at {total}, which is `output_block_rows` times `block_size`"
    yield IndexRule("padded_bins", ends[-1], ends[-1] == total, expected, "ends at")


def _columns(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([call["output_block_rows"] * call["output_block_columns"]], torch.int16)


def _describe_topology(call: Call) -> list[RowAccess]:
    experts, rows, columns = call["padded_bins"].shape[0], call["output_block_rows"], call["output_block_columns"]
    return [RowAccess("gather", experts, columns, rows, torch.int16, order="sorted")]


@define_op(
    "moe.topology",
    check=_check_topology,
    index_rules=_padded_bin_rules,
    outputs={"out": _columns},
    describe=_describe_topology,
    differentiable=(),
    dtypes=INTEGERS,
    samples=index_samples.topology,
    workload=index_samples.topology_workload,
)
def topology(padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int) -> Tensor:
    """The block-column indices of a block-diagonal matrix, row after row, as int16.

    Expert e has the block rows in its padded bin, and the `output_block_columns` columns from `e` times that number.
    """
    ends, total = padded_bins.long(), output_block_rows * block_size
    good = are_end_offsets(ends, total) & (ends % block_size == 0).all() & (ends[-1] == total)
    first = owners_of(ends // block_size, output_block_rows) * output_block_columns
    columns = first[:, None] + torch.arange(output_block_columns, device=ends.device)
    return torch.where(good, columns, -1).flatten().to(torch.int16)
