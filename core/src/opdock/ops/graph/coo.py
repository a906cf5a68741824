"""The structure of a matrix in coordinate form: counting, slicing and sorting its entries."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opdock.ops.graph import ids, samples
from opdock.ops.graph.in_edges import Ranges, expanded, pick, require_total, total_length
from opdock.ops.indices import below, check_integer, check_shape
from opdock.plugin import Call, IndexRule, TensorMeta, like
from opdock.runtime.define import define_op
from opdock.runtime.schema.call import argument_error
from opdock.runtime.schema.signature import is_int
from opdock.runtime.schema.wrappers import wrapper_of

_COMMON: dict[str, Any] = {"differentiable": (), "dtypes": ids.ID_DTYPES, "needs_kernel": False}


@dataclass(frozen=True, eq=False)
class Coo:
    """Entry i lies at (`row[i]`, `col[i]`), and has the edge id `data[i]`, or i without `data`.

    `row_sorted` promises that the entries are sorted by row, and `col_sorted` that each row's are sorted by column.
    """

    row: Tensor
    col: Tensor
    num_rows: int
    num_cols: int
    data: Tensor | None = None
    row_sorted: bool = False
    col_sorted: bool = False


def _check_entries(call: Call) -> None:
    row = call["row"]
    if row.dtype not in ids.ID_DTYPES:
        raise call.error("row", f"has dtype {row.dtype}", "int32 or int64", TypeError)
    check_shape(call, "row", "entries")
    for name in ("col", "data"):
        if (meta := call.args.get(name)) is not None:
            check_shape(call, name, *row.shape)
            if meta.dtype != row.dtype:
                raise call.error(name, f"has dtype {meta.dtype}", f"{row.dtype}, as `row` has", TypeError)
    if "rows" in call.args:
        check_integer(call, "rows")
        check_shape(call, "rows", "rows")


def _row_rules(args: Mapping[str, Any]) -> list[IndexRule]:
    return [below(name, args[name], args["num_rows"]) for name in ("row", "rows")]


def _equal_ranges(ordered: Tensor, keys: Tensor) -> Ranges:
    ordered, keys = ordered.long().contiguous(), keys.long().contiguous()
    starts = torch.searchsorted(ordered, keys)
    return starts, torch.searchsorted(ordered, keys, right=True) - starts


def _edge_ids(data: Tensor | None, places: Tensor, dtype: torch.dtype) -> Tensor:
    return places.to(dtype) if data is None else pick(data, places)


@define_op(
    "graph.coo_row_nnz",
    check=_check_entries,
    index_rules=_row_rules,
    outputs={"counts": lambda call: TensorMeta.contiguous(call["rows"].shape, call["row"].dtype)},
    samples=samples.coo_row_nnz,
    **_COMMON,
)
def _row_nnz(row: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """How many entries each of `rows` has."""
    _, counts = _equal_ranges(row.sort().values, rows)
    return torch.where((rows >= 0) & (rows.long() < num_rows), counts, -1).to(row.dtype)


def _check_slice(call: Call, row: Tensor, col: Tensor, data: Any, rows: Tensor, *rest: Any) -> None:
    require_total(call, _equal_ranges(rows.sort().values, row))


def _sliced(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([call["count"]], call["row"].dtype)


@define_op(
    "graph.coo_slice_rows",
    check=_check_entries,
    index_rules=_row_rules,
    check_indices=_check_slice,
    outputs={"new_row": _sliced, "new_col": _sliced, "new_data": _sliced},
    from_data={"count": lambda row, col, data, rows, *rest: total_length(_equal_ranges(rows.sort().values, row))},
    samples=samples.coo_slice_rows,
    **_COMMON,
)
def _slice_rows(
    row: Tensor, col: Tensor, data: Tensor | None, rows: Tensor, num_rows: int, count: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` entries of `rows` in storage order, once for each place that their row has in the list."""
    assert count is not None
    ordered, order = rows.sort(stable=True)
    entries, places = expanded(_equal_ranges(ordered, row), count)
    return pick(order, places).to(row.dtype), pick(col, entries), _edge_ids(data, entries, row.dtype)


