"""segment_mm and gather_mm: each row times the matrix of its type. The types are the experts of the moe ops."""

from typing import Any

from torch import Tensor

from opdock.ops import moe
from opdock.ops.graph import ids
from opdock.ops.graph.stream_cache import is_readable
from opdock.plugin import IndexRule
from opdock.runtime.dispatch.function import autocast_dtype, autocast_operand
from opdock.runtime.execution import assertions
from opdock.runtime.schema.call import argument_error


def segment_mm(a: Tensor, b: Tensor, seglen_a: Tensor) -> Tensor:
    """Run i of `seglen_a[i]` rows of `a` times `b[i]`: [rows, in] and [types, in, out] to [rows, out].

    `seglen_a` is on the CPU or with `a`.
    """
    _check_matrices("segment_mm", a, b)
    _check_ids("segment_mm", "seglen_a", seglen_a, b.shape[0], "a length for each matrix of `b`")
    if seglen_a.device.type != "cpu":
        _check_device("segment_mm", "seglen_a", seglen_a, a)
    rows, lengths = a.shape[0], seglen_a.long()
    total = lengths.sum()
    for rule in (
        IndexRule("seglen_a", lengths, (lengths >= 0) & (lengths <= rows), "lengths from 0 to the rows of `a`"),
        IndexRule("seglen_a", total, total == rows, "as many as `a` has rows", "adds up to"),
    ):
        lengths = _checked("segment_mm", lengths, rule)
    return moe.grouped_mm(a, b, lengths.cumsum(0).to(a.device))


def gather_mm(a: Tensor, b: Tensor, *, idx_b: Tensor) -> Tensor:
    """`a[i] @ b[idx_b[i]]` for each row: [rows, in] and [types, in, out] to [rows, out]. `b` is never gathered."""
    _check_matrices("gather_mm", a, b)
    _check_ids("gather_mm", "idx_b", idx_b, a.shape[0], "an id for each row of `a`")
    _check_device("gather_mm", "idx_b", idx_b, a)
    rule = IndexRule("idx_b", idx_b, (idx_b >= 0) & (idx_b < b.shape[0]), "ids from 0 to below len(b)")
    order, types, _, bins = moe.route(_checked("gather_mm", idx_b, rule), b.shape[0])
    products = moe.grouped_mm(moe.gather(autocast_operand(a), order, types, bins, 1), b, bins)
    return moe.scatter(products, order, types, None, bins, 1)


def _checked(where: str, values: Tensor, rule: IndexRule) -> Tensor:
    """An accelerator checks without making the host wait."""
    if values.device.type == "cpu" and is_readable(values):
        rule.require(where)
        return values
    return assertions.checked(
        values, rule.good, f"{where}: `{rule.name}` {rule.verb} a bad value; expected {rule.expected}"
    )


def _check_matrices(where: str, a: Any, b: Any) -> None:
    for name, value in (("a", a), ("b", b)):
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = f"has dtype {value.dtype}" if isinstance(value, Tensor) else f"has type {type(value).__name__}"
            raise argument_error(where, name, found, "a floating-point tensor", TypeError)
    if a.ndim != 2:
        raise argument_error(where, "a", f"has shape {list(a.shape)}", "[rows, in]", ValueError)
    if b.ndim != 3 or b.shape[0] == 0 or b.shape[1] != a.shape[1]:
        raise argument_error(
            where, "b", f"has shape {list(b.shape)}", f"[1 or more types, {a.shape[1]}, out]", ValueError
        )
    if (autocast_dtype(a) or a.dtype) != (autocast_dtype(b) or b.dtype):
        raise argument_error(where, "b", f"has dtype {b.dtype}", f"{a.dtype}, as `a` has", TypeError)
    _check_device(where, "b", b, a)


def _check_ids(where: str, name: str, value: Any, count: int, meaning: str) -> None:
    ids.check_id_tensor(where, name, value)
    if value.shape[0] != count:
        raise argument_error(where, name, f"has shape {list(value.shape)}", f"[{count}], {meaning}", ValueError)


def _check_device(where: str, name: str, value: Tensor, a: Tensor) -> None:
    if value.device != a.device:
        raise argument_error(where, name, f"is on {value.device}", f"{a.device}, as `a` is", ValueError)
