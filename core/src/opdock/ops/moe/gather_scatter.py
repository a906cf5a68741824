"""The gathers and scatters between token rows and an expert-sorted buffer: plain, padded and binned.

The three differ only in the buffer row that each sorted position uses.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from opdock.ops import indices as integers
from opdock.ops.floats import check_floating, widen
from opdock.ops.indices import check_at_least, check_bins, check_integer, check_shape, end_offsets, starts_of
from opdock.ops.moe import gather_scatter_samples
from opdock.ops.moe.row_maps import BAD, NONE, combine, scattered, take, tokens_of
from opdock.plugin import Call, IndexRule, RowAccess, TensorMeta, Tolerance
from opdock.runtime.define import define_op

_Function = TypeVar("_Function", bound=Callable[..., Any])
# One rounding at the end. In fp32 the error is that of a sum over a row or over a token's choices.
_TOLERANCE = Tolerance(half=1, full=16)


def _plain_rows(bin_ids: Tensor, bins: Tensor) -> Tensor:
    position, expert = torch.arange(bin_ids.shape[0], device=bins.device), bin_ids.long()
    return torch.where((expert >= 0) & (expert < bins.shape[0]), position, NONE)


def _padded_rows(bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, size: int) -> Tensor:
    position, expert = _plain_rows(bin_ids, bins), bin_ids.long().clamp(0, bins.shape[0] - 1)
    start, padded_start = starts_of(bins)[expert], starts_of(padded_bins)[expert]
    row = padded_start + (position - start)
    fits = (position >= start) & (position < bins[expert]) & (row < padded_bins[expert]) & (row >= 0) & (row < size)
    return torch.where(position == NONE, NONE, torch.where(fits, row, BAD))


def _binned_rows(count: int, bins: Tensor, capacity: int) -> Tensor:
    position = torch.arange(count, device=bins.device)
    expert = integers.owners_of(bins, count)
    rank = position - starts_of(bins)[expert.clamp(max=bins.shape[0] - 1)]
    return torch.where((expert < bins.shape[0]) & (rank < capacity), expert * capacity + rank, NONE)


def _rows_of_positions(shape: tuple[int, ...], tensors: Mapping[str, Any]) -> Tensor:
    """`shape` is the buffer's, and `tensors` holds the op's index tensors by name."""
    if "padded_bins" in tensors:
        return _padded_rows(tensors["bin_ids"], tensors["bins"], tensors["padded_bins"], shape[0])
    if "bin_ids" in tensors:
        return _plain_rows(tensors["bin_ids"], tensors["bins"])
    return _binned_rows(tensors["indices"].shape[0], tensors["bins"], shape[1])


def _unless_bins_are_bad(rows: Tensor, size: int, tensors: Mapping[str, Any]) -> Tensor:
    """Bad offsets can move any row, so they spoil the whole map. The plain ops do not read `bins`."""
    if "bin_ids" in tensors and "padded_bins" not in tensors:
        return rows
    bins = tensors["bins"]
    good = integers.are_end_offsets(bins, tensors["indices"].shape[0])
    if "padded_bins" in tensors:
        good = (
            good & integers.are_end_offsets(tensors["padded_bins"], size) & _roomy(bins, tensors["padded_bins"]).all()
        )
    return torch.where(good, rows, BAD)


def _roomy(bins: Tensor, padded_bins: Tensor) -> Tensor:
    return padded_bins - starts_of(padded_bins) >= bins - starts_of(bins)


def _gather(x: Tensor, shape: tuple[int, ...], top_k: int, weights: Tensor | None = None, **tensors: Any) -> Tensor:
    indices = tensors["indices"].long()
    assignments = torch.where((indices >= 0) & (indices < indices.shape[0]), indices, BAD)
    owners = scattered(assignments, _rows_of_positions(shape, tensors), math.prod(shape[:-1]), NONE)
    owners = _unless_bins_are_bad(owners, shape[0], tensors)
    buffer = take(x, tokens_of(owners, top_k))
    if weights is not None:
        buffer = (widen(buffer) * take(weights, owners)[:, None]).to(x.dtype)
    return buffer.view(shape)


def _rows_of_assignments(shape: tuple[int, ...], top_k: int, tensors: Mapping[str, Any]) -> Tensor:
    count = tensors["indices"].shape[0]
    rows = scattered(_rows_of_positions(shape, tensors), tensors["indices"].long(), count, BAD)
    return _unless_bins_are_bad(rows, shape[0], tensors).view(count // top_k, top_k)


def _as_rows(buffer: Tensor) -> Tensor:
    return buffer.reshape(math.prod(buffer.shape[:-1]), buffer.shape[-1])


def _scatter(x: Tensor, top_k: int, weights: Tensor | None = None, **tensors: Any) -> Tensor:
    rows = _rows_of_assignments(x.shape, top_k, tensors)
    return combine(_as_rows(x), rows, None if weights is None else weights.reshape(rows.shape))


def _gather_backward(saves: tuple[str, ...], call: Call, grad_out: Tensor, *saved: Tensor) -> tuple[Tensor]:
    return (_scatter(grad_out, call["top_k"], **dict(zip(saves, saved, strict=True))),)


def _scatter_backward(
    saves: tuple[str, ...], call: Call, grad_out: Tensor, x: Tensor, *saved: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    tensors, top_k = dict(zip(saves[1:], saved, strict=True)), call["top_k"]
    grad_x = _gather(grad_out, x.shape, top_k, **tensors) if "x" in call.needs_grad else None
    if "weights" not in call.needs_grad:
        return grad_x, None
    rows, buffer, grad = _rows_of_assignments(x.shape, top_k, tensors), _as_rows(x), widen(grad_out)
    dots = torch.stack([(widen(take(buffer, own)) * grad).sum(1) for own in rows.unbind(1)], dim=1)
    return grad_x, torch.where(rows == NONE, 0, dots).view(-1).to(call["weights"].dtype)


def _check_index_tensors(call: Call) -> None:
    check_integer(call, "indices")
    check_shape(call, "indices", "assignments")
    integers.check_countable(call, "indices")
    check_bins(call, "bins")
    check_at_least(call, "top_k", 1)
    for name, model in (("bin_ids", "indices"), ("padded_bins", "bins")):
        if name in call.args:
            check_integer(call, name)
            check_shape(call, name, *call[model].shape)


def _check_gather(call: Call) -> None:
    check_floating(call, "x")
    check_shape(call, "x", "tokens", "width")
    _check_index_tensors(call)
    check_shape(call, "indices", call["x"].shape[0] * call["top_k"])
    if "bin_size" in call.args:
        check_at_least(call, "bin_size", 0)
    if "rows" in call.args:
        if call["rows"] is None:
            raise call.error("rows", "is None", "the buffer's rows, as `padded_bins` cannot be read here")
        check_at_least(call, "rows", 0)


def _check_scatter(call: Call) -> None:
    check_floating(call, "x", "weights")
    _check_index_tensors(call)
    count, top_k = call["indices"].shape[0], call["top_k"]
    if count % top_k != 0:
        raise call.error("indices", f"has {count} elements", f"a multiple of `top_k`, {top_k}")
    check_shape(call, "weights", count)
    if "bin_ids" not in call.args:
        check_shape(call, "x", call["bins"].shape[0], "capacity", "width")
    else:
        check_shape(call, "x", "rows" if "padded_bins" in call.args else count, "width")


def _index_rules(args: Mapping[str, Any]) -> Iterator[IndexRule]:
    indices, bins, count = args["indices"].long(), args["bins"], args["indices"].shape[0]
    position, inside = torch.arange(count, device=indices.device), indices.clamp(0, count - 1)
    # Of the positions that repeat an index, only one reads itself back.
    is_unique = position.scatter(0, inside, position).index_select(0, inside) == position
    expected = f"a permutation of 0 to {count - 1}"
    yield IndexRule("indices", indices, inside == indices, expected)
    yield IndexRule("indices", indices, is_unique, expected)
    if "padded_bins" in args or "bin_ids" not in args:  # the plain ops read only the length of `bins`
        yield end_offsets("bins", bins, count)
    if "padded_bins" in args:
        padded_bins, size = args["padded_bins"], args.get("rows", args["x"].shape[0])
        yield end_offsets("padded_bins", padded_bins, size)
        yield IndexRule("padded_bins", padded_bins, _roomy(bins, padded_bins), "room for each expert's rows in `bins`")
        rows = _padded_rows(args["bin_ids"], bins, padded_bins, size)
        agrees = torch.where(position < bins[-1], rows >= 0, rows == NONE)
        yield IndexRule("bin_ids", args["bin_ids"], agrees, "the expert that `bins` puts at that position")


def _buffer(call: Call) -> TensorMeta:
    if "bin_size" in call.args:
        rows = [call["bins"].shape[0], call["bin_size"]]
    else:
        rows = [call.args.get("rows", call["indices"].shape[0])]
    return TensorMeta.contiguous([*rows, call["x"].shape[1]], call["x"].dtype)


def _tokens(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([call["indices"].shape[0] // call["top_k"], call["x"].shape[-1]], call["x"].dtype)


def _describe_gather(call: Call) -> list[RowAccess]:
    tokens, width = call["x"].shape
    return [RowAccess("gather", tokens, width, call["indices"].shape[0], call["x"].dtype)]


def _describe_scatter(call: Call) -> list[RowAccess]:
    tokens, width = _tokens(call).shape
    return [RowAccess("scatter", tokens, width, call["indices"].shape[0], call["x"].dtype, combine="sum")]


def _padded_size(x: Any, indices: Any, bin_ids: Any, bins: Any, padded_bins: Any, *options: Any) -> int | None:
    """The end of the last padded bin. For arguments that hold none, the op's check says what is wrong."""
    usable = isinstance(padded_bins, Tensor) and padded_bins.dtype in integers.INTEGERS and padded_bins.ndim == 1
    if not usable or padded_bins.shape[0] == 0 or padded_bins.is_meta:
        return None
    rows = padded_bins[-1].clamp(min=0).item()
    torch._check(rows >= 0)  # a compiler cannot know it
    return rows  # type: ignore[no-any-return]


