"""The graph kernels on each path that their terms, tiles and hubs can take, against the fp64 oracles."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock.ops import graph, moe
from support import graph_oracles as oracles
from support import index_oracles
from support.graphs import build, check

WIDTHS = st.sampled_from([1, 2, 3, 7, 8, 17, 45, 70, 135, 203])  # about whole and partial vectors, and tiles of them
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
SIZES = 5, 4


@st.composite
def graphs(draw):
    """Some degrees pass 64, where a node's edges are split."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    count = draw(st.sampled_from([9, 20, 300]))
    return [torch.randint(nodes - 1, (count,)).tolist() for nodes in SIZES]


@st.composite
def features(draw, is_dot=False):
    full = draw(st.integers(1, 3)), draw(WIDTHS)
    kinds = st.sampled_from([(True, True), (False, True), *([] if is_dot else [(True, False), (False, False)])])
    return [tuple(size if has else 1 for size, has in zip(full, draw(kinds), strict=True)) for _ in range(2)]


def operands(op, dtypes, *shapes):
    """Whole numbers of one sign, which tie often and cannot cancel."""
    lhs, rhs = (torch.randint(1, 5, shape).to(dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    return None if op == "copy_rhs" else lhs * 8, None if op == "copy_lhs" else 2**rhs / 4


@settings(max_examples=200)
@given(
    graphs(),
    st.sampled_from(list(oracles.BINARY)),
    st.sampled_from(["sum", "mean", "max", "min"]),
    st.sampled_from(["first", "split"]),
    features(),
    st.tuples(DTYPES, DTYPES),
)
def test_spmm(ends, op, reduce, ties, shapes, dtypes):
    x, w = operands(op, dtypes, (SIZES[0], *shapes[0]), (len(ends[0]), *shapes[1]))
    ours = partial(graph.spmm, build(*ends, SIZES), op, reduce, ties=ties)
    check("graph.spmm", ours, partial(oracles.spmm, *ends, SIZES[1], op, reduce, ties=ties), x, w, make_grad=torch.rand)


@settings(max_examples=150)
@given(graphs(), st.sampled_from([*oracles.BINARY, "dot"]), st.text("uve", min_size=2, max_size=2), st.data())
def test_sddmm(ends, op, at, data):
    rows, shapes = {"u": SIZES[0], "v": SIZES[1], "e": len(ends[0])}, data.draw(features(op == "dot"))
    lhs, rhs = operands(op, data.draw(st.tuples(DTYPES, DTYPES)), (rows[at[0]], *shapes[0]), (rows[at[1]], *shapes[1]))
    targets = {"lhs_target": at[0], "rhs_target": at[1]}
    ours, exact = partial(graph.sddmm, build(*ends, SIZES), op, **targets), partial(oracles.sddmm, *ends, op, **targets)
    check("graph.sddmm", ours, exact, lhs, rhs, make_grad=torch.rand)


def check_attention(op, ends, heads, width, dtype, has_edges):
    u, v, e = (partial(lambda *shape: torch.randn(shape).to(dtype), rows, heads) for rows in (*SIZES, len(ends[0])))
    on_edges = (lambda *width: e(*width)) if has_edges else (lambda *width: None)
    signs = torch.tensor([1, -1, 1, -1, 1])[:, None]  # were all scores on one side of 0, a gradient would be exactly 0
    inputs = {
        "gat_attention": (u().abs() * signs, v() / 16, u(width), on_edges()),
        "gatv2_attention": (u(width).abs() * signs[:, None], v(width) / 16, u(width)[0] / width**0.5, on_edges(width)),
        "dot_attention": (v(width), u(width), u(width + 1), on_edges(width), on_edges(width + 1)),
    }[op]
    ours = partial(getattr(graph, op), build(*ends, SIZES))
    check(f"graph.{op}", ours, lambda *inputs: getattr(oracles, op)(*ends, *inputs)[0], *inputs)


ATTENTION = ["gat_attention", "gatv2_attention", "dot_attention"]


@pytest.mark.parametrize("op", ATTENTION)
@given(graphs(), st.integers(1, 3), WIDTHS, DTYPES, st.booleans())
def test_attention(op, ends, heads, width, dtype, has_edges):
    check_attention(op, ends, heads, width, dtype, has_edges)


@pytest.mark.parametrize("op", ATTENTION)
def test_attention_at_hubs_that_threads_share(op):
    check_attention(op, torch.randint(2, (2, 18_000)).tolist(), 2, 3, torch.float32, True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_sorting_in_parts(dtype):
    before, ids = torch.get_num_threads(), torch.randint(-3, 40, (100_003,), dtype=dtype)
    wide = ids * (torch.iinfo(dtype).max // 41)
    torch.set_num_threads(3)
    try:
        found = *moe.route(ids, 37), *moe.sort(wide), *moe.sort(wide, 23)
    finally:
        torch.set_num_threads(before)
    expected = *index_oracles.route(ids, 37), *index_oracles.sort(wide), *index_oracles.sort(wide, 23)
    torch.testing.assert_close(found, expected)
