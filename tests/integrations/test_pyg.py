"""A patched PyG layer has the values, gradients and dtypes of a stock one."""

import pytest
import torch

pytest.importorskip("torch_geometric")

from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn

from opdock.integrations import pyg
from support.pyg import (
    EDGES,
    FUSED,
    LAYERS,
    NODES,
    STEPS,
    STOCK,
    WIDTH,
    assert_same,
    edges,
    floats,
    outcome,
    twins,
    weights,
)
from support.pyg import on_references as on_references

FLOWS = ["source_to_target", "target_to_source"]
ATTENTION = ["gat", "gat_v2"]
every_layer = pytest.mark.parametrize("kind", LAYERS)


@every_layer
@pytest.mark.parametrize("aggr", ["add", "mean", "max", "min"])
@pytest.mark.parametrize("flow", FLOWS)
def test_aggregations(kind, aggr, flow):
    assert_same(*twins(LAYERS[kind](aggr=aggr, flow=flow)), floats(NODES, WIDTH), edges())


@every_layer
def test_each_backend(kind, backend):
    stock, patched = (model.to(backend.device) for model in twins(LAYERS[kind](), torch.float32))
    inputs = floats(NODES, WIDTH, dtype=torch.float32).to(backend.device), edges().to(backend.device)
    torch.testing.assert_close(outcome(patched, *inputs), outcome(stock, *inputs), rtol=1e-4, atol=1e-5)


OPTIONS = [
    ("gcn", {"bias": False}),
    ("gcn", {"node_dim": 0}),
    ("sage", {"project": True}),
    ("sage", {"normalize": True, "root_weight": False, "bias": False}),
    ("sage", {"aggr": gnn.MaxAggregation()}),
    ("gin", {"eps": 0.3, "train_eps": True}),
    ("gat", {"inputs": (WIDTH, WIDTH)}),
    ("gat_v2", {"share_weights": True}),
    *[
        (kind, options)
        for kind in ATTENTION
        for options in (
            {"concat": False, "residual": True},
            {"concat": False, "heads": 1},
            {"residual": True, "bias": False},
            {"negative_slope": -0.5},
            {"negative_slope": 0.0},
        )
    ],
]


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(("kind", "options"), OPTIONS, ids=str)
def test_options(kind, options, flow):
    assert_same(*twins(LAYERS[kind](flow=flow, **options)), floats(NODES, WIDTH), edges())


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("shape", [None, (EDGES,), (EDGES, 1)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}, {"aggr": "max"}], ids=str
)
def test_gcn_normalisation(options, shape, flow):
    pair, edge_index = twins(LAYERS["gcn"](flow=flow, **options)), edges()
    for _ in range(2):  # the second call has the graph already, and other weights
        assert_same(*pair, floats(NODES, WIDTH), edge_index, shape and weights(*shape))


def test_gcn_with_weighted_degrees_of_zero():
    edge_index = edges()
    weight = weights().detach().masked_fill(edge_index[1] == 3, 0)
    assert_same(*twins(LAYERS["gcn"](add_self_loops=False)), floats(NODES, WIDTH), edge_index, weight)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", [{}, {"improved": True, "flow": FLOWS[1]}, {"add_self_loops": False}], ids=str)
def test_cached_gcn_keeps_its_first_graph_until_it_is_reset(options, weighted):
    stock, patched = twins(LAYERS["gcn"](cached=True, **options))

    def compare(**expected):
        assert_same(stock, patched, floats(NODES, WIDTH), edges(), weights().detach() if weighted else None, **expected)

    compare()
    compare()
    for layer in (stock, patched):
        torch.manual_seed(2)
        layer.reset_parameters()
    compare()
    pyg.unpatch(patched)
    compare(runs=STOCK)
    pyg.patch(patched)
    compare()


@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
@pytest.mark.parametrize("shape", [(EDGES,), (EDGES, 1)], ids=str)
def test_graph_conv_weights(aggr, shape):
    assert_same(*twins(LAYERS["graph"](aggr=aggr)), floats(NODES, WIDTH), edges(), edge_weight=weights(*shape))


@pytest.mark.parametrize("kind", ATTENTION)
def test_an_infinite_feature_in_one_head_leaves_the_others_alone(kind):
    make, (x, edge_index) = gnn.GATConv if kind == "gat" else gnn.GATv2Conv, (floats(NODES, WIDTH), edges())
    results = []
    for layer in twins(make(WIDTH, 3, heads=2)):
        linear = layer.lin if kind == "gat" else layer.lin_l
        linear.weight.data[0, 0] = torch.inf
        out = layer(x, edge_index)
        of_weight, of_att = torch.autograd.grad(
            out.sum(), [linear.weight, layer.att_src if kind == "gat" else layer.att]
        )
        assert not out[:, :3].isfinite().all()
        results.append((out[:, 3:], of_weight[3:], of_att[0, 1]))
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_has_stocks_second_derivatives(kind):
    x, edge_index, results = floats(NODES, WIDTH), edges(), []
    for layer in twins(LAYERS[kind]()):
        firsts = torch.autograd.grad(layer(x, edge_index).square().sum(), [x, *layer.parameters()], create_graph=True)
        results.append(torch.autograd.grad(sum(first.square().sum() for first in firsts), [x, *layer.parameters()]))
    torch.testing.assert_close(*results)


