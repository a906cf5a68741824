"""A patched model sorts a graph once, never serves a stale one, and keeps none beyond its `edge_index`."""

import contextlib
import functools
import gc
import pickle
import weakref

import pytest
import torch

pytest.importorskip("torch_geometric")

from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils import checkpoint
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn

import opdock
from opdock.integrations import pyg
from opdock.ops.graph import csr, structure
from opdock.ops.graph import edge_index as graphs
from support.pyg import (
    EDGES,
    LAYERS,
    NODES,
    STEPS,
    WIDTH,
    Stack,
    assert_same,
    edges,
    floats,
    outcome,
    twins,
    weights,
)
from support.pyg import on_references as on_references
from support.tracers import TRACERS

EDITS = {
    "in place": lambda edge_index: edge_index.copy_(edges()),
    "through a view": lambda edge_index: edge_index[0, :5].fill_(4),
    "through data": lambda edge_index: edge_index.data[1].copy_(edges()[1]),
    "through numpy": lambda edge_index: edge_index.numpy().__setitem__((1, -1), NODES - 1),
    "new data": lambda edge_index: setattr(edge_index, "data", edges(count=20)),
    "new dtype": lambda edge_index: setattr(edge_index, "data", edges().int()),
}


@pytest.fixture
def sorts(monkeypatch):
    """A weak reference to each table that is sorted. A graph has two: by destination, and for backward by source."""
    stack(*LAYERS)  # the first patch of a class sorts a graph of its own
    tables, group, group_both = [], structure.group, structure.group_both

    def counted(*groupings):
        tables.extend(weakref.ref(table) for table, _ in groupings)
        return groupings

    monkeypatch.setattr(structure, "group", lambda *args: counted(group(*args))[0])
    monkeypatch.setattr(structure, "group_both", lambda *args: counted(*group_both(*args)))
    return tables


def stack(*kinds, **options):
    return twins(Stack(*[LAYERS[kind](**options) for kind in kinds]))


@pytest.mark.parametrize(
    ("kinds", "options"),
    [(["gcn", "gat", "gat_v2", "gcn"], {}), (["sage", "gin", "graph"], {}), (["gcn"] * 3, {"cached": True})],
    ids=str,
)
def test_layers_and_steps_share_one_graph(kinds, options, sorts):
    pair, edge_index = stack(*kinds, **options), edges()
    for _ in range(3):
        assert_same(*pair, floats(NODES, WIDTH), edge_index)
    assert len(sorts) == 2


@pytest.fixture
def sorted_lengths(monkeypatch):
    stack(*LAYERS)
    lengths, sort = [], csr.sort_ids
    monkeypatch.setattr(csr, "sort_ids", lambda ids, most: lengths.append(len(ids)) or sort(ids, most))
    return lengths


@pytest.mark.parametrize(("small", "expected"), [(EDGES, [2 * EDGES]), (EDGES - 1, [EDGES, EDGES])])
def test_a_small_graph_is_sorted_both_ways_at_once(small, expected, monkeypatch, sorted_lengths):
    pair = stack("sage", "gin", "graph")
    monkeypatch.setattr(structure, "_SMALL", small)
    assert_same(*pair, floats(NODES, WIDTH), edges())
    with torch.no_grad():
        pair[1](floats(NODES, WIDTH), edges())
    assert sorted_lengths == [*expected, EDGES]


@pytest.mark.parametrize(("small", "count"), [(EDGES, 1), (0, 2)])
def test_a_cpu_plugins_counting_sort_is_used(small, count, monkeypatch):
    pair = stack("sage", "gin")
    monkeypatch.setattr(structure, "_SMALL", small)
    monkeypatch.setattr(structure, "has_kernel", lambda op, *rest: op == "moe.route")
    with opdock.use("auto", ops={"graph.*": "reference"}), opdock.record() as calls:
        x, edge_index = floats(NODES, WIDTH), edges()
        torch.testing.assert_close(*(outcome(model, x, edge_index) for model in pair))
    assert [call.op for call in calls].count("moe.route") == count


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_known_order_saves_its_sort(sorted_lengths):
    pair, edge_index = stack("sage", "gin"), EdgeIndex(edges(), sparse_size=(NODES, NODES)).sort_by("col")[0]
    adjacency = torch.eye(NODES, dtype=torch.float64).roll(1, 0).to_sparse_csr()
    for graph in (edge_index, adjacency) * 2:
        assert_same(*pair, floats(NODES, WIDTH), graph)
    assert sorted_lengths == [EDGES, NODES]  # by source, for backward


@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_edit_of_a_sparse_adjacency_is_seen():
    pair, adjacency = stack("sage"), torch.eye(NODES, dtype=torch.float64).to_sparse_csr()
    assert_same(*pair, floats(NODES, WIDTH), adjacency)
    adjacency.col_indices().data.copy_(torch.arange(NODES).roll(1))
    assert_same(*pair, floats(NODES, WIDTH), adjacency)


