"""Every MessagePassing layer of PyG, patched, has stock's values and gradients. `make docs` writes their table."""

import functools
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("torch_geometric")
sys.path.append(str(Path(__file__).parents[2]))  # for `tools`, when this file is run

import torch_geometric
from torch import nn
from torch_geometric import nn as gnn

import opdock
from support.pyg import EDGES, FUSED, NODES, STEPS, STOCK, assert_same, edges, floats, twins, weights
from tools import pages

PAGE = pages.DOCS / "guides" / "pyg.md"
C = 4
LAYERS = sorted(
    name
    for name in gnn.conv.__all__
    if isinstance(cls := getattr(gnn, name), type) and issubclass(cls, gnn.MessagePassing) and name != "MessagePassing"
)
NEEDS = {
    "DynamicEdgeConv": "pyg-lib",
    "FusedGATConv": "dgNN",
    "GravNetConv": "pyg-lib",
    "PANConv": "torch-sparse",
    "SplineConv": "pyg-lib",
}
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "back", "a"), ("a", "near", "a")]


def plain():
    return floats(NODES, C), edges()


def weighted():
    return *plain(), weights()


def attributed():
    return *plain(), floats(EDGES, 3)


def typed():
    return *plain(), torch.randint(3, (EDGES,))


def with_first_features():
    return floats(NODES, C), *plain()


def with_positions(count=1):
    return floats(NODES, C), *[floats(NODES, 3) for _ in range(count)], edges()


def by_type():
    relations = dict(zip(METADATA[1], [edges(NODES, 6), edges(6, NODES), edges()], strict=True))
    return {"a": floats(NODES, C), "b": floats(6, C)}, relations


def mesh():
    """Each of a mesh's edges has four neighbours. The layer computes in fp32 alone."""
    neighbours = torch.stack([torch.randint(NODES, (4 * NODES,)), torch.arange(NODES).repeat_interleave(4)])
    return floats(NODES, C), neighbours


# The constructor's arguments and keywords, and the inputs. Any other layer takes (C, C) and `plain`.
CASES = {
    "AGNNConv": ((), {}, plain),
    "APPNP": ((3, 0.1), {"dropout": 0.2}, weighted),
    "ARMAConv": ((C, C), {}, weighted),
    "CGConv": ((C, 3), {}, attributed),
    "ChebConv": ((C, C, 3), {}, plain),
    "DNAConv": ((C,), {"heads": 2}, lambda: (floats(NODES, 2, C), edges())),
    "EGConv": ((C, C), {"aggregators": ["symnorm", "max", "std"], "num_heads": 2}, plain),
    "EdgeConv": ((nn.Linear(2 * C, C),), {}, plain),
    "FAConv": ((C,), {}, with_first_features),
    "FastRGCNConv": ((C, C, 3), {}, typed),
    "FiLMConv": ((C, C, 3), {}, typed),
    "GATConv": ((C, C, 2), {"edge_dim": 3, "dropout": 0.3}, attributed),
    "GATv2Conv": ((C, C, 2), {"edge_dim": 3, "dropout": 0.3}, attributed),
    "GCN2Conv": ((C, 0.1), {}, with_first_features),
    "GINConv": ((nn.Linear(C, C),), {}, plain),
    "GINEConv": ((nn.Linear(C, C),), {"edge_dim": 3}, attributed),
    "GMMConv": ((C, C, 3, 2), {}, attributed),
    "GatedGraphConv": ((C, 2), {}, weighted),
    "GeneralConv": ((C, C), {"attention": True, "heads": 2}, plain),
    "HANConv": ((C, C, METADATA, 2), {"dropout": 0.3}, by_type),
    "HEATConv": (
        (C, C, 2, 3, 2, 3, 2),
        {},
        lambda: (*plain(), torch.randint(2, (NODES,)), torch.randint(3, (EDGES,)), floats(EDGES, 3)),
    ),
    "HGTConv": ((C, C, METADATA, 2), {}, by_type),
    "LGConv": ((), {}, weighted),
    "MeshCNNConv": ((C, C), {}, mesh),
    "NNConv": ((C, C, nn.Linear(3, C * C)), {}, attributed),
    "PDNConv": ((C, C, 3, C), {}, attributed),
    "PNAConv": ((C, C, ["mean", "max", "std"], ["identity", "amplification"], torch.arange(5)), {}, plain),
    "PPFConv": ((), {}, lambda: with_positions(2)),
    "PointGNNConv": ((nn.Linear(C, 3), nn.Linear(C + 3, C), nn.Linear(C, C)), {}, with_positions),
    "PointNetConv": ((nn.Linear(C + 3, C),), {}, with_positions),
    "PointTransformerConv": ((C, C), {}, with_positions),
    "RGATConv": ((C, C, 3), {}, typed),
    "RGCNConv": ((C, C, 3), {}, typed),
    "SSGConv": ((C, C, 0.1, 2), {}, weighted),
    "SignedConv": ((C, C, True), {}, lambda: (*plain(), edges())),
    "SimpleConv": ((), {}, weighted),
    "SuperGATConv": ((C, C, 2), {}, lambda: (*plain(), edges())),
    "TransformerConv": ((C, C, 2), {"edge_dim": 3, "dropout": 0.3}, attributed),
    "WLConvContinuous": ((), {}, weighted),
}


