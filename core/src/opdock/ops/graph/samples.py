"""Sample calls of the graph ops, for conformance, the self-test and `opdock bench`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops.graph.csr import DST, SRC, group

Make = Callable[..., Tensor]
Samples = Iterator[tuple[str, dict[str, Any]]]
Features = tuple[int, ...] | None

_HUB = 350  # edges at one node: more than one program of a kernel takes
_ATTENTION_HUB = 140  # the same for attention, whose kernels take long in Triton's interpreter


class _Graph(NamedTuple):
    edges: Tensor
    num_src: int
    num_dst: int

    def rows(self, at: str) -> int:
        return {"u": self.num_src, "v": self.num_dst, "e": self.edges.shape[1]}[at]

    def tensors(self) -> dict[str, Any]:
        both = *group(self.edges, DST, self.num_dst), *group(self.edges, SRC, self.num_src)
        return dict(zip(("by_dst", "dst_offsets", "by_src", "src_offsets"), both, strict=True), num_src=self.num_src)


def _graph(make: Make, num_src: int = 7, num_dst: int = 6, count: int = 23, hub: int = 0) -> _Graph:
    """Unsorted, with parallel edges and a last node on each side that has none. A hub on each side has `hub` more."""
    ends = [make(count + 2 * hub, dtype=torch.int32, high=max(nodes - 1, 1)) for nodes in (num_src, num_dst)]
    ends[SRC][:hub], ends[DST][count + hub :] = 1, 2
    return _Graph(torch.stack(ends), num_src, num_dst)


def _data(make: Make, rows: int, features: Features) -> Tensor | None:
    return None if features is None else make(rows, *features)


def _tied(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.round()


def _spmm(make: Make, g: _Graph, op: str, reduce: str, x: Features, w: Features) -> dict[str, Any]:
    weights = _data(make, g.rows("e"), w)
    if op == "div" and weights is not None:
        weights = weights.abs() + 0.5
    return {"x": _data(make, g.num_src, x), "w": weights, **g.tensors(), "op": op, "reduce": reduce}


def spmm(make: Make) -> Samples:
    g, hub = _graph(make), _graph(make, 4, 4, 40, _HUB)
    yield "weighted-sum", _spmm(make, g, "mul", "sum", (24,), ())
    yield "heads", _spmm(make, g, "mul", "sum", (3, 10), (3, 1))
    yield "mean-of-a-hub", _spmm(make, hub, "copy_lhs", "mean", (41,), None)
    yield "float32-weights", {**_spmm(make, g, "mul", "mean", (136,), ()), "w": make(g.rows("e"), dtype=torch.float32)}
    yield "broadcast-both-ways", _spmm(make, g, "sub", "sum", (3, 1), (1, 5))
    yield "quotient-min", _spmm(make, g, "div", "min", (2, 6), (6,))
    for ties in ("first", "split"):
        sample = _spmm(make, hub, "add", "max", (5,), (5,))
        yield f"ties-{ties}", {**sample, "x": _tied(sample["x"]), "w": _tied(sample["w"]), "ties": ties}
    yield "edges-alone", _spmm(make, g, "copy_rhs", "max", None, ())
    yield "no-edges", _spmm(make, _graph(make, count=0), "mul", "max", (8,), ())


def spmm_workload(make: Make, rows: int, width: int = 128) -> dict[str, Any]:
    return _spmm(make, _graph(make, rows, rows, 4 * rows), "mul", "sum", (width,), ())


def _sddmm(make: Make, g: _Graph, op: str, targets: str, lhs: Features, rhs: Features) -> dict[str, Any]:
    left, right = _data(make, g.rows(targets[0]), lhs), _data(make, g.rows(targets[1]), rhs)
    if op == "div" and right is not None:
        right = right.abs() + 0.5
    options = {"num_dst": g.num_dst, "op": op, "lhs_target": targets[0], "rhs_target": targets[1]}
    return {"lhs": left, "rhs": right, "edges": g.edges, **g.tensors(), **options}


def sddmm(make: Make) -> Samples:
    g = _graph(make)
    yield "dot", _sddmm(make, g, "dot", "uv", (24,), (24,))
    yield "dot-of-heads", _sddmm(make, g, "dot", "ev", (3, 136), (1, 136))
    yield "sum-at-a-hub", _sddmm(make, _graph(make, 4, 4, 40, _HUB), "add", "uv", (4,), (4,))
    yield "quotient", _sddmm(make, g, "div", "ue", (3, 5), (5,))
    yield "one-target", _sddmm(make, g, "sub", "vv", (), (6,))
    yield "copy", _sddmm(make, g, "copy_rhs", "uv", None, (41,))
    yield "product-with-the-source", _sddmm(make, g, "mul", "eu", (2, 1), (2, 3))
    yield "copy-of-the-source", _sddmm(make, g, "copy_lhs", "uv", (3,), None)
    yield "no-edges", _sddmm(make, _graph(make, count=0), "mul", "uv", (8,), (8,))


def sddmm_workload(make: Make, rows: int, width: int = 128) -> dict[str, Any]:
    return _sddmm(make, _graph(make, rows, rows, 4 * rows), "dot", "uv", (width,), (width,))


def _softmax(g: _Graph, logits: Tensor, norm_by: str = "dst") -> dict[str, Any]:
    grouped, offsets = group(g.edges, DST, g.num_dst) if norm_by == "dst" else group(g.edges, SRC, g.num_src)
    return {"logits": logits, "edges": g.edges, "grouped": grouped, "offsets": offsets, "norm_by": norm_by}


def edge_softmax(make: Make) -> Samples:
    g = _graph(make)
    yield "heads", _softmax(g, make(g.rows("e"), 4))
    yield "by-source", _softmax(g, make(g.rows("e"), 3, 1) + 100, "src")
    yield "hub", _softmax(_graph(make, 4, 4, 40, _HUB), make(40 + 2 * _HUB))
    yield "no-edges", _softmax(_graph(make, count=0), make(0, 4))


def edge_softmax_workload(make: Make, rows: int, width: int = 4) -> dict[str, Any]:
    return _softmax(_graph(make, rows, rows, 4 * rows), make(4 * rows, width))


def _attention(make: Make, g: _Graph, heads: int, dropout: float = 0.0, **arguments: Any) -> dict[str, Any]:
    keep = make(g.rows("e"), heads, dtype=torch.int32, high=4) > 0 if dropout else None
    return {**arguments, "keep": keep, **g.tensors(), "dropout": dropout}


def _attention_graph(make: Make, rows: int) -> _Graph:
    """With several sources however few the rows. Over copies of one source, the scores' true gradient is 0."""
    return _graph(make, rows + 8, rows, 4 * rows + 8)