@define_op(
    "graph.coo_sort",
    check=_check_entries,
    outputs={"new_row": like("row"), "new_col": like("row"), "new_data": like("row")},
    samples=samples.coo_sort,
    **_COMMON,
)
def _sort(row: Tensor, col: Tensor, data: Tensor | None, sort_column: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The entries in a stable order by row, or by row and then by column."""
    order = col.sort(stable=True).indices if sort_column else torch.arange(row.shape[0], device=row.device)
    new_row, by_row = row.index_select(0, order).sort(stable=True)
    order = order.index_select(0, by_row)
    return new_row, col.index_select(0, order), _edge_ids(data, order, row.dtype)


def _check_matrix(where: str, coo: Coo) -> None:
    if not isinstance(coo, Coo):
        raise argument_error(where, "coo", f"has type {type(coo).__name__}", "an opdock.ops.graph.Coo", TypeError)
    ids.check_id_tensor(where, "row", coo.row)


def _lower_nnz(coo: Coo, rows: ids.Ids) -> tuple[Any, ...]:
    _check_matrix("graph.coo_row_nnz", coo)
    return coo.row, ids.as_ids("graph.coo_row_nnz", "rows", rows, coo.row.device), coo.num_rows


@wrapper_of(_row_nnz, _lower_nnz)
def coo_row_nnz(coo: Coo, rows: ids.Ids) -> Tensor:
    """How many entries each of `rows` has. For a single row, the result has no dimension."""
    counts = _row_nnz(*_lower_nnz(coo, rows))
    return counts[0] if is_int(rows) or (isinstance(rows, Tensor) and rows.ndim == 0) else counts


def _lower_slice(coo: Coo, rows: ids.Ids | slice, where: str = "graph.coo_slice_rows") -> tuple[Any, ...]:
    _check_matrix(where, coo)
    if isinstance(rows, slice):
        start, stop = 0 if rows.start is None else rows.start, coo.num_rows if rows.stop is None else rows.stop
        if not (is_int(start) and is_int(stop) and rows.step in (None, 1) and 0 <= start <= stop <= coo.num_rows):
            expected = f"0 <= start <= stop <= {coo.num_rows}, and no step"
            raise argument_error(where, "rows", f"is {rows}", expected, IndexError)
        wanted = torch.arange(start, stop, device=coo.row.device)
    else:
        wanted = ids.as_ids(where, "rows", rows, coo.row.device)
        ids.check_ranges(where, ("rows", wanted, coo.num_rows))
    return coo.row, coo.col, coo.data, wanted, coo.num_rows


@wrapper_of(_slice_rows, _lower_slice)
def coo_slice_rows(coo: Coo, rows: ids.Ids | slice) -> Coo:
    """The matrix whose row i is the i-th of `rows`, a slice or a list. Its entries keep their order and ids."""
    arguments = _lower_slice(coo, rows)
    row, col, data = _slice_rows(*arguments)
    in_order = isinstance(rows, slice)
    return Coo(
        row, col, arguments[3].shape[0], coo.num_cols, data, in_order and coo.row_sorted, in_order and coo.col_sorted
    )


def _lower_entries(coo: Coo, row: int) -> tuple[Any, ...]:
    if not is_int(row):
        raise argument_error("graph.coo_row_entries", "row", f"has type {type(row).__name__}", "an int", TypeError)
    return _lower_slice(coo, row, "graph.coo_row_entries")


@wrapper_of(_slice_rows, _lower_entries)
def coo_row_entries(coo: Coo, row: int) -> tuple[Tensor, Tensor]:
    """The edge ids and then the columns of one row's entries, in storage order."""
    _, col, data = _slice_rows(*_lower_entries(coo, row))
    return data, col


def _lower_sort(coo: Coo, sort_column: bool = False) -> tuple[Any, ...]:
    _check_matrix("graph.coo_sort", coo)
    return coo.row, coo.col, coo.data, sort_column


@wrapper_of(_sort, _lower_sort)
def coo_sort(coo: Coo, sort_column: bool = False) -> Coo:
    """The matrix with its entries in a stable order by row, or by row and then column. Their ids move with them."""
    arguments = _lower_sort(coo, sort_column)
    if coo.row_sorted and (coo.col_sorted or not sort_column):
        return coo
    row, col, data = _sort(*arguments)
    return replace(coo, row=row, col=col, data=data, row_sorted=True, col_sorted=sort_column)
