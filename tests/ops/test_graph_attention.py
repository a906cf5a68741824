"""The fused attention ops, on the reference and on the kernels."""

import io
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.ops import graph
from opdock.runtime.base import caches
from opdock.simt.graph import attention as kernels
from support.attention import OPS, check, operands, step
from support.cases import function_of, samples
from support.graphs import build, leaf, with_gradients
from support.memory import largest_inside_references

INF, NAN = math.inf, math.nan
# Five sources and four destinations, with parallel edges, self-loops and a node on each side that has no edge.
SRC, DST, SIZES = [3, 0, 1, 0, 0, 2, 3, 1, 2], [1, 1, 2, 2, 2, 2, 0, 1, 0], (5, 4)
each_op = pytest.mark.parametrize("op", OPS)
slow_in_the_interpreter = pytest.mark.thorough(only="interpreter")


def small(op, **options):
    return operands(op, SIZES, len(SRC), **options)


@pytest.fixture
def tuned(monkeypatch):
    def tune(**constants):
        for op, tunings in kernels.TUNING.items():
            monkeypatch.setitem(kernels.TUNING, op, {name: t._replace(**constants) for name, t in tunings.items()})
        caches.invalidate()

    yield tune
    caches.invalidate()


@each_op
def test_every_option_at_once(backend, op):
    option = {"scale": 0.7} if op == "dot_attention" else {"negative_slope": -0.3}
    tensors = small(op, heads=3, width=3, edges=True, value_width=2)
    check(op, backend.device, SRC, DST, SIZES, tensors, dropout=0.4, return_weights=True, **option)


@slow_in_the_interpreter
@each_op
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (5, 1), (8, 8), (4, 64), (3, 48), (2, 130), (1, 1030), (1, 4096)])
def test_heads_of_any_width(backend, op, heads, width):
    check(op, backend.device, SRC, DST, SIZES, small(op, heads=heads, width=width))


@slow_in_the_interpreter
@pytest.mark.parametrize(("width", "value_width"), [(1, 9), (9, 1), (64, 4), (2, 96)])
def test_values_have_a_width_of_their_own(backend, width, value_width):
    tensors = small("dot_attention", width=width, value_width=value_width, edges=True)
    check("dot_attention", backend.device, SRC, DST, SIZES, tensors)


def test_a_head_too_wide_for_the_kernels_runs_on_the_reference(triton_backend):
    tensors = [tensor.to(triton_backend.device) for tensor in small("dot_attention", heads=1, width=4097)]
    decision = opdock.explain(graph.dot_attention, build(SRC, DST, SIZES, triton_backend.device), *tensors)
    assert decision.plugin == "reference" and "at most 4096 wide" in str(decision)


@slow_in_the_interpreter
@each_op
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("in_fp32", [(), (0,), (2,)], ids=str)
def test_half_types_mix_with_fp32(backend, op, half, in_fp32):
    tensors = [tensor if place in in_fp32 else tensor.to(half) for place, tensor in enumerate(small(op, edges=True))]
    out, weights, *grads = check(op, backend.device, SRC, DST, SIZES, tensors, return_weights=True)
    value = 0 if op == "gatv2_attention" else 2
    in_score = set(in_fp32) if op == "gatv2_attention" else set(in_fp32) - {value}
    assert (out.dtype, weights.dtype) == (tensors[value].dtype, torch.float32 if in_score else half)
    assert [grad.dtype for grad in grads] == [tensor.dtype for tensor in tensors]


# With chunks of 2, a bundle has 64 edges. Hubs that start and end off every boundary, and ones that are on them.
@pytest.mark.thorough(only=r"interpreter-.*(gat_|dot_|64, 2)")
@each_op
@pytest.mark.parametrize("degrees", [[3, 131, 0, 1, 5], [64, 2, 128, 0, 6]], ids=str)
def test_hubs_are_cut_up_and_put_together(backend, tuned, op, degrees):
    tuned(chunk=2)
    owners = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))
    src, dst = (owners[torch.randperm(len(owners))].tolist() for _ in range(2))
    check(op, backend.device, src, dst, (5, 5), operands(op, (5, 5), len(src), 1, 2, edges=True), dropout=0.2)