def _define(name: str, *index_tensors: str, **more: Any) -> Callable[[_Function], _Function]:
    if name.endswith("gather"):
        own: dict[str, Any] = {
            "check": _check_gather,
            "outputs": {"out": _buffer},
            "describe": _describe_gather,
            "differentiable": ["x"],
            "saves": index_tensors,
            "backward": partial(_gather_backward, index_tensors),
            "differentiable_backward": True,
        }
    else:
        saves = ("x", "weights", *index_tensors)
        own = {
            "check": _check_scatter,
            "outputs": {"out": _tokens},
            "describe": _describe_scatter,
            "differentiable": ["x", "weights"],
            "saves": saves,
            "backward": partial(_scatter_backward, saves),
        }
    return define_op(
        f"moe.{name}",
        index_rules=_index_rules,
        samples=partial(gather_scatter_samples.samples, name),
        workload=partial(gather_scatter_samples.workload, name),
        tolerance=_TOLERANCE,
        **own,
        **more,
    )


@_define("gather", "indices", "bin_ids", "bins")
def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    """[tokens, width] to [assignments, width]: row p is the token of assignment `indices[p]`.

    It is zero if `bin_ids[p]` is no expert of this rank.
    """
    return _gather(x, (indices.shape[0], x.shape[1]), top_k, indices=indices, bin_ids=bin_ids, bins=bins)


