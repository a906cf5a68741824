"""DGL's own layers and message passing give the same values and gradients with and without `install`."""

import contextlib
import copy
import gc
import importlib
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.integrations import dgl as ours
from opdock.integrations.dgl import graphs, installation, kernels
from support import backends
from support.dgl import load, ring_with_chords

NODES, EDGES, WIDTH = 9, 30, 4
SPMM, SDDMM, SOFTMAX = "graph.spmm", "graph.sddmm", "graph.edge_softmax"
SEGMENTS, MATMUL = "graph.segment_reduce", "moe.grouped_mm"
ATTENTION = {SPMM, SDDMM, SOFTMAX}
# How to make each layer from `dgl.nn`, the arguments after the graph, and the ops that it must reach.
LAYERS = {
    "AGNNConv": (lambda m: m.AGNNConv(), "x", ATTENTION),
    "APPNPConv": (lambda m: m.APPNPConv(2, 0.3), "x", {SPMM}),
    "CFConv": (lambda m: m.CFConv(4, 4, 5, 3), "x e", {SPMM}),
    "ChebConv": (lambda m: m.ChebConv(4, 3, 3), "x largest", {SPMM}),
    "DotGatConv": (lambda m: m.DotGatConv(4, 3, 2), "x", ATTENTION),
    "EdgeConv": (lambda m: m.EdgeConv(4, 3), "x", {SPMM, SDDMM}),
    "EdgeGATConv": (lambda m: m.EdgeGATConv(4, 4, 3, 2), "x e", ATTENTION),
    "EGATConv": (lambda m: m.EGATConv(4, 4, 3, 2, 2), "x e", ATTENTION),
    "EGNNConv": (lambda m: m.EGNNConv(4, 5, 3, 4), "x x e", {SPMM, SDDMM}),
    "GATConv": (lambda m: m.GATConv(4, 3, 2, residual=True), "x", ATTENTION),
    "GATConv weighted": (lambda m: m.GATConv(4, 3, 2), "x w", ATTENTION),
    "GATv2Conv": (lambda m: m.GATv2Conv(4, 3, 2), "x", ATTENTION),
    "GatedGCNConv": (lambda m: m.GatedGCNConv(4, 4, 4), "x e", {SPMM, SDDMM}),
    "GatedGraphConv": (lambda m: m.GatedGraphConv(4, 5, 2, 3), "x etypes", {SPMM}),
    "GCN2Conv": (lambda m: m.GCN2Conv(4, 1), "x x", {SPMM}),
    "GINConv max": (lambda m: m.GINConv(nn.Linear(4, 3), "max", learn_eps=True), "x w", {SPMM}),
    "GINEConv": (lambda m: m.GINEConv(nn.Linear(4, 3)), "x e", {SPMM}),
    "GMMConv": (lambda m: m.GMMConv(4, 3, 4, 2, "mean"), "x e", {SPMM}),
    "GraphConv": (lambda m: m.GraphConv(4, 3), "x", {SPMM}),
    "GraphConv weighted": (lambda m: m.GraphConv(4, 5), "x none w", {SPMM}),
    "HGTConv": (lambda m: m.HGTConv(4, 2, 2, 2, 3, dropout=0), "x ntypes etypes", {SPMM, SOFTMAX, MATMUL}),
    "NNConv": (lambda m: m.NNConv(4, 3, nn.Linear(4, 12), "max"), "x e", {SPMM}),
    "PNAConv": (lambda m: m.PNAConv(4, 4, ["mean", "max"], ["amplification"], 2.0), "x", set()),
    "RelGraphConv": (lambda m: m.RelGraphConv(4, 3, 3), "x etypes", {SPMM, MATMUL}),
    "RelGraphConv wide": (lambda m: m.RelGraphConv(4, 12, 3, "basis", 2), "x etypes", {SPMM, MATMUL}),
    "SAGEConv mean": (lambda m: m.SAGEConv(4, 3, "mean"), "x w", {SPMM}),
    "SAGEConv gcn": (lambda m: m.SAGEConv(4, 3, "gcn"), "x", {SPMM}),
    "SAGEConv pool": (lambda m: m.SAGEConv(4, 3, "pool"), "x", {SPMM}),
    "SAGEConv lstm": (lambda m: m.SAGEConv(4, 3, "lstm"), "x", {SDDMM}),
    "SGConv": (lambda m: m.SGConv(4, 3, 2), "x", {SPMM}),
    "TAGConv": (lambda m: m.TAGConv(4, 3), "x", {SPMM}),
    "TAGConv weighted": (lambda m: m.TAGConv(4, 3), "x w", {SPMM}),
}
POOLS = {
    "SumPooling": lambda m: m.SumPooling(),
    "AvgPooling": lambda m: m.AvgPooling(),
    "MaxPooling": lambda m: m.MaxPooling(),
    "GlobalAttentionPooling": lambda m: m.GlobalAttentionPooling(nn.Linear(4, 1)),
    "Set2Set": lambda m: m.Set2Set(4, 2, 1),
}
NEED_DGLS_GRAPH = {"ChebConv", "PNAConv", "TAGConv weighted"}  # they ask for a batch's sizes, or call `dgl.reverse`