@pytest.mark.thorough
@each_op
def test_hubs_with_the_usual_chunks(triton_backend, op):
    owners = torch.arange(6).repeat_interleave(torch.tensor([67, 2 * 2048 + 150, 0, 63, 65, 127]))
    src, dst = (owners[torch.randperm(len(owners))].tolist() for _ in range(2))
    check(op, triton_backend.device, src, dst, (6, 6), operands(op, (6, 6), len(src), 1, 4, edges=True))


@pytest.mark.thorough
@each_op
@pytest.mark.parametrize("constants", [{"columns": 4, "slab": 256}, {"columns": 16, "loaded": 32}], ids=str)
def test_other_tunings_give_the_same_results(triton_backend, tuned, op, constants):
    tuned(chunk=2, **constants)
    check(op, triton_backend.device, SRC, DST, SIZES, small(op, heads=3, width=64))


@pytest.mark.thorough
def test_a_lane_adds_up_the_gradient_of_att_for_several_nodes(triton_backend, monkeypatch, request):
    monkeypatch.setattr(kernels, "_RESIDENT", 1)
    request.addfinalizer(caches.invalidate)
    caches.invalidate()
    sizes = (3 * 16 * (132 if triton_backend.device == "cuda" else 2) + 5, 7)
    src, dst = (torch.randint(size, (300,)).tolist() for size in sizes)
    check("gatv2_attention", triton_backend.device, src, dst, sizes, operands("gatv2_attention", sizes, 300))


@pytest.mark.thorough(only="gatv2|dot")
@each_op
def test_a_hub_of_a_million_edges(backend, op):
    """Equal scores and two kinds of source, so that every sum is long, of one sign, and known."""
    if backend.plugin == "interpreter":
        pytest.skip("slow in Triton's interpreter, where a smaller hub takes the same route")
    count, device = 10**6, backend.device
    g = graph.Graph(
        torch.arange(count, device=device) % 2, torch.zeros(count, dtype=torch.int64, device=device), (2, 1)
    )
    tensors = [tensor.zero_().to(device) for tensor in operands(op, (2, 1), count, 1, 1)]
    value = tensors[0 if op == "gatv2_attention" else 2] = leaf([[[0.1]], [[0.7]]], device)
    out, grad = with_gradients(getattr(graph, op)(g, *tensors), value)
    assert [out[0][0][0], grad[0][0][0], grad[1][0][0]] == pytest.approx([0.4, 0.5, 0.5], rel=2e-6)


@slow_in_the_interpreter
@each_op
def test_the_same_bits_on_every_run(backend, op):
    src, dst = torch.randint(3, (2, 250)).tolist()
    g, tensors = build(src, dst, 3, backend.device), operands(op, (3, 3), 250, edges=True)
    assert all(map(torch.equal, step(op, g, tensors), step(op, g, tensors)))


@slow_in_the_interpreter
@each_op
@pytest.mark.parametrize("planted", [NAN, INF])
def test_a_nan_or_infinity_stays_in_its_head(backend, op, planted):
    g, tensors = build(SRC, DST, SIZES, backend.device), small(op, edges=True)
    clean = step(op, g, tensors, return_weights=True)

    def head(tensor, index):
        return tensor.select(0 if tensor.shape == (2, 4) and op == "gatv2_attention" else 1, index)

    for place in range(len(tensors)):
        spoilt = [tensor.clone() for tensor in tensors]
        head(spoilt[place], 0).fill_(planted)
        found = step(op, g, spoilt, return_weights=True)
        assert not found[0][:3, 0].isfinite().any() and not found[0][3].any()
        assert all(torch.equal(head(own, 1), head(other, 1)) for own, other in zip(found, clean, strict=True))


@slow_in_the_interpreter
@each_op
def test_a_node_without_edges_spoils_nothing(backend, op):
    g, tensors = build(SRC, DST, SIZES, backend.device), small(op)
    clean = step(op, g, tensors)
    for tensor in tensors:
        if len(tensor) in SIZES:
            tensor[-1] = NAN
    assert all(map(torch.equal, step(op, g, tensors), clean))


