"""Training steps of PyG's own models: stock, compiled and patched."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opdock
from benchmarks.graph_data import DENSE, SMALL, Size, Step, compare, random_edges, require_same, sample_of
from benchmarks.results import BEST, OURS, Comparison

_FEATURES, _HIDDEN, _CLASSES = 128, 256, 40
_BOND_FEATURES = 16
_FAN_OUT = (15, 10, 5)
_NOISY = 15  # rounds, where the host sets the time
_BATCHES = 128  # enough for those
CORA = Size("Cora-sized", 2708, 10_556)
# The speed-ups wanted over a peer, where that peer runs.
_TARGETS = {
    "GCN": {"compiled": 1.4, "reference": 1.3},
    "GAT": {"compiled": 2, "reference": 2.5},
    "GATv2": {"compiled": 4.5},
    "TransformerConv": {"compiled": 1.3},
}
Batch = tuple[Tensor, Any, Tensor]  # features, edges, and the labels of the first nodes


def _model(kind: str, device: str) -> Any:
    import torch_geometric.nn as pyg

    torch.manual_seed(0)
    if kind == "TransformerConv":
        return pyg.TransformerConv(_FEATURES, _HIDDEN // 4, heads=4).to(device)
    options = {"heads": 4, "v2": kind == "GATv2"} if kind.startswith("GAT") else {}
    return getattr(pyg, kind.removesuffix("v2"))(_FEATURES, _HIDDEN, 3, _CLASSES, **options).to(device)


def _patched(model: Any) -> Any:
    """It shares the parameters, as two copies' places in memory can make their times differ by several percent."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    opdock.integrations.pyg.patch(twin)
    return twin


def _step(model: Any, next_batch: Callable[[], Batch]) -> Step:
    """Forward and backward. It returns the loss and all the gradients as one vector, to be checked."""
    parameters = list(model.parameters())

    def step() -> list[Tensor]:
        x, edge_index, labels = next_batch()
        loss = F.cross_entropy(model(x, edge_index)[: labels.shape[0]], labels)
        return [loss.detach(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, parameters)])]

    return step


def _batch(edges: Tensor, nodes: int, labelled: int) -> Batch:
    device = edges.device
    return torch.randn(nodes, _FEATURES, device=device), edges, torch.randint(_CLASSES, (labelled,), device=device)


def _on(backend: str, step: Step, *, strict: bool = False) -> Step:
    """Benchmarks are otherwise strict, which runs opdock's ops where by default `patch` leaves a graph to PyG."""

    def on_backend() -> Sequence[Tensor]:
        with opdock.use(backend, strict=strict):
            return step()

    return on_backend


def _on_new_graphs(stock: Any, batches: list[Batch]) -> dict[str, Step]:
    """Each step gets the next batch, with a copy of its edges that is freed after it, as a loader's is.

    On a GPU the stock model sees every batch first. Otherwise whichever contender came first would fill cuBLAS's cache
    of shapes and torch's of memory for the other.
    """

    def copied(edges: Any) -> Any:
        return edges.clone() if isinstance(edges, Tensor) else (edges[0].clone(), *edges[1:])

    def step_of(model: Any) -> Step:
        return _on("auto", _step(model, [(x, copied(edges), labels) for x, edges, labels in batches].pop))

    warm_up = step_of(stock)
    for _ in () if batches[0][0].is_cpu else batches:
        warm_up()
    return {OURS: step_of(_patched(stock)), "stock": step_of(stock)}


def _exact_layer(layer: Any, x: Tensor, edges: Tensor, sample: Tensor) -> Tensor:
    """A stock layer's results at these nodes, from only the edges into them. It may change the layer."""
    into = edges[:, x.new_zeros(len(x), dtype=torch.bool).index_fill_(0, sample, True)[edges[1]]]
    if type(layer).__name__ != "GCNConv":
        return layer(x, into)[sample]  # type: ignore[no-any-return]
    layer.normalize = False  # its norm needs the degrees in the whole graph
    scales = (torch.bincount(edges[1][edges[0] != edges[1]], minlength=len(x)) + 1).to(x.dtype).rsqrt()
    into = torch.cat([into[:, into[0] != into[1]], sample.expand(2, -1)], 1)
    return layer(x, into, scales[into[0]] * scales[into[1]])[sample]  # type: ignore[no-any-return]


