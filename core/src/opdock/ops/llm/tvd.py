"""tvd: the total variation distance between rows of probabilities.

Forward saves the signs of `p - q`, four to a byte. Each row is padded with zeros and cut into four quarters, and byte
j is the sum of `4**k * sign` over column j of each quarter k. So packing is elementwise on any chip.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.ops.floats import check_floating, widen, working_dtype
from opdock.ops.indices import check_integer, check_shape
from opdock.plugin import Call, TensorMeta
from opdock.runtime.define import define_op

Reduction = Literal["none", "sum", "mean", "batchmean"]

_VECTOR = 8  # half-precision elements in a 16-byte load. A quarter is whole vectors, so it is as aligned as its row
_ONES = 0b01010101  # added to a byte, it leaves `sign + 1` in each pair of bits


def _check(call: Call) -> None:
    check_floating(call, "p", "q")
    check_shape(call, "p", "rows", "classes")
    check_shape(call, "q", *call["p"].shape)
    if call["labels"] is not None:
        check_integer(call, "labels")
        check_shape(call, "labels", call["p"].shape[0])


def _loss(call: Call) -> TensorMeta:
    return TensorMeta.contiguous(call["p"].shape if call["reduction"] == "none" else (), working_dtype(call.dtype))


def quarter(width: int) -> int:
    """The columns in a quarter of a padded row, and so the bytes that hold its signs."""
    return (width + 4 * _VECTOR - 1) // (4 * _VECTOR) * _VECTOR


def _signs(call: Call) -> TensorMeta:
    rows, width = call["p"].shape
    return TensorMeta.contiguous((rows, quarter(width)), torch.int8)


def _packed_signs(differences: Tensor) -> Tensor:
    width = differences.shape[1]
    signs = (differences > 0).to(torch.int8) - (differences < 0).to(torch.int8)
    padded = torch.nn.functional.pad(signs, (0, 4 * quarter(width) - width))
    quarters: Tensor = padded.unflatten(1, (4, quarter(width)))
    return (quarters[:, 0] + 4 * quarters[:, 1] + 16 * quarters[:, 2] + 64 * quarters[:, 3]).contiguous()


def _unpacked_signs(signs: Tensor, width: int) -> Tensor:
    pairs = signs.to(torch.int16) + _ONES
    return torch.cat([((pairs >> 2 * k) & 3).to(torch.int8) - 1 for k in range(4)], 1)[:, :width]


def _differences(p: Tensor, q: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor:
    found = widen(p) - q.to(working_dtype(p.dtype))
    return found if labels is None else torch.where((labels.long() != ignore_index)[:, None], found, 0)


def _divisor(p: Tensor, labels: Tensor | None, reduction: str, ignore_index: int) -> Tensor | int:
    if reduction in ("none", "sum"):
        return 2
    rows = max(p.shape[0], 1) if labels is None else (labels.long() != ignore_index).sum().clamp(min=1)
    return 2 * rows * (max(p.shape[1], 1) if reduction == "mean" else 1)


def _reduced(differences: Tensor, labels: Tensor | None, reduction: str, ignore_index: int) -> Tensor:
    distances = differences.abs() if reduction == "none" else differences.abs().sum()
    return distances / _divisor(differences, labels, reduction, ignore_index)


def _forward(
    call: Call, p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    differences = _differences(p, q, labels, ignore_index)
    signs = _packed_signs(differences) if call.needs_grad else None
    return _reduced(differences, labels, reduction, ignore_index), signs


def _backward(
    call: Call, grad_loss: Tensor, p: Tensor, q: Tensor, labels: Tensor | None, signs: Tensor
) -> tuple[Tensor]:
    scale = grad_loss / _divisor(p, labels, call["reduction"], call["ignore_index"])
    grad = _unpacked_signs(signs, p.shape[1]) * scale
    grad = grad if labels is None else torch.where((labels.long() != call["ignore_index"])[:, None], grad, 0)
    return (grad.to(p.dtype),)


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def sample(rows: int, classes: int, reduction: str, *, labelled: bool = False) -> dict[str, Any]:
        labels = (torch.arange(rows, device="cpu") % 3 - 1) * -100 if labelled else None
        return {
            "p": make(rows, classes).abs(),
            "q": make(rows, classes).abs(),
            "labels": labels,
            "reduction": reduction,
        }

    yield "batchmean", sample(5, 40, "batchmean", labelled=True)
    yield "mean of odd rows", sample(3, 4099, "mean", labelled=True)
    tied = sample(4, 9, "none", labelled=True)
    yield "each, with ties", tied | {"p": tied["p"].round(), "q": tied["q"].round()}
    yield "each, in every quarter", sample(3, 61, "none")
    yield "sum against fp32", sample(7, 16, "sum") | {"q": make(7, 16, dtype=torch.float32).abs()}
    yield "all ignored", sample(2, 8, "mean") | {"labels": torch.full((2,), 7, device="cpu"), "ignore_index": 7}
    yield "no rows", sample(0, 8, "batchmean")


@define_op(
    "llm.tvd",
    check=_check,
    outputs={"loss": _loss},
    residuals={"signs": _signs},
    forward=_forward,
    backward=_backward,
    differentiable=["p"],
    samples=_samples,
    workload=lambda make, rows, width=32000: {
        "p": make(rows, width).abs(),
        "q": make(rows, width).abs(),
        "reduction": "sum",
    },
)
def tvd(
    p: Tensor, q: Tensor, labels: Tensor | None = None, *, reduction: Reduction = "batchmean", ignore_index: int = -100
) -> Tensor:
    """`|p - q| / 2` for [rows, classes] probabilities, in fp32 (fp64 for fp64).

    A row whose label is `ignore_index` counts for nothing. "batchmean" divides the sum by the other rows, and "mean" by
    their elements; with no such rows, both are 0.
    """
    return _reduced(_differences(p, q, labels, ignore_index), labels, reduction, ignore_index)