@pytest.fixture
def dgl():
    dgl = load()
    importlib.import_module("dgl.nn")
    yield dgl
    ours.uninstall()


@pytest.fixture
def g(dgl):
    return dgl.graph(ring_with_chords(NODES, EDGES - NODES))


@pytest.fixture
def installed(dgl):
    opdock.set_default("reference")
    ours.install()


@pytest.fixture
def conversions(monkeypatch):
    """A weak reference to each Graph that is made from one of DGL's."""
    made, build = [], graphs.Graph.__init__

    def counted(self, *args, **kwargs):
        made.append(weakref.ref(self))
        build(self, *args, **kwargs)

    monkeypatch.setattr(graphs.Graph, "__init__", counted)
    return made


def floats(*shape, dtype=torch.float64):
    return (torch.rand(*shape, dtype=dtype) + 0.5).requires_grad_()


def arguments(names, g, dtype=torch.float64):
    nodes, edges = g.num_src_nodes(), g.num_edges()
    made = {
        "x": lambda: torch.randn(nodes, WIDTH, dtype=dtype, requires_grad=True),
        "e": lambda: floats(edges, WIDTH, dtype=dtype),
        "w": lambda: floats(edges, dtype=dtype),
        "ntypes": lambda: torch.randint(2, (nodes,)),
        "etypes": lambda: torch.randint(3, (edges,)),
        "largest": lambda: [2.0],
        "none": lambda: None,
    }
    return [made[name]() for name in names.split()]


def with_gradients(run, leaves):
    out = run()
    outs = list(out.values()) if isinstance(out, dict) else list(out) if isinstance(out, tuple) else [out]
    leaves = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    grads = [torch.linspace(-1, 2, each.numel(), dtype=each.dtype).view(each.shape) for each in outs]
    return outs, torch.autograd.grad(outs, leaves, grads, allow_unused=True)


def assert_same_when_installed(run, leaves, plugin="reference", tolerance=1e-10, installed_run=None):
    """Gives the ops that opdock ran."""
    with opdock.use(plugin, strict=True):
        with opdock.record() as calls:
            expected = with_gradients(run, leaves)
        assert not calls
        ours.install()
        with opdock.record() as calls:
            found = with_gradients(installed_run or run, leaves)
        ours.uninstall()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return {call.op for call in calls}


