"""spmm, sddmm, the softmaxes and the segment ops, on the reference and on the kernels."""

import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opdock
from opdock.ops import graph
from opdock.runtime.base import caches
from opdock.simt.graph import tiling
from support import graph_oracles as oracles
from support.graphs import build, check, leaf, with_gradients
from support.memory import largest_inside_references
from support.views import views

INF, NAN = math.inf, math.nan
REDUCERS = [("sum", "first"), ("mean", "first"), ("max", "first"), ("min", "first"), ("max", "split")]
# Five sources and four destinations, with parallel edges, self-loops and a node on each side that has no edge.
SRC, DST, SIZES = [3, 0, 1, 0, 0, 2, 3, 1, 0], [1, 1, 2, 2, 2, 2, 0, 1, 0], (5, 4)
ROWS = {"u": 5, "v": 4, "e": len(SRC)}
BROADCASTS = [
    ((), ()),
    ((3,), ()),
    ((), (5,)),
    ((2, 5), (2, 1)),
    ((2, 5), (5,)),
    ((3, 1), (1, 2)),
    ((2, 3, 4), (1, 3, 4)),
]


def operands(op, device, lhs, rhs):
    left, right = torch.randn(lhs), torch.randn(rhs)
    right = right.abs() + 0.5 if op == "div" else right
    return None if op == "copy_rhs" else left.to(device), None if op == "copy_lhs" else right.to(device)


def check_spmm(device, src, dst, sizes, op, reduce, ties, x, w, **options):
    ours = partial(graph.spmm, build(src, dst, sizes, device), op, reduce, ties=ties)
    check("graph.spmm", ours, partial(oracles.spmm, src, dst, sizes[1], op, reduce, ties=ties), x, w, **options)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("sum", [[0, 5, 10, 0], [6, 3, 1, 0], [3, 1, 2, 1]]),
        ("mean", [[0, 2.5, 5, 0], [3, 1.5, 0.5, 0], [1.5, 0.5, 1, 0.5]]),
        ("max", [[0, 3, 6, 0], [0, 3, 1, 0], [3, 0, 2, 0]]),
        ("min", [[0, 2, 4, 0], [6, 0, 0, 0], [0, 1, 0, 1]]),
    ],
)
def test_spmm_worked_examples(backend, reduce, expected):
    x, w = leaf([1, 2, 3, 4], backend.device), leaf([1, 2, 3, 4], backend.device)
    assert with_gradients(graph.spmm(build(device=backend.device), "mul", reduce, x, w), x, w) == expected


def test_other_worked_examples(backend):
    g, x = build(device=backend.device), leaf([1, 2, 3, 4], backend.device)
    assert with_gradients(graph.sddmm(g, "sub", x, x), x) == [[1, -1, -1, -2], [2, -1, -1, 0]]
    assert with_gradients(graph.spmm(g, "copy_lhs", "max", x, w="ignored"), x) == [[0, 3, 2, 0], [0, 1, 1, 0]]
    weights = graph.edge_softmax(g, leaf([0, math.log(3), 5, 5], backend.device))
    assert weights.tolist() == pytest.approx([0.25, 0.75, 0.5, 0.5])
    lengths, values = torch.tensor([2, 0, 2], device=backend.device), leaf([3, 3, 1, 7], backend.device)
    found = {r: with_gradients(graph.segment_reduce(lengths, values, r), values) for r in ("sum", "mean", "max", "min")}
    assert found == {
        "sum": [[6, 0, 8], [1, 1, 1, 1]],
        "mean": [[3, 0, 4], [0.5, 0.5, 0.5, 0.5]],
        "max": [[3, 0, 7], [1, 0, 0, 1]],
        "min": [[3, 0, 1], [1, 0, 1, 0]],
    }


@pytest.mark.parametrize("op", oracles.BINARY)
def test_spmm_with_every_reducer(backend, op):
    shapes = itertools.cycle(BROADCASTS[list(oracles.BINARY).index(op) :] + BROADCASTS)
    for (reduce, ties), (lhs, rhs) in zip(REDUCERS, shapes, strict=False):
        x, w = operands(op, backend.device, (5, *lhs), (len(SRC), *rhs))
        check_spmm(backend.device, SRC, DST, SIZES, op, reduce, ties, x, w)