@_define("padded_gather", "indices", "bin_ids", "bins", "padded_bins", from_data={"rows": _padded_size})
def padded_gather(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
    *,
    rows: int | None = None,
) -> Tensor:
    """As `gather`, with each expert's rows starting where `padded_bins` says, and zeros between them.

    The buffer has `padded_bins[-1]` rows, which the host must read. Give that number or a larger one as `rows` to
    avoid the read.
    """
    shape = (int(padded_bins[-1]) if rows is None else rows, x.shape[1])
    return _gather(x, shape, top_k, indices=indices, bin_ids=bin_ids, bins=bins, padded_bins=padded_bins)


@_define("binned_gather", "indices", "bins")
def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Tensor:
    """[tokens, width] to [experts, bin_size, width]: each expert's first `bin_size` assignments, then zeros."""
    return _gather(x, (bins.shape[0], bin_size, x.shape[1]), top_k, indices=indices, bins=bins)


@_define("scatter", "indices", "bin_ids", "bins")
def scatter(x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """[assignments, width] to [tokens, width]: the sum of each token's rows, weighted by assignment, rounded once."""
    return _scatter(x, top_k, weights, indices=indices, bin_ids=bin_ids, bins=bins)


@_define("padded_scatter", "indices", "bin_ids", "bins", "padded_bins")
def padded_scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    """As `scatter`, from the buffer of `padded_gather`. Padding is never read."""
    return _scatter(x, top_k, weights, indices=indices, bin_ids=bin_ids, bins=bins, padded_bins=padded_bins)


@_define("binned_scatter", "indices", "bins")
def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """As `scatter`, from the buffer of `binned_gather`. Dropped assignments add nothing, and no weight is rescaled."""
    return _scatter(x, top_k, weights, indices=indices, bins=bins)
