"""The graph kernels on a real device: captured graphs, and sizes at which the plans choose other tiles."""

from functools import partial

import pytest
import torch

import opdock
from opdock.ops import graph
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.verify.accuracy import mismatch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_backend")]


def skewed(nodes, edges):
    return (torch.rand(2, edges, device="cuda").square() * (nodes - 1)).long()


def step(function, tensors, grad=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach() if grad is None else grad.to(out.dtype))


@pytest.mark.parametrize("prepared", [True, False])
def test_replays_in_a_cuda_graph(prepared):
    edges, x = skewed(50, 3000), torch.randn(50, 2, 8, device="cuda")
    built = graph.Graph.from_edge_index(edges, 50).prepare()

    def attention(x):
        g = built if prepared else graph.Graph.from_edge_index(edges, 50)
        weights = graph.edge_softmax(g, graph.sddmm(g, "dot", x, x))
        return graph.spmm(g, "mul", "sum", x, weights) + graph.segment_reduce(g.in_degrees(), weights, "max")

    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(attention, [x])
    with torch.cuda.graph(captured, stream=stream):
        results = step(attention, [x])
    for _ in range(2):
        edges.copy_(skewed(50, 3000))
        x.normal_()
        captured.replay()
        torch.testing.assert_close(results, step(attention, [x]), rtol=0, atol=0)


SIZES = [(100_000, 300_000), (20_000, 400_000), (70_000, 17_000_000)]
CASES = [(op, *size) for op in ("graph.spmm", "graph.sddmm", "graph.edge_softmax") for size in SIZES]


@pytest.mark.parametrize(("op", "nodes", "edges"), [*CASES, ("graph.spmm unweighted", 300_000, 17_000_000)])
def test_large_graphs_match_fp64_and_repeat_their_bits(op, nodes, edges):
    g = graph.Graph.from_edge_index(skewed(nodes, edges), nodes)
    function, shapes = {
        "graph.spmm": (lambda x, w: graph.spmm(g, "mul", "mean", x, w), [(nodes, 128), (edges,)]),
        "graph.spmm unweighted": (lambda x: graph.spmm(g, "copy_lhs", "sum", x), [(nodes, 64)]),
        "graph.sddmm": (lambda x, y: graph.sddmm(g, "dot", x, y), [(nodes, 2, 20)] * 2),
        "graph.edge_softmax": (lambda logits: graph.edge_softmax(g, logits), [(edges, 4)]),
    }[op]
    tensors = [torch.rand(shape, device="cuda") for shape in shapes]
    grad = torch.rand_like(function(*tensors))
    found = step(function, tensors, grad)
    torch.testing.assert_close(step(function, tensors, grad), found, rtol=0, atol=0)
    with opdock.use("reference"):
        exact = step(function, [tensor.double() for tensor in tensors], grad)
    for ours, wanted in zip(found, exact, strict=True):
        assert mismatch(ours, wanted.cpu(), torch.float32, CATALOGUE[op.split()[0]].tolerance) is None


@pytest.mark.parametrize(("nodes", "edges"), SIZES)
@pytest.mark.parametrize("op", ["gat_attention", "gatv2_attention", "dot_attention"])
def test_attention_on_large_graphs_matches_fp64_and_repeats_its_bits(op, nodes, edges):
    g, rows = graph.Graph.from_edge_index(skewed(nodes, edges), nodes), (nodes, 2, 32)
    shapes = {"gat_attention": [rows[:2], rows[:2], rows], "gatv2_attention": [rows, rows, rows[1:]]}.get(
        op, [rows] * 3
    )
    function, tensors = partial(getattr(graph, op), g), [torch.randn(shape, device="cuda") / 2 for shape in shapes]
    found = step(function, tensors, grad := torch.randn(rows, device="cuda"))
    torch.testing.assert_close(step(function, tensors, grad), found, rtol=0, atol=0)
    with opdock.use("reference"):
        exact = step(function, [tensor.double() for tensor in tensors], grad)
    for ours, wanted in zip(found, exact, strict=True):
        assert (ours - wanted).norm() < 2**-17 * wanted.norm()  # a leaky ReLU's kink moves single elements by more