@pytest.fixture
def in_fp64():
    """Some layers make tensors of the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(dgl, g, in_fp64, name):
    make, names, ops = LAYERS[name]
    layer, args = make(dgl.nn), arguments(names, g)
    ran = assert_same_when_installed(lambda: layer(g, *args), [*args, *layer.parameters()])
    assert {op for op in ran if op in (*ATTENTION, MATMUL)} == ops


@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_opdocks_own_graph(dgl, g, in_fp64, name):
    make, names, _ = LAYERS[name]
    layer, args, own = make(dgl.nn), arguments(names, g), ours.DGLGraph.from_dgl(g)
    leaves = [*args, *layer.parameters()]
    with pytest.raises(AttributeError, match="DGLGraph") if name in NEED_DGLS_GRAPH else contextlib.nullcontext():
        assert assert_same_when_installed(lambda: layer(g, *args), leaves, installed_run=lambda: layer(own, *args))


@pytest.mark.skipif(backends.HAS_GPU, reason="DGL's wheel is for the CPU, where only the interpreter runs the kernels")
@pytest.mark.thorough(only="Rel|SAGE")
@pytest.mark.parametrize("name", ["GATConv", "SAGEConv pool", "RelGraphConv wide"])
def test_layers_on_the_triton_kernels(dgl, g, name):
    make, names, ops = LAYERS[name]
    layer, args = make(dgl.nn), arguments(names, g, torch.float32)
    leaves = [*args, *layer.parameters()]
    assert assert_same_when_installed(lambda: layer(g, *args), leaves, backends.TRITON.plugin, 2e-5) >= ops


@pytest.mark.parametrize("own_graph", [False, True])
@pytest.mark.parametrize("name", ["GraphConv", "GATConv", "SAGEConv pool", "EdgeConv"])
def test_layers_on_a_sampled_block_with_int32_ids(dgl, g, in_fp64, name, own_graph):
    seeds = torch.tensor([7, 2, 4], dtype=torch.int32)
    block = dgl.to_block(dgl.in_subgraph(g.int(), seeds), seeds)
    layer, args = LAYERS[name][0](dgl.nn), arguments("x", block)
    other = ours.DGLGraph.from_dgl(block) if own_graph else block
    leaves = [*args, *layer.parameters()]
    assert assert_same_when_installed(lambda: layer(block, *args), leaves, installed_run=lambda: layer(other, *args))


@pytest.mark.parametrize("name", POOLS)
def test_pooling(dgl, g, in_fp64, name):
    batch = dgl.batch([g, dgl.graph(([], []), num_nodes=0), dgl.graph(([0], [1]))])
    layer, args = POOLS[name](dgl.nn), arguments("x", batch)
    assert assert_same_when_installed(lambda: layer(batch, *args), [*args, *layer.parameters()]) == {SEGMENTS}


def test_a_typed_linear_on_sorted_rows(dgl, in_fp64):
    layer, x, types = dgl.nn.TypedLinear(4, 3, 4), floats(6, 4), torch.tensor([0, 0, 2, 2, 2, 3])
    assert assert_same_when_installed(lambda: layer(x, types, sorted_by_type=True), [x, layer.W]) == {MATMUL}


@pytest.fixture
def hetero(dgl):
    """Item 0 hears only from users, item 1 only from shops, item 2 from both and item 3 from nobody."""
    edges = {("user", "buys", "item"): ([0, 1, 2], [0, 0, 2]), ("shop", "sells", "item"): ([0, 1, 1], [1, 2, 1])}
    g = dgl.heterograph(edges, {"user": 3, "shop": 2, "item": 4})
    for kind in g.ntypes:
        g.nodes[kind].data["x"] = (-floats(g.num_nodes(kind), WIDTH)).detach().requires_grad_()
    return g


@pytest.mark.parametrize(("reducer", "across"), [("max", "max"), ("min", "min"), ("mean", "stack"), ("sum", "sum")])
def test_an_edge_type_without_messages_does_not_win_across_types(dgl, hetero, reducer, across):
    sign = -1 if reducer == "min" else 1

    def run():
        with hetero.local_scope():
            hetero.ndata["h"] = {kind: sign * x for kind, x in hetero.ndata["x"].items()}
            step = dgl.function.copy_u("h", "m"), getattr(dgl.function, reducer)("m", "out")
            hetero.multi_update_all({"buys": step, "sells": step}, across)
            return hetero.nodes["item"].data["out"]

    assert assert_same_when_installed(run, hetero.ndata["x"].values()) == {SPMM}


def test_dgl_keeps_its_kernels_that_fuse_edge_types(dgl, hetero):
    def run():
        with hetero.local_scope():
            hetero.update_all(dgl.function.copy_u("x", "m"), dgl.function.sum("m", "out"))
            hetero.apply_edges(dgl.function.u_dot_v("x", "x", "score"))
            return hetero.nodes["item"].data["out"], *hetero.edata["score"].values()

    assert assert_same_when_installed(run, hetero.ndata["x"].values()) == set()


def test_a_layer_for_each_edge_type_converts_each_once(dgl, hetero, in_fp64, conversions):
    layer = dgl.nn.HeteroGraphConv({name: dgl.nn.SAGEConv(4, 3, "mean") for name in hetero.etypes})
    x = hetero.ndata["x"]
    for _ in range(2):
        assert assert_same_when_installed(lambda: layer(hetero, x), [*x.values(), *layer.parameters()]) == {SPMM}
    assert len(conversions) == 2


def test_steps_on_some_of_the_edges(dgl, g):
    x, some, fn = floats(NODES, WIDTH), torch.tensor([20, 3, 11, 4]), dgl.function

    def run():
        with g.local_scope():
            g.ndata["x"] = x
            g.apply_edges(fn.u_sub_v("x", "x", "d"), some)
            g.send_and_recv(some, fn.u_mul_e("x", "d", "m"), fn.sum("m", "sent"))
            g.pull([1, 5], fn.copy_u("x", "m"), fn.max("m", "pulled"))
            weights = dgl.ops.edge_softmax(g, g.edata["d"][some], some, "src")
            ratios = dgl.ops.gsddmm(g, "div", x.detach(), x.detach(), "dst", "src")  # DGL's backward wants "v" and "u"
            return g.ndata["sent"], g.ndata["pulled"], weights, ratios * g.edata["d"]

    assert assert_same_when_installed(run, [x]) == ATTENTION


@pytest.mark.parametrize("name", ["copy_u_max", "copy_u_min", "copy_u_mean", "copy_u"])
@pytest.mark.parametrize("edges", [([], []), ([0, 1], [2, 2])], ids=str)
def test_nodes_without_edges(dgl, edges, name):
    g, x = dgl.graph(edges, num_nodes=3), torch.randn(3, 2)
    expected = getattr(dgl.ops, name)(g, x)
    ours.install()
    with opdock.use("reference"), opdock.record() as calls:
        torch.testing.assert_close(getattr(dgl.ops, name)(g, x), expected)
    assert calls


def test_what_is_not_floating_point_is_left_to_dgl(dgl, g, installed):
    with pytest.raises(dgl.DGLError, match="float"):
        dgl.ops.copy_u_sum(g, torch.ones(NODES, 2, dtype=torch.int64))
    a, b = torch.ones(2, 3, dtype=torch.int64), torch.ones(1, 3, 1, dtype=torch.int64)
    assert dgl.ops.gather_mm(a, b, idx_b=torch.tensor([0, 0])).tolist() == [[3], [3]]
    assert dgl.ops.segment_mm(a.float(), b.float(), [2]).tolist() == [[3], [3]]


def test_bad_ids_and_shapes(dgl, g, installed):
    with pytest.raises(ValueError, match=r"`x` has shape \[8, 2\]; expected \[9, ...\]"):
        dgl.ops.copy_u_sum(g, torch.ones(8, 2))
    with pytest.raises(IndexError, match="`eids` holds 30"):
        dgl.ops.edge_softmax(g, torch.ones(1), torch.tensor([30]))
    with pytest.raises(IndexError, match="`idx_b` holds 2 at position 1"):
        dgl.nn.TypedLinear(16, 16, 2)(torch.ones(2, 16), torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="adds up to 3"):
        dgl.ops.segment_reduce(torch.tensor([1, 2]), torch.ones(4))


def sums(dgl, g):
    with g.local_scope():
        g.ndata["x"] = 2.0 ** torch.arange(g.num_nodes())
        g.update_all(dgl.function.copy_u("x", "m"), dgl.function.sum("m", "x"))
        return g.ndata["x"].tolist()


def test_a_graph_is_converted_once_and_freed_with_its_conversion(dgl, installed, conversions):
    g, layer = dgl.graph(ring_with_chords(NODES, 5)), dgl.nn.GATConv(4, 3, 2)
    with torch.inference_mode():
        sums(dgl, g)
    for same in (g, g.local_var(), copy.copy(g), g["_E"], g.to("cpu")):
        layer(same, torch.randn(NODES, 4)).sum().backward()
    assert ours.from_dgl(g) is conversions[0]() and len(conversions) == 1
    assert b"opdock" not in pickle.dumps(g)
    del g, same
    gc.collect()
    assert conversions[0]() is None


def overwrite(ids, value):
    ids.numpy()[0] = value


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda g, src: g.add_edges([2], [0]), [4, 1, 3]),
        (lambda g, src: g.remove_edges([1]), [0, 1, 2]),
        (lambda g, src: g.add_nodes(1), [0, 1, 3, 0]),
        (lambda g, src: g.remove_nodes([0]), [0, 1]),
        (lambda g, src: overwrite(src, 2), [0, 4, 3]),
        (lambda g, src: overwrite(g.edges()[1], 0), [1, 0, 3]),
        (lambda g, src: overwrite(g["_E"].to("cpu").edges()[1], 0), [1, 0, 3]),
    ],
    ids=["add_edges", "remove_edges", "add_nodes", "remove_nodes", "the user's ids", "the graph's ids", "a view's"],
)
def test_a_change_in_place_is_seen(dgl, installed, change, expected):
    src = torch.tensor([0, 0, 1])
    g = dgl.graph((src, torch.tensor([1, 2, 2])))
    assert sums(dgl, g) == [0, 1, 3]
    change(g, src)
    assert sums(dgl, g) == expected


def test_an_id_that_was_overwritten_with_a_bad_one_raises_every_time(dgl, installed):
    g = dgl.graph(([0, 0, 1], [1, 2, 2]))
    sums(dgl, g)
    overwrite(g.edges()[0], 3)
    for _ in range(2):
        with pytest.raises(IndexError, match="`src` holds 3"):
            sums(dgl, g)


@pytest.mark.parametrize("only", ["csr", "csc"])
def test_a_graph_that_may_have_only_one_format(dgl, g, installed, conversions, only):
    restricted, x, w = g.formats(only), floats(NODES, 2), floats(EDGES, 1)
    for _ in range(2):
        assert torch.equal(dgl.ops.u_mul_e_sum(restricted, x, w), dgl.ops.u_mul_e_sum(g, x, w))
    assert len(conversions) == 2
    before = dgl.ops.u_add_v(restricted, x, x)
    restricted.adj_tensors(only)[1].zero_()
    assert not torch.equal(dgl.ops.u_add_v(restricted, x, x), before)


@pytest.mark.thorough
def test_compiled_code_converts_once_and_sees_changes(dgl, g, installed, conversions, fresh_compiler):
    layer, x = dgl.nn.GATConv(4, 3, 2), torch.randn(NODES, 4)
    compiled = torch.compile(layer, backend="aot_eager")
    torch.testing.assert_close(compiled(g, x), layer(g, x))
    before = compiled(g, x)
    assert len(conversions) == 1
    g.edges()[0].zero_()
    torch.testing.assert_close(compiled(g, x), layer(g, x))
    assert not torch.allclose(compiled(g, x), before)


def test_dgls_kernels_run_until_a_plugin_has_one_or_the_user_chooses(
    dgl, g, scratch_registry, logged_warnings, monkeypatch
):
    def kernels_run():
        with opdock.record() as calls:
            dgl.ops.copy_u_sum(g, torch.ones(NODES, 2))
        return [call.plugin for call in calls]

    def register(name, priority):
        def forward(plan, x, w, by_dst, dst_offsets, by_src, src_offsets, num_src, op, reduce):
            return dst_offsets.diff()[:, None] * x, None, None  # right for rows of ones

        kernel = opdock.plugin.Kernel(lambda call, chip: None, forward)
        options = {"device_type": "cpu", "dtypes": [torch.float32], "evidence": "hardware", "priority": priority}
        opdock.register_kernel(SPMM, kernel, name=name, **options)

    monkeypatch.setattr(kernels, "_LEAST_ROWS", 0)
    ours.install()
    register("opt_in/spmm", -1)
    assert kernels_run() == kernels_run() == []
    assert logged_warnings() == ["DGL's own kernel runs: no plugin has graph.spmm for float32 on cpu"]
    with opdock.use(ops={SPMM: "reference"}):
        assert kernels_run() == ["reference"]
    register("mine/spmm", 0)
    assert kernels_run() == ["mine"]


def test_by_default_a_large_graph_runs_on_the_cpu_plugin_and_a_small_one_on_dgl(dgl, g, caplog, monkeypatch):
    if not opdock.supports(SPMM, "cpu", torch.float32):
        pytest.skip("needs the cpu plugin, and a C++ compiler for it")
    large, layer = dgl.graph(ring_with_chords(2000, kernels._LEAST_ROWS - 2000)), dgl.nn.GATConv(4, 3, 2)
    x = torch.randn(2000, 4, requires_grad=True)
    expected = with_gradients(lambda: layer(large, x), [x])
    monkeypatch.setattr(kernels, "_logged", set())
    ours.install()
    with opdock.record() as calls, caplog.at_level("INFO", "opdock"):
        torch.testing.assert_close(with_gradients(lambda: layer(large, x), [x]), expected)
        for _ in range(2):
            layer(g, x[:NODES])
    ran = [(call.op, call.plugin) for call in calls if call.op in ATTENTION]
    assert ran == [(SDDMM, "cpu"), (SOFTMAX, "cpu"), (SPMM, "cpu")]
    assert caplog.text.count("DGL's own kernel runs for graph.spmm: it is faster below 16384 edges") == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_outside_the_block_that_chose(dgl, g, in_fp64, scratch_registry, reentrant):
    layer, x = dgl.nn.GATConv(4, 3, 2), floats(NODES, WIDTH)
    (expected,) = torch.autograd.grad(layer(g, x).sum(), x)
    ours.install()
    with opdock.use("reference"):
        out = checkpoint(layer, g, x, use_reentrant=reentrant)
    out.sum().backward()
    torch.testing.assert_close(x.grad, expected, rtol=1e-10, atol=1e-10)


def test_operands_follow_autocast_on_cuda_alone():
    with torch._subclasses.FakeTensorMode():
        operands = torch.empty(2, device="cuda"), torch.empty(2), None
        torch.set_autocast_enabled("cuda", True)  # the context manager refuses where there is no GPU
        try:
            with torch.autocast("cpu"):
                on_cuda, on_cpu, absent = kernels._cast(*operands)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert (on_cuda.dtype, on_cpu.dtype, absent) == (torch.float16, torch.float32, None)


def test_uninstall_undoes_any_number_of_installs(dgl):
    def bound():
        return [installation._find(*place)[2] for place in installation._REPLACEMENTS]

    before = bound()
    ours.install()
    ours.install()
    imported_meanwhile = dgl.ops.gather_mm
    assert not set(bound()) & set(before)
    ours.uninstall()
    ours.uninstall()
    assert bound() == before
    with opdock.record() as calls:
        imported_meanwhile(torch.ones(1, 2), torch.ones(1, 2, 2), idx_b=torch.tensor([0]))
    assert not calls


def test_a_dgl_that_is_laid_out_otherwise_is_left_alone(dgl, monkeypatch):
    before = dgl.ops.spmm.gspmm_internal
    monkeypatch.delattr(dgl.backend, "segment_mm")
    with pytest.raises(RuntimeError, match=r"not laid out as DGL 2\.1 is .*segment_mm"):
        ours.install()
    assert dgl.ops.spmm.gspmm_internal is before


def test_without_dgl(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ModuleNotFoundError, match="pip install --no-deps dgl"):
        ours.install()


@pytest.mark.thorough
def test_install_after_an_import_that_failed(dgl):
    program = """
import contextlib, opdock, torch
with contextlib.suppress(ImportError, FileNotFoundError):
    import dgl
opdock.integrations.dgl.install()
import dgl, dgl.function as fn
dgl.core, dgl.utils, dgl.backend, dgl.data.utils
with opdock.use("reference"), opdock.record() as calls:
    dgl.nn.GATConv(2, 2, 1)(dgl.batch([dgl.graph(([0, 1], [1, 0]))]), torch.ones(2, 2))
assert len(calls) == 3
dgl.graphbolt.ItemSet
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "dgl.graphbolt.ItemSet is unavailable: this DGL has no graphbolt for torch" in done.stderr