@pytest.mark.parametrize("op", [*oracles.BINARY, "dot"])
def test_sddmm_with_every_pair_of_targets(backend, op):
    g = build(SRC, DST, SIZES, backend.device)
    dots = [((), ()), ((1,), ()), ((5,), (5,)), ((2, 5), (5,)), ((1, 3), (2, 3)), ((2, 1), (2, 1))]
    shapes = itertools.cycle(dots if op == "dot" else BROADCASTS)
    for (left, right), (lhs, rhs) in zip(itertools.product("uve", repeat=2), shapes, strict=False):
        targets = {"lhs_target": left, "rhs_target": right}
        given = operands(op, backend.device, (ROWS[left], *lhs), (ROWS[right], *rhs))
        check(
            "graph.sddmm",
            partial(graph.sddmm, g, op, **targets),
            partial(oracles.sddmm, SRC, DST, op, **targets),
            *given,
        )


@given(data=st.data())
def test_any_small_graph_in_any_layout(backend, data):
    sizes = data.draw(st.tuples(st.integers(1, 6), st.integers(1, 6)))
    edges = data.draw(st.lists(st.tuples(*(st.integers(0, size - 1) for size in sizes)), max_size=20))
    src, dst = [u for u, _ in edges], [v for _, v in edges]
    op, (reduce, ties) = data.draw(st.sampled_from(["add", "sub", "mul"])), data.draw(st.sampled_from(REDUCERS))
    lhs, rhs = data.draw(st.sampled_from(BROADCASTS))
    x, w = (data.draw(views(shape, backend.device, whole=True)) for shape in ((sizes[0], *lhs), (len(src), *rhs)))
    for tensor in (x, w):  # with terms of one sign, a lone sum cannot cancel to less than its rounding
        tensor.new_empty(0).set_(tensor.untyped_storage()).abs_()
    check_spmm(backend.device, src, dst, sizes, op, reduce, ties, x, w, make_grad=torch.rand)


def test_broadcasting_that_the_kernels_refuse_runs_on_the_reference(triton_backend):
    device = triton_backend.device
    x, w = operands("mul", device, (5, 2, 1, 3), (len(SRC), 1, 4, 1))
    decision = opdock.explain(graph.spmm, build(SRC, DST, SIZES, device), "mul", "sum", x, w)
    assert decision.plugin == "reference" and "more than two runs" in str(decision)
    opdock.set_default("reference")
    check_spmm(device, SRC, DST, SIZES, "mul", "sum", "first", x, w)


# A hub that starts and ends off every boundary, one that is on them, and rows of about one chunk.
@pytest.mark.parametrize("lengths", [[67, 2 * 2048 + 150, 0, 63, 65, 127], [2048, 64, 128, 0]], ids=str)
def test_hubs_are_cut_up_and_put_together(backend, lengths):
    device, size = backend.device, len(lengths)
    owners = torch.arange(size).repeat_interleave(torch.tensor(lengths)).tolist()
    shuffled = torch.tensor(owners)[torch.randperm(len(owners))].tolist()
    whole, counts = (3 * torch.randn(len(owners), 1)).round().to(device), torch.tensor(lengths, device=device)
    check_spmm(device, shuffled, shuffled, (size, size), "add", "min", "first", whole[:size], whole)
    for reduce, ties in (("mean", "first"), ("max", "split")):
        ours = partial(graph.segment_reduce, counts, reduce=reduce, ties=ties)
        check("graph.segment_reduce", ours, partial(oracles.reduce_at, owners, size, reduce=reduce, ties=ties), whole)
    ours = partial(graph.edge_softmax, build(shuffled, shuffled, size, device))
    check("graph.edge_softmax", ours, partial(oracles.softmax_at, shuffled, size), whole / 3)