def check_layers(name: str, stock: Any, patched: Any, edges: Tensor, nodes: int) -> None:
    """For a graph that no peer fits: a sample of nodes, and all the gradients that come from them, against fp64.

    It takes one layer at a time, as three reach the whole graph from any node.
    """

    def outcome(layer: Any, x: Tensor, rows: Tensor, grad: Tensor) -> list[Tensor]:
        of_x, *rest = torch.autograd.grad(rows, [x, *layer.parameters()], grad.to(rows.dtype))
        return [*rows.detach(), of_x, torch.cat([each.flatten() for each in rest])]

    for place, (theirs, ours) in enumerate(zip(stock.convs, patched.convs, strict=True)):
        x = torch.randn(nodes, ours.in_channels, device=edges.device, requires_grad=True)
        sample, grad = sample_of(edges, nodes, out := ours(x, edges))
        exact, wide = copy.deepcopy(theirs).double(), x.detach().double().requires_grad_()
        expected = outcome(exact, wide, _exact_layer(exact, wide, edges, sample), grad[sample])
        require_same(f"{name}: layer {place} in fp64", expected, outcome(ours, x, out[sample], grad[sample]))


def full_batch(
    size: Size,
    device: str = "cuda",
    *,
    peers: tuple[str, ...] = ("stock", "compiled"),
    kinds: tuple[str, ...] = ("GCN", "GAT"),
) -> Iterator[Comparison]:
    """The peer "reference" is the patched model without any plugin's kernels."""
    batch = _batch(random_edges(size, device, shuffled=True), size.nodes, size.nodes)
    for kind in kinds:
        torch.compiler.reset()
        stock = _model(kind, device)
        patched, compiled = _patched(stock), torch.compile(copy.deepcopy(stock))
        models = {OURS: patched, "reference": patched, "stock": stock, "compiled": compiled}
        steps = {name: _step(models[name], lambda: batch) for name in (OURS, *peers)}
        if "reference" in peers:
            steps["reference"] = _on("reference", steps["reference"])
        wanted = {peer: ratio for peer, ratio in _TARGETS[kind].items() if peer in peers}
        row = f"{kind} step, {size.name} shuffled"
        if not peers:
            check_layers(row, stock, patched, batch[1], size.nodes)
        yield compare(row, steps, device, wanted)


def one_small_graph(size: Size = CORA, device: str = "cuda") -> Iterator[Comparison]:
    """The same graph at each step: with `patch`'s defaults, which leave it unsorted, and then on opdock's ops."""
    batch, stock = _batch(random_edges(size, device, shuffled=True), size.nodes, size.nodes), _model("GAT", device)
    ours, theirs = _step(_patched(stock), lambda: batch), _on("auto", _step(stock, lambda: batch))
    row, forced = f"GAT step, {size.name} shuffled", _on(device, ours, strict=True)
    yield compare(row, {OURS: _on("auto", ours), "stock": theirs}, device, {"stock": 1.2}, rounds=_NOISY)
    yield compare(f"{row}, opdock's ops forced", {OURS: forced, "stock": theirs}, device, rounds=_NOISY)


def _sampled(edges: Tensor, nodes: int, roots: int) -> Batch:
    """Neighbours drawn with replacement, hop by hop, from edges sorted by destination. The roots come first."""
    offsets = torch.searchsorted(edges[1].contiguous(), torch.arange(nodes + 1, device=edges.device))
    frontier = known = torch.randperm(nodes, device=edges.device)[:roots]
    hops = []
    for fan_out in _FAN_OUT:
        into = frontier[offsets[frontier + 1] > offsets[frontier]].repeat(fan_out)
        picks = (torch.rand(into.shape, device=edges.device) * (offsets[into + 1] - offsets[into])).long()
        hops.append(edges[:, (offsets[into] + picks).unique()])
        reached = hops[-1][0].unique()
        frontier = reached[~torch.isin(reached, known)]
        known = torch.cat([known, frontier])
    local = offsets.new_empty(nodes).index_copy_(0, known, torch.arange(known.shape[0], device=edges.device))
    return _batch(local[torch.cat(hops, 1)], known.shape[0], roots)


def minibatches(size: Size = SMALL, device: str = "cuda", roots: int = 1024) -> Iterator[Comparison]:
    """Sampling is not timed."""
    edges, stock = random_edges(size, device), _model("GraphSAGE", device)
    batches = [_sampled(edges, size.nodes, roots) for _ in range(12 if device == "cpu" else _BATCHES)]
    name, steps = f"GraphSAGE step, sampled from {size.name}", _on_new_graphs(stock, batches)
    yield compare(name, steps, device, {BEST: 1 if device == "cpu" else 1.1}, rounds=_NOISY)


class _GINE(nn.Module):
    """Its messages are not linear, so it stands for the layers that have no code of their own in opdock."""

    def __init__(self, layers: int) -> None:
        import torch_geometric.nn as pyg

        super().__init__()
        widths = [_FEATURES] + [_HIDDEN] * (layers - 1)
        mlps = [nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN)) for width in widths]
        self.convs = nn.ModuleList(pyg.GINEConv(mlp, edge_dim=_BOND_FEATURES) for mlp in mlps)

    def forward(self, x: Tensor, edge_index: Tensor, bonds: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index, bonds).relu()
        return x