def test_tied_maxima_share_the_gradient():
    x = torch.randint(1, 3, (NODES, WIDTH), dtype=torch.float64).requires_grad_()
    assert_same(*twins(LAYERS["sage"](aggr="max")), x, edges())


def test_a_maximum_of_zero_gets_the_whole_gradient():
    """PyG's scatter counts the zero that it starts from as one more tie."""
    layer, x = gnn.GINConv(torch.nn.Identity(), aggr="max"), torch.tensor([[0.0], [-1.0]], requires_grad=True)
    pyg.patch(layer)
    layer((x, None), torch.tensor([[0, 1], [0, 0]])).sum().backward()
    assert x.grad.tolist() == [[1], [0]]


@pytest.mark.parametrize("kind", ["sage", "gin", "graph", *ATTENTION])
@pytest.mark.parametrize("num_dst", [6, NODES, 12])
def test_bipartite(kind, num_dst):
    x, edge_index = (floats(NODES, WIDTH), floats(num_dst, WIDTH)), edges(NODES, num_dst)
    pair = twins(LAYERS[kind](**{"residual": True} if kind in ATTENTION else {}))
    assert_same(*pair, x, edge_index)
    if kind != "gat_v2":
        assert_same(*pair, list(x), edge_index, size=(NODES, num_dst))
        assert_same(*pair, (x[0], None), edge_index, size=(NODES, num_dst))
        assert_same(*pair, (x[0], None), edges())
    if kind not in ATTENTION:
        assert_same(*pair, (x[0], None), edge_index, size=(None, num_dst))
    if kind != "gin":
        assert_same(*twins(LAYERS[kind](inputs=(WIDTH, 2))), (x[0], floats(num_dst, 2)), edge_index)


@pytest.mark.parametrize("kind", ["sage", "gin", "graph", *ATTENTION])
def test_a_pair_in_the_reverse_flow(kind):
    assert_same(*twins(LAYERS[kind](flow=FLOWS[1])), (floats(NODES, WIDTH), floats(NODES, WIDTH)), edges())


@pytest.mark.parametrize("kind", ATTENTION)
@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("loops", [True, False])
@pytest.mark.parametrize("asked", [True, False])
def test_attention_weights_and_dropout(kind, flow, loops, asked):
    pair = twins(LAYERS[kind](flow=flow, add_self_loops=loops, dropout=0.4))
    for training in (True, False):
        pair = [layer.train(training) for layer in pair]
        assert_same(*pair, floats(NODES, WIDTH), edges(), return_attention_weights=asked)


@pytest.mark.parametrize("kind", ATTENTION)
@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    "options",
    [{}, {"fill_value": "max"}, {"fill_value": 0.5}, {"fill_value": torch.tensor(2.0)}, {"add_self_loops": False}],
    ids=str,
)
def test_edge_attributes(kind, flow, options):
    for shape in ((EDGES,), (EDGES, 3)):
        pair = twins(LAYERS[kind](flow=flow, edge_dim=3 if shape[1:] else 1, **options))
        assert_same(*pair, floats(NODES, WIDTH), edges(), floats(*shape))
    assert_same(*pair, floats(NODES, WIDTH), edges())


def test_gat_ignores_attributes_without_edge_dim():
    assert_same(*twins(LAYERS["gat"]()), floats(NODES, WIDTH), edges(), floats(EDGES, 3))


@every_layer
def test_unusual_inputs(kind):
    pair, x = twins(LAYERS[kind]()), floats(NODES, WIDTH)
    assert_same(*pair, floats(WIDTH, NODES).T, edges().T.contiguous().T)
    assert_same(*pair, torch.nn.Parameter(x.detach()), torch.tensor([[2], [2]]))
    assert_same(
        *pair,
        x,
        torch.zeros(2, 0, dtype=torch.int64),
        runs=FUSED if kind == "gcn" else STEPS if "gat" in kind else STOCK,
    )
    edge_index = edges()
    torch.testing.assert_close(pair[1](x, edge_index.int()), pair[0](x, edge_index))


