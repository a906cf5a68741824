"""Calls between the benchmark's points: odd widths, few tokens, skewed routing, shuffled edges and narrow features."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.graph_data import SMALL, Size, random_edges
from benchmarks.llm import random
from benchmarks.moe import choices
from opdock.ops import graph, llm, moe

Bound = partial[Any]
CASES: dict[str, Callable[[], Bound]] = {}
_GRAPHS = {"tiny": Size("", 2708, 10_556), "small": SMALL, "sparse": Size("", 4_000_000, 1_000_000)}
_GRAPHS["few nodes"] = Size("", 100, 4_000_000)


def _for(*points: tuple[Any, ...]) -> Callable[[Callable[..., Bound]], None]:
    def add(make: Callable[..., Bound]) -> None:
        for point in points:
            CASES[" ".join([make.__name__.lstrip("_"), *map(str, point)])] = partial(make, *point)

    return add


def _leaf(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1) -> Tensor:
    return (scale * torch.randn(shape, dtype=dtype, device="cuda")).requires_grad_()


def _ids(count: int, limit: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(limit, (count,), dtype=dtype, device="cuda")


@_for((1, 4096), (2**22, 1), (2**21, 7), (2**19, 33), (2**18, 100), (8192, 2880), (8192, 4099), (4096, 8193))
def _rms_norm(rows: int, width: int) -> Bound:
    return partial(llm.rms_norm, _leaf(rows, width), _leaf(width), 1.0)


@_for((16, 4096), (2**19, 33), (8192, 4099), (2048, 16385), (4, 2**17), (1, 2**22))
def _fused_add_rms_norm(rows: int, width: int) -> Bound:
    return partial(llm.fused_add_rms_norm, _leaf(rows, width), _leaf(rows, width), _leaf(width))


@_for((1, 14336), (4096, 4099), (4096, 2880), (2**22, 3))
def _swiglu_of_halves(rows: int, width: int) -> Bound:
    return partial(llm.swiglu, *_leaf(rows, 2 * width).chunk(2, -1))


@_for((1, 1, 32, 128), (256, 1, 32, 128), (1, 8192, 32, 80), (1, 8192, 16, 256), (1, 8192, 28, 6), (4, 8192, 1, 66))
def _rope(batch: int, tokens: int, heads: int, dim: int) -> Bound:
    q, k = (_leaf(batch, tokens, count, dim).transpose(1, 2) for count in (heads, max(heads // 4, 1)))
    return partial(llm.rope, q, k, random(1, tokens, dim), random(1, tokens, dim))


@_for((1, 32000, 4096), (2**20, 2**20, 1), (2**20, 10**5, 8), (2**19, 10**6, 33), (16384, 2, 4096), (8192, 50257, 769))
def _embedding(count: int, rows: int, width: int) -> Bound:
    return partial(llm.embedding, _ids(count, rows), _leaf(rows, width))


@_for((1, 4096), (2**22, 1), (2**21, 7), (8192, 769))
def _embedding_forward(count: int, width: int) -> Bound:
    return partial(llm.embedding, _ids(count, 50257), random(50257, width))


@_for((2**22, 2), (2**20, 10), (8, 128256), (2048, 50257))
def _tvd(rows: int, classes: int) -> Bound:
    return partial(llm.tvd, _leaf(rows, classes), random(rows, classes))


@_for((2**22, 2), (2**20, 10), (65536, 1000), (1, 128256), (16, 262144), (2048, 50257))
def _cross_entropy(rows: int, classes: int) -> Bound:
    return partial(llm.cross_entropy, _leaf(rows, classes), _ids(rows, classes))


@_for(
    (1, 4096, 128256), (16, 4096, 128256), (512, 4096, 128256), (4096, 768, 50257), (2**18, 256, 10), (2048, 1023, 999)
)
def _fused_linear_cross_entropy(rows: int, width: int, classes: int) -> Bound:
    weight = _leaf(classes, width, scale=width**-0.5)
    return partial(llm.fused_linear_cross_entropy, _leaf(rows, width), weight, _ids(rows, classes))


_PERMUTED = (1, 8, 2048), (2**18, 2, 1), (2**18, 2, 7), (8192, 4, 2879), (16384, 1, 4096), (1024, 64, 512)


@_for(*_PERMUTED)
def _gather(tokens: int, top_k: int, width: int) -> Bound:
    indices, bin_ids, _, bins = moe.route(choices(tokens, top_k, 128, skewed=True), 128)
    return partial(moe.gather, _leaf(tokens, width), indices, bin_ids, bins, top_k)


@_for(*_PERMUTED)
def _scatter(tokens: int, top_k: int, width: int) -> Bound:
    indices, bin_ids, _, bins = moe.route(choices(tokens, top_k, 128, skewed=True), 128)
    return partial(moe.scatter, _leaf(tokens * top_k, width), indices, bin_ids, _leaf(tokens * top_k), bins, top_k)


def _routing(kind: str, tokens: int, top_k: int, experts: int) -> Tensor:
    ids = choices(tokens, top_k, experts, skewed=kind == "skewed")
    return torch.zeros_like(ids) if kind == "all to one" else ids


@_for(
    (1, 2048, 768, 32, 8, "even", "bfloat16"),
    (256, 2048, 768, 128, 8, "skewed", "bfloat16"),
    (4096, 2880, 2880, 32, 4, "skewed", "bfloat16"),
    (4096, 1023, 511, 16, 2, "even", "bfloat16"),
    (8192, 2048, 768, 64, 1, "all to one", "bfloat16"),
    (8192, 4096, 4096, 1, 1, "even", "bfloat16"),
    (65536, 64, 32, 512, 4, "even", "bfloat16"),
    (16384, 2049, 1023, 4, 2, "even", "bfloat16"),
    (4096, 1024, 1024, 8, 2, "even", "float32"),
    (8192, 2048, 2048, 2, 1, "even", "float32"),
    (4, 2048, 2048, 8, 2, "even", "float32"),
)
def _experts(tokens: int, hidden: int, inner: int, experts: int, top_k: int, routing: str, dtype: str) -> Bound:
    leaf = partial(_leaf, dtype=getattr(torch, dtype))
    matrices = leaf(experts, 2 * inner, hidden, scale=hidden**-0.5), leaf(experts, hidden, inner, scale=inner**-0.5)
    ids = _routing(routing, tokens, top_k, experts)
    return partial(moe.experts, leaf(tokens, hidden), *matrices, ids, leaf(tokens, top_k))


@_for(
    (16, 4096, 4096, 8, "even", "bfloat16"),
    (16384, 2049, 1023, 8, "skewed", "bfloat16"),
    (16384, 2048, 2048, 64, "all to one", "bfloat16"),
    (16384, 4096, 4096, 1, "even", "bfloat16"),
    (2**20, 16, 8, 4, "even", "bfloat16"),
    (2**19, 128, 128, 3, "skewed", "float32"),
    (8192, 2048, 2048, 4, "even", "float32"),
    (16, 4096, 4096, 8, "even", "float32"),
    (4099, 1023, 511, 2, "skewed", "float32"),
)
def _grouped_mm(rows: int, depth: int, width: int, experts: int, routing: str, dtype: str) -> Bound:
    leaf, bins = (
        partial(_leaf, dtype=getattr(torch, dtype)),
        moe.route(_routing(routing, rows, 1, experts), experts).bins,
    )
    return partial(moe.grouped_mm, leaf(rows, depth), leaf(experts, depth, width), bins)


@_for((1, 8), (2**17, 2), (2**17, 2048), (2**20, 512), (2**24, 8), (2**24, 2048))
def _route(count: int, experts: int) -> Bound:
    return partial(moe.route, _ids(count, experts), experts)


@_for((100, 31), (5000, 20), (2**17, 31), (2**20, 16), (2**24, 8), (2**24, 31))
def _sort(count: int, bits: int) -> Bound:
    return partial(moe.sort, _ids(count, 2**bits, torch.int32), bits)


@_for((100, 8), (2**24, 2), (2**24, 1025), (2**24, 2049), (2**22, 2**20))
def _histogram(count: int, bins: int) -> Bound:
    return partial(moe.histogram, _ids(count, bins, torch.int32), bins)


@_for((1, 128), (1, 10**4), (1, 2**24), (2**20, 3), (512, 4099))
def _inclusive_cumsum(rows: int, length: int) -> Bound:
    return partial(moe.inclusive_cumsum, _ids(rows * length, 9, torch.int32).view(rows, length), 1)


@_for((1, 2, 2**22), (1, 2**18, 2**20), (512, 8, 4099))
def _replicate(rows: int, experts: int, count: int) -> Bound:
    bins = torch.bincount(_ids(count, experts), minlength=experts).cumsum(0).int()
    return partial(moe.replicate, _leaf(rows, experts, dtype=torch.float32), bins, count)


def _graph(name: str) -> graph.Graph:
    size = _GRAPHS[name]
    return graph.Graph.from_edge_index(random_edges(size, "cuda", shuffled=True), size.nodes).prepare()


_real = partial(_leaf, dtype=torch.float32)


@_for(*(("small", "sum", width) for width in (1, 2, 7, 41, 602)), *((name, "sum", 64) for name in _GRAPHS))
def _spmm(name: str, reduce: Any, width: int) -> Bound:
    g = _graph(name)
    return partial(graph.spmm, g, "copy_lhs", reduce, _real(g.num_src, width))


@_for(
    ("small", "mean", 1, 1),
    ("small", "max", 1, 41),
    ("small", "sum", 8, 8),
    ("small", "sum", 3, 7),
    ("tiny", "max", 1, 1433),
)
def _weighted_spmm(name: str, reduce: Any, heads: int, width: int) -> Bound:
    g = _graph(name)
    return partial(graph.spmm, g, "mul", reduce, _real(g.num_src, heads, width), _real(g.num_edges, heads, 1))


@_for(
    ("small", "add", 1),
    ("small", "add", 7),
    ("small", "dot", 2),
    ("small", "dot", 602),
    ("sparse", "mul", 64),
    ("few nodes", "dot", 64),
)
def _sddmm(name: str, op: Any, width: int) -> Bound:
    g = _graph(name)
    return partial(graph.sddmm, g, op, _real(g.num_src, width), _real(g.num_dst, width))


@_for(("small", 1), ("small", 3), ("small", 41), ("tiny", 8), ("sparse", 4), ("few nodes", 4))
def _edge_softmax(name: str, heads: int) -> Bound:
    g = _graph(name)
    return partial(graph.edge_softmax, g, _real(g.num_edges, heads))


def _lengths(segments: int, count: int) -> Tensor:
    return torch.bincount(_ids(count, segments), minlength=segments)


@_for((1, 2**22, 1, "sum"), (32, 1000, 300, "mean"), (2**22, 2**22, 1, "max"), (2**16, 2**20, 41, "sum"))
def _segment_reduce(segments: int, count: int, width: int, reduce: Any) -> Bound:
    return partial(graph.segment_reduce, _lengths(segments, count), _real(count, width), reduce)


@_for((1, 2**22, 1), (2**21, 2**22, 1), (2**16, 2**20, 7))
def _segment_softmax(segments: int, count: int, width: int) -> Bound:
    return partial(graph.segment_softmax, _lengths(segments, count), _real(count, width))