def test_layers_that_gather_their_own_messages_share_a_graph_and_see_an_edit(sorted_lengths):
    pair, edge_index = twins(Stack(*[gnn.ResGatedGraphConv(WIDTH, WIDTH) for _ in range(2)])), edges()
    for _ in range(2):
        assert_same(*pair, floats(NODES, WIDTH), edge_index, runs=STEPS)
    EDITS["through data"](edge_index)
    assert_same(*pair, floats(NODES, WIDTH), edge_index, runs=STEPS)
    assert sorted_lengths == [EDGES] * 2


def test_the_norm_is_computed_once(monkeypatch):
    made, norm = [], graphs._norm
    monkeypatch.setattr(graphs, "_norm", lambda graph, dtype: made.append(dtype) or norm(graph, dtype))
    (stock, patched), edge_index = stack("gcn", "gcn"), edges()
    for dtype in (torch.float32, torch.float64, torch.float32):
        x = floats(NODES, WIDTH, dtype=dtype)
        torch.testing.assert_close(patched.to(dtype)(x, edge_index), stock.to(dtype)(x, edge_index))
    assert made == [torch.float32, torch.float64]


def test_graphs_of_one_shape_take_turns(sorts):
    pair, both = stack("sage"), (edges(), edges())
    for edge_index in both * 2:
        assert_same(*pair, floats(NODES, WIDTH), edge_index)
    assert len(sorts) == 4


def test_one_edge_index_is_read_in_several_ways():
    edge_index = edges()
    for options in ({}, {"flow": "target_to_source"}, {"add_self_loops": False}):
        for nodes in (NODES, NODES + 2):
            assert_same(*stack("gcn", "gat", **options), floats(nodes, WIDTH), edge_index)


