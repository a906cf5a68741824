"""grouped_mm: one matrix product for each expert's run of rows."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opdock.ops import indices
from opdock.ops.floats import check_floating, check_same_dtype, widen
from opdock.ops.indices import check_shape
from opdock.plugin import Call, RowAccess, TensorMeta, Tolerance
from opdock.runtime.base import torch_private
from opdock.runtime.define import define_op

# Half types round once, or twice with a bias. An fp32 sum of n products in a row is off by about sqrt(n) / 2 units at
# worst, and the checks reach n = 65537. TF32 would be off by thousands.
_TOLERANCE = Tolerance(half=2, full=256)


def group_sizes(op: str, bins: Tensor, rows: int) -> list[int]:
    """Each expert's rows, then those of no expert. The host reads `bins`, so it checks them on every device."""
    if rows == 0:  # core sends every plugin's empty calls here, and an idle rank must not wait for its device
        return [0] * (bins.shape[0] + 1)
    # Under torch.func, older releases of torch refuse `tolist`.
    ends = [0, *(map(int, bins) if torch_private.transforms_active() else bins.tolist()), rows]
    sizes = [stop - start for start, stop in pairwise(ends)]
    if min(sizes) < 0:
        raise IndexError(f"{op}: `bins` is {ends[1:-1]}; expected end offsets that never decrease, up to {rows}")
    return sizes


def products(x: Tensor, weight: Tensor, sizes: list[int], bias: Tensor | None = None) -> Tensor:
    pieces: list[Tensor] = []
    biases = [None] * weight.shape[0] if bias is None else bias.unbind()
    for rows, matrix, row in zip(x.split(sizes), weight.unbind(), biases, strict=False):
        if rows.shape[0] or not pieces:  # one empty product keeps the inputs in the autograd graph
            pieces.append(rows @ matrix if row is None else (rows @ matrix + row).to(x.dtype))
    return torch.cat([*pieces, x.new_zeros(sizes[-1], weight.shape[2])])


def outer_products(left: Tensor, right: Tensor, sizes: list[int], like: TensorMeta) -> Tensor:
    """`left.T @ right` over each expert's rows, laid out as `like`."""
    # Made from both operands, so that it is batched under vmap if either is.
    out = (left[:0].T @ right[:0]).new_empty_strided(like.shape, like.strides)
    if 0 in sizes[:-1]:
        out.zero_()
    for expert, (a, b) in enumerate(zip(left.split(sizes)[:-1], right.split(sizes), strict=False)):
        if a.shape[0]:
            out[expert] = a.T @ b
    return out


def sums(rows: Tensor, sizes: list[int], dtype: torch.dtype) -> Tensor:
    return torch.stack([widen(own).sum(0) for own in rows.split(sizes)[:-1]]).to(dtype)


def _check(call: Call) -> None:
    check_floating(call, "x", "bias")
    check_same_dtype(call, "weight", "x")
    check_shape(call, "x", "rows", "in_features")
    indices.check_bins(call, "bins")
    experts = call["bins"].shape[0]
    check_shape(call, "weight", experts, call["x"].shape[1], "out_features")
    check_shape(call, "bias", experts, call["weight"].shape[2])


def _describe(call: Call) -> list[RowAccess]:
    experts, inner, width = call["weight"].shape
    return [RowAccess("gather", experts, inner * width, call["x"].shape[0], call.dtype, order="sorted")]


def _backward(
    call: Call, grad_out: Tensor, x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    sizes, (for_x, for_weight, for_bias) = group_sizes(call.op, bins, x.shape[0]), call.gradients
    return (
        products(grad_out, weight.mT, sizes) if for_x else None,
        outer_products(x, grad_out, sizes, for_weight) if for_weight else None,
        sums(grad_out, sizes, for_bias.dtype) if for_bias else None,
    )


def _arguments(make: Callable[..., Tensor], sizes: list[int], inner: int, width: int, spare: int = 0) -> dict[str, Any]:
    x = make(sum(sizes) + spare, inner)
    x[sum(sizes) :] = torch.nan
    bins = torch.tensor(sizes, device="cpu").cumsum(0).int()
    return {"x": x, "weight": make(len(sizes), inner, width) / max(inner, 1) ** 0.5, "bins": bins}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", _arguments(make, [5, 37, 9], 32, 48) | {"bias": make(3, 48)}
    odd = _arguments(make, [0, 7, 0, 0, 3, 0], 37, 19, spare=6)
    yield "empty experts and spare rows", odd | {"bias": make(6, 19, dtype=torch.float32), "bins": odd["bins"].long()}
    yield "several tiles", _arguments(make, [130, 1, 0, 257, 64], 136, 264, spare=3)
    linear = _arguments(make, [200, 70], 72, 136)
    yield "weights as in linear", linear | {"weight": linear["weight"].mT.contiguous().mT, "bias": make(2, 136)}
    yield "one expert", _arguments(make, [600], 8, 16)
    yield "no expert has rows", _arguments(make, [0, 0], 16, 16, spare=4)
    yield "no rows", _arguments(make, [0, 0], 16, 8) | {"bias": make(2, 8)}
    yield "no features", _arguments(make, [2, 1], 0, 8) | {"bias": make(2, 8)}


def _workload(make: Callable[..., Tensor], rows: int, width: int = 1024) -> dict[str, Any]:
    return _arguments(make, [rows // 3, rows - rows // 3], width, min(width, 8 * (1 + rows // 64)))


@define_op(
    "moe.grouped_mm",
    check=_check,
    index_rules=lambda args: [indices.end_offsets("bins", args["bins"], args["x"].shape[0])],
    outputs={"out": lambda call: TensorMeta.contiguous([call["x"].shape[0], call["weight"].shape[2]], call.dtype)},
    describe=_describe,
    backward=_backward,
    differentiable=["x", "weight", "bias"],
    gradients_keep_order=True,
    autocast=["x", "weight"],
    capturable=False,
    samples=_samples,
    workload=_workload,
    tolerance=_TOLERANCE,
)
def grouped_mm(x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x[p] @ weight[e] + bias[e]` for each row p of expert e: [rows, in] and [experts, in, out] to [rows, out].

    `bins` holds each expert's end offset. Rows past the last are zero, whatever `x` holds there.
    """
    return products(x, weight, group_sizes("moe.grouped_mm", bins, x.shape[0]), bias)