class _Molecules(nn.Module):
    """A 5-layer GIN or GINE, or a 3-layer GAT or GATv2, that classifies each graph of a batch."""

    def __init__(self, kind: str) -> None:
        import torch_geometric.nn as pyg

        super().__init__()
        if kind == "GIN":
            self.gnn = pyg.GIN(_FEATURES, _HIDDEN, 5)
        elif kind == "GINE":
            self.gnn = _GINE(5)
        else:
            self.gnn = pyg.GAT(_FEATURES, _HIDDEN, 3, heads=4, v2=kind == "GATv2")
        self.pool, self.head = pyg.MeanAggregation(), nn.Linear(_HIDDEN, _CLASSES)

    def forward(self, x: Tensor, graphs: tuple[Any, ...]) -> Tensor:
        edge_index, owners, count, *bonds = graphs
        logits: Tensor = self.head(self.pool(self.gnn(x, edge_index, *bonds), owners, dim_size=count))
        return logits


def _molecules(count: int, device: str, has_bond_features: bool) -> Batch:
    """Trees of 16 to 36 atoms, each bonded both ways to one of the three before it."""
    sizes = torch.randint(16, 37, (count,))
    owners = torch.repeat_interleave(sizes)
    atoms, firsts = torch.arange(owners.shape[0]), (sizes.cumsum(0) - sizes)[owners]
    bonds = torch.stack([atoms, (atoms - torch.randint_like(atoms, 1, 4)).maximum(firsts)])[:, atoms != firsts]
    x, edges, labels = _batch(torch.cat([bonds, bonds.flip(0)], 1).to(device), atoms.shape[0], count)
    features = [torch.randn(edges.shape[1], _BOND_FEATURES, device=device)] if has_bond_features else []
    return x, (edges, owners.to(device), count, *features), labels


def small_batches(count: int = 128, device: str = "cuda", kind: str = "GIN") -> Iterator[Comparison]:
    """Each step gets a new batch of molecules, with sizes of its own."""
    torch.manual_seed(0)
    stock, batches = _Molecules(kind).to(device), [_molecules(count, device, kind == "GINE") for _ in range(_BATCHES)]
    name, steps = f"{kind} step, batches of {count} molecules", _on_new_graphs(stock, batches)
    yield compare(name, steps, device, {"stock": 1}, rounds=_NOISY, cpu_rounds=105)


def new_graphs(size: Size = CORA, device: str = "cuda", kind: str = "GAT") -> Iterator[Comparison]:
    """Each step gets a new graph, within a tenth of that size."""
    stock, batches = _model(kind, device), []
    for factor in (0.9 + 0.2 * torch.rand(12 if device == "cpu" else _BATCHES)).tolist():
        own = Size(size.name, round(factor * size.nodes), round(factor * size.edges))
        batches.append(_batch(random_edges(own, device, shuffled=True), own.nodes, own.nodes))
    name = f"{kind} step, new {size.name} graphs"
    yield compare(name, _on_new_graphs(stock, batches), device, {"stock": 1}, rounds=_NOISY)


def small_new_graphs() -> Iterator[Comparison]:
    for kind in ("GAT", "GATv2"):
        yield from small_batches(32, kind=kind)
        yield from small_batches(128, kind=kind)
        yield from new_graphs(kind=kind)
    yield from small_batches(128, kind="GINE")


ON_ANY_MACHINE: dict[str, Callable[[], Iterator[Comparison]]] = {}
ON_A_GPU: dict[str, Callable[[], Iterator[Comparison]]] = {}
if importlib.util.find_spec("torch_geometric"):
    ON_ANY_MACHINE["gnn cpu full batch"] = partial(full_batch, SMALL, "cpu", peers=("stock", "reference"))
    ON_ANY_MACHINE["gnn cpu molecules"] = partial(small_batches, 32, "cpu")
    ON_ANY_MACHINE["gnn cpu sampled"] = partial(minibatches, device="cpu")
    ON_A_GPU["gnn gpu full batch"] = partial(full_batch, SMALL)
    ON_A_GPU["gnn gpu attention"] = partial(full_batch, SMALL, kinds=("GATv2", "TransformerConv"))
    ON_A_GPU["gnn gpu Cora-sized"] = one_small_graph
    ON_A_GPU["gnn gpu dense"] = partial(full_batch, DENSE, peers=(), kinds=("GCN", "GAT", "GATv2"))
    ON_A_GPU["gnn gpu molecules"] = small_batches
    ON_A_GPU["gnn gpu new graphs"] = small_new_graphs
    ON_A_GPU["gnn gpu sampled"] = minibatches