def _gat(make: Make, g: _Graph, heads: int, width: int, edges: bool = False, **options: Any) -> dict[str, Any]:
    """The sums have both signs even if `make` gives one. With one sign, the destinations' true gradient is 0."""
    scores: dict[str, Any] = {"src_score": make(g.num_src, heads), "dst_score": -make(g.num_dst, heads)}
    scores["edge_score"] = make(g.rows("e"), heads) if edges else None
    return _attention(make, g, heads, value=make(g.num_src, heads, width), **scores, **options)


def gat_attention(make: Make) -> Samples:
    g = _graph(make)
    yield "heads", _gat(make, g, 2, 8)
    yield "edges-dropout-weights", _gat(make, g, 3, 5, True, negative_slope=0.1, dropout=0.25, return_weights=True)
    yield "hub", _gat(make, _graph(make, 14, 12, 70, _ATTENTION_HUB), 2, 40, True)
    yield "float32-scores", {**_gat(make, g, 2, 4), "src_score": make(g.num_src, 2, dtype=torch.float32)}
    yield "no-edges", _gat(make, _graph(make, count=0), 2, 8, return_weights=True)


def gat_attention_workload(make: Make, rows: int, width: int = 64) -> dict[str, Any]:
    return _gat(make, _attention_graph(make, rows), 4, width)


def _gatv2(make: Make, g: _Graph, heads: int, width: int, edges: bool = False, **options: Any) -> dict[str, Any]:
    rows: dict[str, Any] = {"src": make(g.num_src, heads, width), "dst": -make(g.num_dst, heads, width)}
    edge = _data(make, g.rows("e"), (heads, width) if edges else None)
    return _attention(make, g, heads, **rows, att=make(heads, width) * width**-0.5, edge=edge, **options)


def gatv2_attention(make: Make) -> Samples:
    g = _graph(make)
    yield "heads", _gatv2(make, g, 2, 8)
    yield "edges-dropout-weights", _gatv2(make, g, 3, 5, True, negative_slope=0.1, dropout=0.25, return_weights=True)
    yield "hub", _gatv2(make, _graph(make, 14, 12, 70, _ATTENTION_HUB), 2, 40)
    yield "float32-att", {**_gatv2(make, g, 2, 4), "att": make(2, 4, dtype=torch.float32) / 2}
    yield "no-edges", _gatv2(make, _graph(make, count=0), 2, 8, return_weights=True)