@every_layer
def test_second_derivatives(kind):
    def penalised(layer):
        (slope,) = torch.autograd.grad(layer(x, edge_index).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    x, edge_index, (stock, patched) = floats(NODES, WIDTH), edges(), twins(LAYERS[kind]())
    torch.testing.assert_close(penalised(patched), penalised(stock), rtol=1e-10, atol=1e-10)


@every_layer
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["autocast", "autocast with half input", "half weights"])
def test_half_precision_has_stocks_dtypes(kind, half, mode):
    options = {"bias": False} if kind == "gcn" and half == torch.float16 else {}
    stock, patched = twins(LAYERS[kind](**options), half if mode == "half weights" else torch.float32)
    x, edge_index = floats(NODES, WIDTH, dtype=torch.float32 if mode == "autocast" else half), edges()
    calls = [{}, {"return_attention_weights": True}] if kind in ATTENTION else [{}]
    if kind in ("gcn", "graph"):
        calls += [{"edge_weight": weights(dtype=dtype)} for dtype in {half, next(stock.parameters()).dtype}]
    for extra in calls:
        with torch.autocast("cpu", half, enabled=mode != "half weights"):
            found, expected = (outcome(layer, x, edge_index, **extra) for layer in (patched, stock))
        for ours, theirs in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
            assert ours.dtype == theirs.dtype
        for ours, theirs in zip(found[0], expected[0], strict=True):
            assert (ours - theirs).abs().max() <= 4 * torch.finfo(half).eps * theirs.abs().max()


def test_float16_autocast_sums_beyond_its_range():
    stock, patched = twins(LAYERS["gcn"](normalize=False), torch.float32)
    inputs = torch.ones(NODES, WIDTH), edges(), torch.full((EDGES,), 1e6)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(patched(*inputs), stock(*inputs))


def test_wider_weights_promote_the_result():
    stock, patched = twins(LAYERS["gcn"](), torch.float32)
    inputs = torch.randn(NODES, WIDTH), edges(), weights()
    torch.testing.assert_close(patched(*inputs), stock(*inputs))


@every_layer
def test_no_edges_by_features_tensor_is_saved(kind):
    count, sizes = 1000, []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda t: t):
        twins(LAYERS[kind]())[1](floats(NODES, WIDTH), edges(count=count))
    assert count <= max(sizes) <= 3 * (count + NODES)  # a grouping, or a weight for each of three heads


def _hook(name, hook):
    return lambda layer: getattr(layer, f"register_{name}_hook")(hook)


def _doubled(layer, inputs, out):
    return 2 * out


def _explain(layer):
    layer.explain, layer._edge_mask, layer._apply_sigmoid = True, torch.linspace(0, 1, EDGES).double(), False


CHANGES = {
    **{step: _hook(f"{step}_forward", _doubled) for step in ("propagate", "message", "aggregate")},
    **{
        f"before {step}": _hook(f"{step}_forward_pre", lambda *_: None)
        for step in ("propagate", "message", "aggregate")
    },
    "aggregation's hook": lambda layer: layer.aggr_module.register_forward_hook(_doubled),
    "aggregation": lambda layer: setattr(layer, "aggr_module", gnn.SoftmaxAggregation()),
    "update": lambda layer: setattr(layer, "update", lambda inputs: 2 * inputs),
}


@every_layer
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_changed_after_the_patch_runs_its_own_code(kind, change):
    pair = twins(LAYERS[kind]())
    for layer in pair:
        CHANGES[change](layer)
    runs = STEPS if kind in ATTENTION else {"update": FUSED, "aggregation": STOCK}.get(change, STEPS)
    assert_same(*pair, floats(NODES, WIDTH), edges(), runs=runs)


@pytest.mark.parametrize("kind", ATTENTION)
def test_a_hook_on_the_attention_runs_until_it_is_removed(kind):
    pair = twins(LAYERS[kind]())
    handles = [layer.register_edge_update_forward_hook(_doubled) for layer in pair]
    assert_same(*pair, floats(NODES, WIDTH), edges(), runs=STEPS)
    for handle in handles:
        handle.remove()
    assert_same(*pair, floats(NODES, WIDTH), edges())


@pytest.mark.parametrize(
    ("start", "stop"),
    [
        (_explain, lambda layer: setattr(layer, "explain", False)),
        (lambda layer: setattr(layer, "decomposed_layers", 2), lambda layer: setattr(layer, "decomposed_layers", 1)),
    ],
    ids=["explain", "decomposed_layers"],
)
def test_the_patch_resumes_after(start, stop):
    pair = twins(LAYERS["gcn"](add_self_loops=False))
    for change in (start, stop):
        for layer in pair:
            change(layer)
        assert_same(*pair, floats(NODES, WIDTH), edges(), runs=FUSED if change is stop else STEPS)