def test_extreme_scores(backend):
    device = backend.device
    g = build([0, 1] * 4, [0, 0, 1, 1, 2, 2, 3, 3], (2, 4), device)
    scores = leaf([[score] for score in (-INF, 3, -INF, -INF, 1e30, 1e30, -1e30, -2e30)], device)
    zeros, value = torch.zeros(4, 1, device=device), leaf([[[1]], [[3]]], device)
    out, weights = graph.gat_attention(g, zeros[:2], zeros, value, scores, return_weights=True)
    assert weights.flatten().tolist() == pytest.approx([0, 1, NAN, NAN, 0.5, 0.5, 1, 0], nan_ok=True)
    assert out.flatten().tolist() == pytest.approx([3, NAN, 2, 1], nan_ok=True)
    (grad,) = torch.autograd.grad(out.sum(), scores)
    assert grad.flatten().tolist() == pytest.approx([0, 0, NAN, NAN, -0.5, 0.5, 0, 0], nan_ok=True)


@slow_in_the_interpreter
@pytest.mark.parametrize("op", ["gatv2_attention", "dot_attention"])
def test_backward_finds_the_same_huge_scores_as_forward(backend, op):
    """One rounding of such a score is more than an exponential can take."""
    tensors = [tensor * 1e6 for tensor in small(op, width=24)]
    found = step(op, build(SRC, DST, SIZES, backend.device), tensors)
    assert all(tensor.isfinite().all() for tensor in found)


@slow_in_the_interpreter
@each_op
def test_a_dropout_of_one_gives_zeros(backend, op):
    found = step(op, build(SRC, DST, SIZES, backend.device), small(op), dropout=1.0)
    assert not any(tensor.any() for tensor in found)


def test_dropout_moves_the_generator_as_torch_does_and_explain_leaves_it():
    g, tensors = build(SRC, DST, SIZES), small("gat_attention")
    start = torch.get_rng_state()
    opdock.explain(graph.gat_attention, g, *tensors, dropout=0.5)
    graph.gat_attention(g, *tensors)
    assert torch.equal(torch.get_rng_state(), start)
    graph.gat_attention(g, *tensors, dropout=0.5)
    after = torch.get_rng_state()
    torch.set_rng_state(start)
    F.dropout(torch.ones(len(SRC), 2), 0.5)
    assert torch.equal(torch.get_rng_state(), after)


@each_op
@pytest.mark.parametrize(
    ("sizes", "count", "heads", "width"),
    [((3, 2), 0, 2, 2), ((0, 2), 0, 2, 2), ((0, 0), 0, 2, 2), ((3, 2), 2, 0, 2), ((3, 2), 2, 2, 0)],
)
def test_nothing_to_attend_to(backend, op, sizes, count, heads, width):
    g, tensors = build([0] * count, [1] * count, sizes, backend.device), operands(op, sizes, count, heads, width, True)
    out, *grads = step(op, g, tensors, dropout=0.5)
    assert out.shape == (sizes[1], heads, width) and [grad.shape for grad in grads] == [t.shape for t in tensors]
    assert not any(tensor.any() for tensor in (out, *grads))


@each_op
def test_references_hold_no_edges_by_features_tensor(op, monkeypatch):
    count = 2**14
    g, tensors = graph.Graph(*torch.randint(50, (2, count)), 50), operands(op, (50, 50), count, 2, 64)
    with largest_inside_references(monkeypatch) as largest:
        step(op, g, tensors, dropout=0.1, return_weights=True)
    assert largest.steps == 2 and count <= largest.elements <= count * 128 // 4