def gatv2_attention_workload(make: Make, rows: int, width: int = 64) -> dict[str, Any]:
    return _gatv2(make, _attention_graph(make, rows), 4, width)


def _dot(
    make: Make, g: _Graph, heads: int, width: int, value_width: int, edges: str = "", **options: Any
) -> dict[str, Any]:
    rows: dict[str, Any] = {"query": make(g.num_dst, heads, width), "key": make(g.num_src, heads, width)}
    rows["value"] = make(g.num_src, heads, value_width)
    rows["edge_key"] = _data(make, g.rows("e"), (heads, width) if "k" in edges else None)
    rows["edge_value"] = _data(make, g.rows("e"), (heads, value_width) if "v" in edges else None)
    return _attention(make, g, heads, **rows, **options)


def dot_attention(make: Make) -> Samples:
    g = _graph(make)
    yield "heads", _dot(make, g, 2, 8, 8)
    yield "edges-dropout-weights", _dot(make, g, 3, 5, 12, "kv", scale=0.3, dropout=0.25, return_weights=True)
    yield "hub", _dot(make, _graph(make, 14, 12, 70, _ATTENTION_HUB), 2, 40, 24, "v")
    yield "no-edges", _dot(make, _graph(make, count=0), 2, 8, 8, return_weights=True)


def dot_attention_workload(make: Make, rows: int, width: int = 64) -> dict[str, Any]:
    return _dot(make, _attention_graph(make, rows), 4, width, width)


def _segments(make: Make, lengths: list[int], *features: int, dtype: torch.dtype = torch.int64) -> dict[str, Any]:
    return {"lengths": torch.tensor(lengths, dtype=dtype, device="cpu"), "values": make(sum(lengths), *features)}


def segment_reduce(make: Make) -> Samples:
    yield "sum", _segments(make, [3, 0, 9, 1, 0], 4)
    yield "long-mean", {**_segments(make, [5, _HUB, 0, 30], 41, dtype=torch.int32), "reduce": "mean"}
    for reduce, ties in (("max", "first"), ("min", "split")):
        sample = _segments(make, [0, 5, _HUB, 2], 2, 3, dtype=torch.int16)
        yield f"{reduce}-ties-{ties}", {**sample, "values": _tied(sample["values"]), "reduce": reduce, "ties": ties}
    yield "no-rows", {**_segments(make, [0, 0], 4), "reduce": "max"}


def segment_softmax(make: Make) -> Samples:
    yield "heads", _segments(make, [3, 0, 9, 1, 0], 4)
    yield "long", _segments(make, [5, _HUB, 0, 30], dtype=torch.int32)
    yield "no-rows", _segments(make, [0, 0], 4)


def segments_workload(make: Make, rows: int, width: int = 4) -> dict[str, Any]:
    return _segments(make, [(5 * row + 2) % 9 for row in range(rows)], width)


def in_edges(make: Make) -> Samples:
    g = _graph(make)
    by_dst, dst_offsets = group(g.edges, DST, g.num_dst)
    twice = torch.arange(2 * g.num_dst, device="cpu").flip(0) % g.num_dst
    yield "each-twice", {"by_dst": by_dst, "dst_offsets": dst_offsets, "nodes": twice, "count": 2 * g.rows("e")}
    yield "none", {"by_dst": by_dst, "dst_offsets": dst_offsets, "nodes": twice[:0], "count": 0}


def _entries(make: Make, dtype: torch.dtype, count: int = 23) -> dict[str, Any]:
    return {name: make(count, dtype=dtype, high=6) for name in ("row", "col", "data")}


def coo_row_nnz(make: Make) -> Samples:
    for label, count, dtype in (("int64", 23, torch.int64), ("int32", 23, torch.int32), ("empty", 0, torch.int64)):
        yield label, {"row": make(count, dtype=dtype, high=6), "rows": make(9, dtype=dtype, high=7), "num_rows": 7}


def coo_slice_rows(make: Make) -> Samples:
    every = torch.arange(6, device="cpu").flip(0)
    yield "reversed", {**_entries(make, torch.int64), "rows": every, "num_rows": 6, "count": 23}
    yield "twice", {**_entries(make, torch.int32), "data": None, "rows": every.repeat(2), "num_rows": 6, "count": 46}
    yield "none", {**_entries(make, torch.int64), "rows": every[:0], "num_rows": 6, "count": 0}


def coo_sort(make: Make) -> Samples:
    yield "by-row", _entries(make, torch.int64)
    yield "by-column-too", {**_entries(make, torch.int32), "data": None, "sort_column": True}
    yield "empty", _entries(make, torch.int64, 0)