@functools.cache
def ran(name):
    """How the layer ran, and on which ops, once it has agreed with stock."""
    torch.manual_seed(0)
    args, options, inputs = CASES.get(name, ((C, C), {}, plain))
    pair, inputs = twins(getattr(gnn, name)(*args, **options)), inputs()
    if name == "MeshCNNConv":
        torch.set_default_dtype(torch.float64)
    try:
        with opdock.use("reference"):
            return assert_same(*pair, *inputs, runs=(FUSED, STEPS, STOCK))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_agrees_with_stock(name):
    if name in NEEDS:
        pytest.skip(f"it needs {NEEDS[name]}")
    assert ran(name)[1]


def test_at_least_48_layers_run_opdocks_ops():
    assert sum(bool(ran(name)[1]) for name in LAYERS if name not in NEEDS) >= 48


@pytest.mark.parametrize(
    ("name", "op"),
    {"GATConv": "gat", "GATv2Conv": "gatv2", "TransformerConv": "dot", "HGTConv": "dot", "HANConv": "gat"}.items(),
)
def test_attention_is_fused(name, op):
    assert ran(name)[0] == FUSED and f"graph.{op}_attention" in ran(name)[1]


def page():
    groups = {}
    for name in (name for name in LAYERS if name not in NEEDS):
        how, ops = ran(name)
        groups.setdefault((how, ", ".join(f"`{op}`" for op in sorted(ops))), []).append(f"`{name}`")
    parts = {FUSED: "gather, message and aggregation", STEPS: "aggregation or softmax", STOCK: "nothing"}
    rows = [(parts[how], ops, ", ".join(names)) for (how, ops), names in sorted(groups.items())]
    untried = ", ".join(f"`{name}` ({package})" for name, package in NEEDS.items())
    count = sum(len(names) for (how, _), names in groups.items() if how != STOCK)
    summary = (
        f"Of the {len(LAYERS)} layers of PyG {torch_geometric.__version__}, {count} ran opdock's ops in a test that"
        " compares their values and gradients with stock's in fp64.\n"
        f"These need other packages, and were not tried: {untried}."
    )
    return pages.with_sections(PAGE, {"layers": f"{pages.table(('replaced', 'ops', 'layers'), rows)}\n\n{summary}"})


def test_the_manuals_table_is_current():
    stored = PAGE.read_text(encoding="utf-8")
    if f"layers of PyG {torch_geometric.__version__}," not in stored:
        pytest.skip("the page is for another release of PyG")
    assert stored == page(), "run `make docs`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