@each_op
def test_backward_keeps_nothing_for_each_edge_and_not_the_result(op):
    g, tensors, saved = build(SRC, DST, SIZES), [tensor.requires_grad_() for tensor in small(op)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        getattr(graph, op)(g, *tensors)
    others = [t for t in saved if t.is_floating_point() and not any(t is tensor for tensor in tensors)]
    assert [tuple(tensor.shape) for tensor in others] == [(4, 2, 2)]


def all_three(g, x, dropout=0.0):
    out, weights = graph.gat_attention(g, x.sum(2), x[:, :, 0], x, dropout=dropout, return_weights=True)
    out = graph.gatv2_attention(g, out, x, x[0], weights[:, :, None].expand(-1, -1, x.shape[2]), dropout=dropout)
    return graph.dot_attention(g, out, x, x, dropout=dropout)


def trained(function, g, x):
    torch.manual_seed(1)
    out = function(g, x)
    return out, *torch.autograd.grad(out.square().sum(), x)


def random_case(nodes=7, edges=19, dtype=torch.float32):
    return graph.Graph(*torch.randint(nodes, (2, edges)), nodes).prepare(), leaf(torch.randn(nodes, 2, 3), dtype=dtype)


@pytest.mark.thorough
@pytest.mark.usefixtures("fresh_compiler")
def test_a_model_compiles_whole_and_takes_new_sizes():
    compiled = torch.compile(lambda g, x: all_three(g, x, 0.3), fullgraph=True, dynamic=True, backend="aot_eager")
    for case, stance in ((random_case(), "default"), (random_case(9, 30), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(trained(compiled, *case), trained(partial(all_three, dropout=0.3), *case))


@pytest.mark.thorough
def test_an_exported_program_takes_another_graph_and_trains():
    class Model(torch.nn.Module):
        def forward(self, g, x):
            return all_three(g, x)

    (g, x), other, stored = random_case(), random_case(), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (g, x.detach())), stored)
    stored.seek(0)
    torch.testing.assert_close(trained(torch.export.load(stored).module(), *other), trained(all_three, *other))


def test_checkpointing_autocast_and_meta_tensors():
    (g, x), model = random_case(), partial(all_three, dropout=0.3)
    with torch.autocast("cpu", torch.bfloat16):
        found = trained(partial(checkpoint, model, use_reentrant=False), g, x)
    torch.testing.assert_close(found, trained(model, g, x), rtol=0, atol=0)
    assert model(g.to("meta"), x.to("meta")).shape == x.shape


@pytest.mark.thorough
def test_higher_derivatives_and_transforms():
    g, x = random_case(4, 9, torch.float64)
    function = partial(all_three, g)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)
    batch = torch.randn(3, *x.shape)
    torch.testing.assert_close(torch.func.vmap(function)(batch), torch.stack([function(item) for item in batch]))


@pytest.mark.thorough(only="gat_|gatv2")
@each_op
def test_kernels_make_unchecked_ids_nan(triton_backend, unchecked_indices, monkeypatch, op):
    monkeypatch.setattr(graph.ids, "check_ranges", lambda *args: None)
    tensors = operands(op, (4, 4), 4, 1, 1, edges=True)

    def nans(src, dst):
        found = step(op, build(src, dst, 4, triton_backend.device, validate=False), tensors, return_weights=True)
        return [found[place].isnan().flatten().int().tolist() for place in (0, 1, -1)]

    for bad in (-1, 4):
        assert nans([2, bad, 1, 0], [1, 1, 2, 2]) == [[0, 1, 0, 0], [1, 1, 0, 0], [1] * 4]
        assert nans([2, 0, 1, 0], [1, 1, bad, 2]) == [[1] * 4] * 3