@every_layer
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
def test_a_sparse_adjacency(kind, layout):
    pair = twins(LAYERS[kind](**{"add_self_loops": False} if kind in ATTENTION else {}))
    adjacency = (torch.rand(NODES, NODES, dtype=torch.float64) * (torch.rand(NODES, NODES) < 0.4)).to_sparse(
        layout=layout
    )
    runs = STEPS if kind in ATTENTION else STOCK if (kind, layout) == ("sage", torch.sparse_coo) else FUSED
    assert_same(*pair, floats(NODES, WIDTH), adjacency, runs=runs)


@pytest.mark.parametrize(
    ("aggr", "layout"),
    [("sum", torch.sparse_csc), *[(aggr, torch.sparse_csr) for aggr in ("sum", "mean", "max", "min")]],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
def test_a_bipartite_adjacency_and_its_values_gradient(aggr, layout):
    dense = torch.rand(6, NODES, dtype=torch.float64) * (torch.rand(6, NODES) < 0.4)
    adjacency = dense.to_sparse(layout=layout).requires_grad_(aggr != "mean" and layout == torch.sparse_csr)
    assert_same(*twins(LAYERS["graph"](aggr=aggr)), (floats(NODES, WIDTH), floats(6, WIDTH)), adjacency)


@every_layer
@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("order", [None, "row", "col"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_edge_index_object(kind, flow, order):
    edge_index = EdgeIndex(edges(), sparse_size=(NODES, NODES))
    edge_index = edge_index.sort_by(order)[0] if order else edge_index
    runs = STOCK if (kind, order) == ("graph", "col") else FUSED  # there PyG has a sparse product of its own
    more = [weights().detach()] if kind == "graph" else []
    assert_same(*twins(LAYERS[kind](flow=flow)), floats(NODES, WIDTH), edge_index, *more, runs=runs)


def test_an_edge_index_object_gives_the_sizes_and_may_be_wrong_about_its_order():
    edge_index = EdgeIndex(edges(NODES, 6), sparse_size=(NODES, 6), sort_order="row")
    assert_same(*twins(LAYERS["sage"]()), (floats(NODES, WIDTH), None), edge_index)


def test_other_shapes():
    assert_same(*twins(LAYERS["gcn"]()), floats(2, NODES, WIDTH), edges())
    assert_same(*twins(LAYERS["sage"](aggr="max")), floats(2, 3, NODES, WIDTH), edges())
    assert_same(*twins(LAYERS["gin"](node_dim=1)), floats(3, WIDTH), edges(WIDTH, WIDTH))
    assert_same(*twins(LAYERS["graph"]()), floats(NODES, WIDTH), edges(), weights(1), runs=STEPS)
    assert_same(*twins(LAYERS["graph"]()), floats(NODES, WIDTH), edges(), torch.arange(EDGES), runs=STEPS)
    reverse = twins(LAYERS["sage"](flow=FLOWS[1]))
    assert_same(*reverse, (floats(NODES, WIDTH), None), edges(NODES, 6), size=(NODES, 6))


@every_layer
def test_torch_func(kind):
    (stock, patched), batch, edge_index = twins(LAYERS[kind]()), floats(2, NODES, WIDTH), edges()
    found, expected = (
        torch.vmap(torch.func.grad(lambda x, layer=layer: layer(x, edge_index).square().sum()))(batch)
        for layer in (patched, stock)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("kind", "call", "error", "message"),
    [
        ("gcn", lambda layer, x: layer((x, x), edges()), ValueError, "bipartite"),
        ("sage", lambda layer, x: layer(x, edges().double()), ValueError, "integer type"),
        ("sage", lambda layer, x: layer(x, edges()[:1]), ValueError, "size '2'"),
        ("sage", lambda layer, x: layer(x, edges(), size=(NODES, 4)), ValueError, "expected size 4"),
        ("gat", lambda layer, x: layer(x[None], edges()), AssertionError, "Static graphs"),
        ("gcn", lambda layer, x: layer(x, torch.tensor([[0], [NODES]])), IndexError, "`edge_index` names a node"),
        ("sage", lambda layer, x: layer(x, torch.tensor([[-1], [0]])), IndexError, "9 source and 9 destination"),
    ],
)
def test_bad_input(kind, call, error, message):
    with pytest.raises(error, match=message):
        call(twins(LAYERS[kind]())[1], floats(NODES, WIDTH))


def test_a_residual_may_be_added_in_place():
    gradients = []
    for patched in (False, True):
        layer, x = gnn.GINConv(torch.nn.Identity()), torch.ones(NODES, WIDTH, requires_grad=True)
        if patched:
            pyg.patch(layer)
        h = 2 * x
        h += layer(h, torch.tensor([[0, 0, 1], [1, 2, 2]]))
        gradients.append(torch.autograd.grad(h.sum(), x))
    torch.testing.assert_close(gradients[1], gradients[0])