@pytest.mark.parametrize(("cache", "cached"), [(5 * 128, "a line of each row"), (128, "the hubs")])
def test_tables_that_outgrow_the_cache(triton_backend, monkeypatch, request, cache, cached):
    device, (src, dst) = triton_backend.device, torch.randint(4, (2, 330)).tolist()
    found, choose = set(), tiling.cached_part
    monkeypatch.setattr(tiling, "_CACHE", cache)
    monkeypatch.setattr(tiling, "cached_part", lambda *args: found.add(choose(*args)) or choose(*args))
    request.addfinalizer(caches.invalidate)
    caches.invalidate()
    op = "copy_lhs" if cached == "the hubs" else "mul"
    check_spmm(device, src, dst, (5, 4), op, "sum", "first", *operands(op, device, (5, 2, 32), (330, 2, 1)))
    assert found == {cached}
    if op == "mul":  # here it is the gradient that lies on the edges
        ours, oracle = partial(graph.sddmm, build(src, dst, 4, device), "dot"), partial(oracles.sddmm, src, dst, "dot")
        check("graph.sddmm", ours, oracle, *operands(op, device, (4, 64), (4, 64)))


def test_many_segments(backend):
    lengths = torch.randint(3, (4500,))
    ours = graph.segment_reduce(lengths.to(backend.device), torch.ones(int(lengths.sum()), device=backend.device))
    assert ours.tolist() == lengths.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hub_of_a_million_edges(backend, dtype):
    if backend.plugin == "interpreter":
        pytest.skip("slow in Triton's interpreter, where a smaller hub takes the same route")
    count, device = 10**6, backend.device
    g = graph.Graph(torch.arange(count, device=device) % 2, torch.ones(count, dtype=torch.int64, device=device), 2)
    x, w = leaf([[0.1] * 4, [0.7] * 4], device, dtype), leaf(torch.full((count,), 0.3), device)
    close = partial(
        torch.testing.assert_close, rtol=16 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps, atol=0
    )
    a, b, weight = x[0, 0].item(), x[1, 0].item(), w[0].item()
    for op, message, slope in (("mul", (a + b) / 2 * weight, weight), ("add", (a + b) / 2 + weight, 1)):
        out = graph.spmm(g, op, "sum", x, w)
        close(out.cpu().double(), torch.tensor([[0] * 4, [count * message] * 4], dtype=torch.float64))
        (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
        close(grad.cpu().double(), torch.full((2, 4), count / 2 * slope, dtype=torch.float64))
    assert with_gradients(graph.spmm(g, "copy_lhs", "max", x), x)[1] == [[0] * 4, [1] * 4]
    close(graph.edge_softmax(g, w.to(dtype)).cpu().double(), torch.full((count,), 1 / count, dtype=torch.float64))


def test_half_sums_neither_stall_nor_overflow(backend):
    g = build([0] * 4096, [0] * 4096, 1, backend.device)
    x = leaf([[1, 32]], backend.device, torch.float16)
    assert graph.spmm(g, "copy_lhs", "sum", x)[0, 0].item() == 4096
    assert with_gradients(graph.spmm(g, "copy_lhs", "mean", x), x) == [[[1, 32]], [[1, 1]]]


def test_the_same_bits_on_every_run(backend):
    g, w = build([0] * 900, [0] * 900, 1, backend.device), leaf([1e8, 1, -1e8] * 300, backend.device)
    assert len({graph.spmm(g, "copy_rhs", "sum", w=w).item() for _ in range(3)}) == 1


@pytest.mark.parametrize(
    ("values", "ties", "expected"),
    [
        ([0, -1], "split", [0, 1, 0]),
        ([2, 2], "split", [2, 0.5, 0.5]),
        ([2, 2], "first", [2, 1, 0]),
        ([1, INF], "first", [INF, 0, 1]),
        ([-INF, -INF], "first", [-INF, 1, 0]),
        ([-INF, -INF], "split", [-INF, 0.5, 0.5]),
        ([INF, NAN], "first", [NAN, 0, 1]),
        ([NAN, NAN], "first", [NAN, 1, 0]),
    ],
)
def test_ties_infinities_and_nan(backend, values, ties, expected):
    g = build([0, 0], [0, 0], 1, backend.device)
    for reduce, sign in (("max", 1), ("min", -1)):
        w = leaf(values, backend.device)
        out, grad = with_gradients(sign * graph.spmm(g, "copy_rhs", reduce, w=sign * w, ties=ties), w)
        assert out + grad == pytest.approx(expected, nan_ok=True)


def test_a_message_that_lost_spoils_no_gradient(backend):
    g, x, w = (
        build([0, 1], [0, 0], (2, 1), backend.device),
        leaf([2, -INF], backend.device),
        leaf([3, INF], backend.device),
    )
    assert with_gradients(graph.spmm(g, "mul", "max", x, w), x, w) == [[6], [3, 0], [2, 0]]


def test_softmax_of_extreme_logits(backend):
    lengths = torch.tensor([2, 2, 2, 1], device=backend.device)
    logits = leaf([-INF, 3, -INF, -INF, 1e30, 1e30, -1e30], backend.device)
    assert graph.segment_softmax(lengths, logits).tolist() == pytest.approx([0, 1, NAN, NAN, 0.5, 0.5, 1], nan_ok=True)


@pytest.mark.parametrize(("nodes", "edges", "width"), [(3, 0, 2), (0, 0, 2), (3, 2, 0)])
def test_nothing_to_reduce(backend, nodes, edges, width):
    g = build([0] * edges, [1] * edges, nodes, backend.device)
    x, w = leaf(torch.ones(nodes, width), backend.device), leaf(torch.ones(edges, width), backend.device)
    outs = [graph.spmm(g, "mul", reduce, x, w, ties=ties) for reduce, ties in REDUCERS]
    assert [out.tolist() for out in outs] == [[[0] * width] * nodes] * len(REDUCERS)
    outs += [graph.sddmm(g, "dot", x, x), graph.edge_softmax(g, w)]
    assert (outs[-2].tolist(), outs[-1].shape) == ([[0]] * edges, w.shape)
    grads = torch.autograd.grad(sum(out.sum() for out in outs), (x, w))
    assert [grad.tolist() for grad in grads] == [torch.zeros_like(t).tolist() for t in (x, w)]


@pytest.mark.parametrize(
    "op",
    [
        lambda g, x, w: graph.spmm(g, "mul", "mean", x, w),
        lambda g, x, w: graph.spmm(g, "div", "sum", x, w),
        lambda g, x, w: graph.spmm(g, "add", "max", x, w),
        lambda g, x, w: graph.spmm(g, "mul", "min", x, w, ties="split"),
        lambda g, x, w: graph.sddmm(g, "dot", x, x),
    ],
)
def test_references_hold_no_edges_by_features_tensor(op, monkeypatch):
    count = 2**15
    x, w = leaf(torch.randn(50, 2, 64)), leaf(torch.rand(count, 2, 1) + 1)
    with largest_inside_references(monkeypatch) as largest:
        op(graph.Graph(*torch.randint(50, (2, count)), 50), x, w).sum().backward()
    assert largest.steps == 2 and count <= largest.elements <= count * 128 // 8


def test_results_may_be_changed_in_place(backend):
    g, x = build(device=backend.device), leaf([1, -2, 3, 4], backend.device)
    assert with_gradients(graph.spmm(g, "copy_lhs", "sum", x).relu_(), x) == [[0, 4, 0, 0], [1, 0, 1, 0]]
    assert with_gradients(graph.sddmm(g, "copy_lhs", x).relu_(), x) == [[3, 1, 0, 1], [2, 0, 1, 0]]


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize("trained", ["x", "w"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_only_operands_that_the_gradient_reads_are_kept(backend, op, trained, create_graph):
    tensors = dict(zip("xw", operands(op, backend.device, (5, 3), (len(SRC), 1)), strict=True))
    own = tensors[trained].requires_grad_()
    wide = {name: tensor.detach().cpu().double().requires_grad_() for name, tensor in tensors.items()}
    (exact,) = torch.autograd.grad(oracles.spmm(SRC, DST, 4, op, "mean", **wide).sum(), wide[trained])
    tensors[trained] = own.clone()
    out = graph.spmm(build(SRC, DST, SIZES, backend.device), op, "mean", **tensors)
    unread = "xw" if op in ("add", "sub") else "" if (op, trained) == ("div", "w") else trained
    for name in unread:
        tensors[name].fill_(NAN)
    (grad,) = torch.autograd.grad(out.sum(), own, create_graph=create_graph)
    torch.testing.assert_close(grad.cpu(), exact.float())