G, ONES = build(num_nodes=(3, 5)), torch.ones
GOOD = {
    "gat_attention": {"src_score": ONES(3, 2), "dst_score": ONES(5, 2), "value": ONES(3, 2, 8)},
    "gatv2_attention": {"src": ONES(3, 2, 8), "dst": ONES(5, 2, 8), "att": ONES(2, 8)},
    "dot_attention": {"query": ONES(5, 2, 8), "key": ONES(3, 2, 8), "value": ONES(3, 2, 6)},
}
HALVES = {"src": ONES(3, 2, 8).half(), "att": ONES(2, 8).bfloat16()}
BAD = [
    ("gat_attention", {"g": None}, TypeError, "`g` has type NoneType"),
    ("gat_attention", {"value": ONES(3, 16)}, ValueError, "`value` has shape [3, 16]; expected [3, heads, width]"),
    ("gat_attention", {"src_score": ONES(3)}, ValueError, "`src_score` has shape [3]; expected [3, 2]"),
    ("gat_attention", {"src_score": [1.0]}, TypeError, "`src_score` has type list"),
    ("gat_attention", {"dst_score": ONES(3, 2)}, ValueError, "`dst_score` has shape [3, 2]; expected [5, 2]"),
    ("gat_attention", {"dst_score": None}, TypeError, "`dst_score` "),
    ("gat_attention", {"edge_score": ONES(4, 1)}, ValueError, "`edge_score` has shape [4, 1]; expected [4, 2]"),
    ("gat_attention", {"src_score": ONES(3, 2).long()}, TypeError, "`src_score` has dtype torch.int64"),
    ("gat_attention", {"negative_slope": INF}, ValueError, "`negative_slope` is inf; expected a finite number"),
    ("gat_attention", {"dropout": 1.5}, ValueError, "`dropout` is 1.5; expected a probability, from 0 to 1"),
    ("gat_attention", {"dropout": -0.1}, ValueError, "`dropout` is -0.1; expected a probability"),
    ("gat_attention", {"dropout": [0.5]}, TypeError, "`dropout` has type list"),
    ("gat_attention", {"dropout": None}, TypeError, "`dropout` "),
    ("gatv2_attention", {"att": ONES(1, 2, 8)}, ValueError, "`att` has shape [1, 2, 8]; expected [2, 8]"),
    ("gatv2_attention", {"dst": ONES(5, 2, 4)}, ValueError, "`dst` has shape [5, 2, 4]; expected [5, 2, 8]"),
    ("gatv2_attention", {"edge": ONES(5, 2, 8)}, ValueError, "`edge` has shape [5, 2, 8]; expected [4, 2, 8]"),
    ("gatv2_attention", {"att": ONES(2, 8).double()}, TypeError, "`att` has dtype torch.float64; expected torch.f"),
    ("gatv2_attention", HALVES, TypeError, "`att` has dtype torch.bfloat16; expected torch.float16, as `src` has"),
    ("gatv2_attention", {"att": ONES(2, 8, device="meta")}, ValueError, "`att` is on meta; expected cpu"),
    ("dot_attention", {"key": ONES(3, 2, 6)}, ValueError, "`key` has shape [3, 2, 6]; expected [3, 2, 8]"),
    (
        "dot_attention",
        {"value": ONES(3, 1, 6)},
        ValueError,
        "`value` has shape [3, 1, 6]; expected [3, 2, value width]",
    ),
    (
        "dot_attention",
        {"edge_value": ONES(4, 2, 8)},
        ValueError,
        "`edge_value` has shape [4, 2, 8]; expected [4, 2, 6]",
    ),
    ("dot_attention", {"scale": -INF}, ValueError, "`scale` is -inf; expected a finite number"),
]


@pytest.mark.parametrize(("op", "bad", "kind", "message"), BAD, ids=[message for *_, message in BAD])
def test_the_error_says_what_is_wrong(op, bad, kind, message):
    for dropout in (0.0, 0.5):
        with pytest.raises(kind, match=re.escape(f"graph.{op}: {message}")):
            getattr(graph, op)(**{"g": G, "dropout": dropout, **GOOD[op], **bad})


@each_op
def test_an_op_checks_the_tensors_that_it_is_handed(op):
    opdock.set_default("reference")  # a C++ kernel checks only the ids that it uses
    function, arguments = function_of(f"graph.{op}"), samples(f"graph.{op}", torch.float32, "cpu")["heads"]
    for name in ("by_dst", "dst_offsets", "by_src", "src_offsets"):
        with pytest.raises(IndexError, match=op):
            function(**arguments | {name: arguments[name] + 1000})
    for keep, message in ((None, "is None"), (ONES(23, 2), "has dtype"), (ONES(23, 1).bool(), "has shape")):
        with pytest.raises((TypeError, ValueError), match=f"`keep` {message}"):
            function(**arguments | {"keep": keep, "dropout": 0.5})


@pytest.mark.thorough
def test_the_benchmarks_agree_with_their_peers_on_a_tiny_graph():
    from benchmarks import graph as rows
    from benchmarks import graph_data, tune_attention

    tiny = graph_data.Size("small", 60, 500)
    found = list(rows.attention(tiny, "cpu"))
    assert len(found) == 3 and all("composed" in row.speedups and row.peak_bytes["opdock"] for row in found)
    assert len(list(rows.attention_growth("cpu", tiny))) == 2
    assert len(list(tune_attention.sweep(rows.Case(tiny, "cpu"), most=1))) == 9