@pytest.mark.parametrize("kind", ["gcn", "sage", "gat"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_an_edit_is_seen(kind, edit, mode):
    (stock, patched), x = stack(kind), floats(NODES, WIDTH)
    with mode():
        edge_index = edges()
        before = patched(x, edge_index)
        EDITS[edit](edge_index)
        expected = stock(x, edge_index.long())
        torch.testing.assert_close(patched(x, edge_index), expected)
        assert not torch.allclose(before, expected)


def test_an_edit_leaves_an_equal_tensor_and_a_pending_backward_alone():
    (stock, patched), x, edge_index = stack("gcn"), floats(NODES, WIDTH), edges()
    twin, pending = edge_index.clone(), patched(x, edge_index)
    assert_same(stock, patched, x, twin)
    edge_index.copy_(edges())
    assert_same(stock, patched, x, edge_index)
    assert_same(stock, patched, x, twin)
    torch.testing.assert_close(torch.autograd.grad(pending.sum(), x), torch.autograd.grad(stock(x, twin).sum(), x))


def test_editing_the_returned_edges_changes_nothing():
    pair, x, edge_index = twins(LAYERS["gat"]()), floats(NODES, WIDTH), edges()
    pair[1](x, edge_index, return_attention_weights=True)[1][0].zero_()
    assert_same(*pair, x, edge_index, return_attention_weights=True)


def test_minibatches_in_reused_memory():
    pair, x, memory = stack("sage", "gcn"), floats(NODES, WIDTH), edges().numpy()
    for _ in range(5):
        memory[:] = edges().numpy()
        assert_same(*pair, x, torch.from_numpy(memory))


def test_a_minibatch_and_its_graph_are_freed_at_once(sorts):
    (_, patched), edge_index = stack("sage", "gcn", "gat"), edges()
    gc.disable()
    try:
        outcome(patched, floats(NODES, WIDTH), edge_index)
        assert all(table() is not None for table in sorts)
        key, reference = id(edge_index), weakref.ref(edge_index)
        del edge_index
        assert reference() is None and key not in graphs._by_owner
        assert [table() for table in sorts] == [None] * 4
    finally:
        gc.enable()


def test_unpatch_frees_the_graphs_of_live_batches(sorts):
    (_, patched), other, batches = stack("sage", "gcn"), stack("sage"), [edges() for _ in range(20)]
    for edge_index in batches:
        outcome(patched, floats(NODES, WIDTH), edge_index)
    pending = other[1](x := floats(NODES, WIDTH), edge_index := edges())
    assert sum(table() is not None for table in sorts) == 82
    pyg.unpatch(patched)
    assert [table() for table in sorts[:80]] == [None] * 80
    gradients = [torch.autograd.grad(out.sum(), x) for out in (pending, other[0](x, edge_index))]
    torch.testing.assert_close(*gradients)
    assert_same(*other, x, edge_index)


def test_nothing_is_pickled():
    (_, patched), edge_index = stack("gcn", "gat"), edges()
    before = len(pickle.dumps((patched, edge_index)))
    patched(floats(NODES, WIDTH), edge_index)
    assert len(pickle.dumps((patched, edge_index))) == before


def test_a_graph_from_inference_mode_serves_training(sorts):
    pair, edge_index, weighted = stack("gcn", "gat"), edges(), twins(LAYERS["gcn"]())
    with torch.inference_mode():
        pair[1](floats(NODES, WIDTH), edge_index)
        weighted[1](floats(NODES, WIDTH), edge_index, weights())
    assert_same(*pair, floats(NODES, WIDTH), edge_index)
    assert_same(*weighted, floats(NODES, WIDTH), edge_index, weights())
    assert len(sorts) == 2


def _save_everything():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.cat.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": _save_everything}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(options, sorts):
    (stock, patched), edge_index = stack("gcn", "gat"), edges()
    for _ in range(2):
        x = floats(NODES, WIDTH)
        checkpoint.checkpoint(patched, x, edge_index, **options).sum().backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad(stock(x, edge_index).sum(), x)[0])
    assert len(sorts) == 2


def test_a_dispatch_mode_does_not_sort_again(sorts):
    pair, edge_index = stack("sage", "sage"), edges()
    x = floats(NODES, WIDTH)
    with BaseTorchDispatchMode():
        torch.testing.assert_close(*(model(x, edge_index) for model in pair))
    assert len(sorts) == 2


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", TRACERS)
def test_a_trace_holds_no_graph(trace):
    (stock, patched), x, traced_on, other = stack("sage"), floats(NODES, WIDTH), edges(), edges()
    patched(x, traced_on)
    torch.testing.assert_close(trace(patched, (x, traced_on))(x, other), stock(x, other))


def compiled(model, **options):
    return torch.compile(model, **{"backend": "aot_eager", "fullgraph": True, **options})


def assert_compiles_to_same(stock, model, *args, **kwargs):
    torch.testing.assert_close(outcome(model, *args, **kwargs), outcome(stock, *args, **kwargs), rtol=1e-10, atol=1e-11)


adds_loops = pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7's fullgraph takes no size from data")


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    @adds_loops
    def test_every_layer_sorts_once_and_sees_an_edit(self, sorts):
        (stock, patched), x, edge_index = stack(*LAYERS), floats(NODES, WIDTH), edges()
        model = compiled(patched)
        for _ in range(2):
            assert_compiles_to_same(stock, model, x, edge_index)
        assert len(sorts) == 4  # with self-loops and without
        EDITS["through data"](edge_index)
        assert_compiles_to_same(stock, model, x, edge_index)

    @adds_loops
    def test_graphs_of_any_size_share_a_program(self, sorts):
        stock, patched = stack("sage", "gcn")
        model = compiled(patched, dynamic=True)
        assert_compiles_to_same(stock, model, floats(NODES, WIDTH), edges())
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_compiles_to_same(stock, model, floats(NODES + 4, WIDTH), edges(NODES + 4, NODES + 4, 41))
        assert len(sorts) == 8

    @pytest.mark.parametrize(
        ("kind", "options", "extra"),
        [
            ("gcn", {"improved": True}, lambda: {"edge_weight": weights()}),
            ("gcn", {"cached": True}, dict),
            ("gat", {"edge_dim": 2}, lambda: {"edge_attr": floats(EDGES, 2), "return_attention_weights": True}),
        ],
        ids=["weights", "cached", "attributes"],
    )
    @adds_loops
    def test_options(self, kind, options, extra, sorts):
        stock, patched = twins(LAYERS[kind](flow="target_to_source", **options))
        check = functools.partial(assert_compiles_to_same, stock, compiled(patched))
        for _ in range(2):
            check(floats(NODES, WIDTH), edges(), **extra())
        assert len(sorts) == (2 if options.get("cached") else 4)

    @adds_loops
    def test_each_size_that_depends_on_the_data_keeps_its_source(self):
        """Inductor's partitioner merges equal calls, and Inductor then fails on the merged call's size."""

        def count_lookups(program, inputs):
            counts.append(sum(node.target is torch.ops.opdock_pyg.graph.default for node in program.graph.nodes))
            return make_boxed_func(program)

        counts, (stock, patched) = [], stack("gcn", "gcn", "sage", "sage")
        backend = aot_autograd(fw_compiler=count_lookups, partition_fn=min_cut_rematerialization_partition)
        assert_compiles_to_same(stock, compiled(patched, backend=backend), floats(NODES, WIDTH), edges())
        assert counts == [3, 0]  # the layers without self-loops do share theirs, and backward has none

    def test_with_graph_breaks_allowed(self, sorts):
        (stock, patched), edge_index = stack("gcn"), edges()
        model = compiled(patched, fullgraph=False, backend="eager")
        for _ in range(2):
            assert_compiles_to_same(stock, model, floats(NODES, WIDTH), edge_index)
        assert len(sorts) == 2

    def test_a_method_replaced_later_is_seen(self):
        (stock, patched), x, edge_index = stack("sage"), floats(NODES, WIDTH), edges()
        model = compiled(patched, backend="eager")
        model(x, edge_index)
        for each in (stock, patched):
            each.layers[0].update = lambda inputs: 2 * inputs
        assert_compiles_to_same(stock, model, x, edge_index)
