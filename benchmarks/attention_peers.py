"""Graph attention without the fused ops: composed of other ops, as PyG's layers compute it, and by Turbo-GNN."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from opdock.ops import graph

TURBO = "Turbo-GNN"
_SLOPE = 0.2
_TURBO_WARPS = {
    f"{step}_{nodes}_warps": counts
    for step in ("forward", "backward")
    for nodes, counts in (("light", (1, 2, 4)), ("heavy", (8, 16, 32)))
}


def _composed(op: str, g: graph.Graph, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    if op == "dot_attention":
        scores = graph.sddmm(g, "dot", b, a)[:, :, 0] * a.shape[2] ** -0.5
    else:
        scores = F.leaky_relu(graph.sddmm(g, "add", a, b), _SLOPE, inplace=True)
        if op == "gatv2_attention":
            scores, c = torch.einsum("ehd,hd->eh", scores, c), a
    return graph.spmm(g, "mul", "sum", c, graph.edge_softmax(g, scores)[:, :, None])


def _pyg(op: str, edges: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    from torch_geometric.utils import scatter, softmax

    (src, dst), nodes = edges, a.shape[0]
    values = (a if op == "gatv2_attention" else c).index_select(0, src)
    if op == "dot_attention":
        scores = (a.index_select(0, dst) * b.index_select(0, src)).sum(-1) * a.shape[2] ** -0.5
    elif op == "gatv2_attention":
        scores = (F.leaky_relu(values + b.index_select(0, dst), _SLOPE) * c).sum(-1)
    else:
        scores = F.leaky_relu(a.index_select(0, src) + b.index_select(0, dst), _SLOPE)
    out: Tensor = scatter(values * softmax(scores, dst, num_nodes=nodes)[:, :, None], dst, dim_size=nodes)
    return out


def _turbo(op: str, edges: Tensor, nodes: int) -> Callable[..., Tensor]:
    """It takes GATv2's destinations first, and calls the destinations' rows keys. The first call tunes its warps."""
    turbo: Any = importlib.import_module("turbo_gnn")
    g = turbo.AdjacencyForwardBackwardWithNodeBuckets.from_edge_list(edges, nodes, index_dtype=torch.int32)
    best: dict[str, int] = {}

    def attend(warps: dict[str, int], a: Tensor, b: Tensor, c: Tensor) -> Any:
        if op == "gatv2_attention":
            return turbo.gatv2_aggr(g, b, a, c, _SLOPE, **warps).view_as(a)
        return turbo.graph_transformer_aggr(g, a.flatten(1), b, a, c, a.shape[2] ** -0.5, **warps).view_as(c)

    def ms(operands: tuple[Tensor, ...], warps: dict[str, int]) -> float:
        def step() -> object:
            return torch.autograd.grad(out := attend(warps, *operands), operands, out.detach())

        return timing.typical_ms(step, 20)

    def tuned(*operands: Tensor) -> Any:
        for name, counts in () if best else _TURBO_WARPS.items():
            best.update(min((best | {name: count} for count in counts), key=partial(ms, operands)))
        return attend(best, *operands)

    return tuned


def of(op: str, g: graph.Graph, edges: Tensor) -> dict[str, Callable[..., Tensor]]:
    """Each takes the op's three operands."""
    peers: dict[str, Callable[..., Tensor]] = {"composed": partial(_composed, op, g)}
    if importlib.util.find_spec("torch_geometric"):
        peers["PyG"] = partial(_pyg, op, edges)
        if edges.is_cuda:
            torch.compiler.reset()
            peers["PyG compiled"] = partial(torch.compile(_pyg), op, edges)
    if edges.is_cuda and op != "gat_attention" and importlib.util.find_spec("turbo_gnn"):
        peers[TURBO] = _turbo(op, edges, g.num_dst)
    return peers
