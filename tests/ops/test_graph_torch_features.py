"""The graph ops under the rest of PyTorch: compilers, export, transforms, checkpointing and higher derivatives."""

import io
from functools import partial

import pytest
import torch
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.ops import graph
from support.graphs import DST, SRC, build, leaf

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def attention(g, x):
    """Every op on floats, on [nodes, heads, features]."""
    weights = graph.edge_softmax(g, graph.sddmm(g, "dot", x, x))
    mixed = graph.spmm(g, "mul", "sum", x, weights) + graph.spmm(g, "sub", "max", x, weights, ties="split")
    degrees = g.in_degrees()
    return mixed + graph.segment_reduce(degrees, graph.segment_softmax(degrees, 3 * weights) * weights, "min")


class Attention(torch.nn.Module):
    def forward(self, g, x):
        return attention(g, x)


def random_case(nodes, edges, device="cpu", dtype=torch.float32):
    g = graph.Graph(*torch.randint(nodes, (2, edges)).to(device), nodes)
    return g, leaf(torch.randn(nodes, 2, 4), device, dtype)


def step(function, g, x):
    out = function(g, x)
    return out, *torch.autograd.grad(out.square().sum(), x)


@pytest.mark.parametrize("prepared", [True, False])
def test_a_model_compiles_whole_and_takes_new_sizes(backend, prepared):
    graphs = []

    def counting(module, inputs):
        graphs.append(sum("sort" in str(node.target) for node in module.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend=counting)
    for nodes, edges in ((7, 19), (9, 30)):
        g, x = random_case(nodes, edges, backend.device)
        found = step(compiled, g.prepare() if prepared else g, x)
        torch.testing.assert_close(found, step(attention, g, x))
    assert len(graphs) == 1 and (graphs[0] == 0) == prepared


def test_a_graph_can_be_built_in_compiled_code():
    def model(edge_index, x):
        g = graph.Graph.from_edge_index(edge_index, x.shape[0]).add_self_loops().reverse()
        return graph.spmm(g, "copy_lhs", "mean", x)

    edge_index, x = torch.tensor([SRC, DST]), leaf(torch.randn(4, 3))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, edge_index, x), step(model, edge_index, x))
    with pytest.raises(IndexError, match="names a node that does not exist"):
        compiled(edge_index + 2, x)


def test_structure_ops_compile_whole():
    def structure(g, row, col, rows):
        coo = graph.coo_sort(graph.Coo(row, col, 4, 4))
        return *g.in_edges(rows, "all"), graph.coo_row_nnz(coo, rows), graph.coo_slice_rows(coo, rows).data

    compiled = torch.compile(structure, fullgraph=True, backend="aot_eager")
    for rows in ([2, 1], [0, 3]):
        arguments = build(), torch.tensor(SRC), torch.tensor(DST), torch.tensor(rows)
        with torch._dynamo.config.patch({"capture_scalar_outputs": True} if torch.__version__ < "2.8" else {}):
            torch.testing.assert_close(compiled(*arguments), structure(*arguments))


def test_an_exported_program_takes_another_graph_and_trains():
    (g, x), stored = random_case(7, 19), io.BytesIO()
    program = torch.export.export(Attention(), (g, x.detach()))
    assert not any("sort" in str(node.target) for node in program.graph.nodes)
    torch.export.save(program, stored)
    stored.seek(0)
    other = random_case(7, 19)
    torch.testing.assert_close(step(torch.export.load(stored).module(), *other), step(attention, *other))


def test_tracing_leaves_nothing_fake_in_a_graph():
    g, x = random_case(7, 19)

    class Closed(torch.nn.Module):
        def forward(self, x):
            return attention(g, x)

    program = torch.export.export(Closed(), (x.detach(),), strict=False)
    torch.func.grad(lambda x: attention(g, x).sum())(x.detach())
    torch.testing.assert_close(step(lambda g, x: program.module()(x), g, x), step(attention, g, x))
    assert {type(tensor) for tensor in _pytree.tree_leaves(g)} == {torch.Tensor}


def test_meta_tensors_and_pytrees():
    g, x = random_case(7, 19)
    for moved in (g.to("meta"), _pytree.tree_map(lambda tensor: tensor.to("meta"), g)):
        assert attention(moved, x.to("meta")).shape == x.shape
        assert (moved.num_src, moved.num_dst, moved.num_edges) == (7, 7, 19)


def test_checkpointing_and_autocast_change_nothing(backend):
    g, x = random_case(7, 19, backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        found = step(partial(checkpoint, attention, use_reentrant=False), g, x)
    torch.testing.assert_close(found, step(attention, g, x), rtol=0, atol=0)


def test_higher_derivatives_and_transforms():
    g, x = build([2, 0, 1, 3, 3], [1, 1, 2, 2, 2]), leaf(torch.randn(4, 1, 2), dtype=torch.float64)
    function = partial(attention, g)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)
    batch = torch.randn(3, *x.shape)
    torch.testing.assert_close(torch.func.vmap(function)(batch), torch.stack([function(item) for item in batch]))


def test_questions_take_the_public_functions(triton_backend):
    g, x = random_case(7, 19, triton_backend.device)
    for op in (graph.spmm, "graph.spmm"):
        decision = opdock.explain(op, g, "copy_lhs", "sum", x=x)
        assert (decision.op, decision.plugin) == ("graph.spmm", triton_backend.plugin)
    assert opdock.explain(graph.coo_row_entries, graph.Coo(*g.edges(), 7, 7), 0).op == "graph.coo_slice_rows"
    assert opdock.capabilities(graph.sddmm, plugin="cuda")[0].op == "graph.sddmm"
