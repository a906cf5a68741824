"""The graph ops beside torch.sparse, which is cuSPARSE on a GPU, and PyG. By default a row is fp32 and 128 wide."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import attention_peers
from benchmarks.graph_data import (
    DENSE,
    LARGE,
    SMALL,
    Size,
    Step,
    compare,
    random_edges,
    require_same,
    sample_of,
    with_backward,
)
from benchmarks.results import BEST, OURS, Comparison
from opdock.ops import graph

_HAS_PYG = importlib.util.find_spec("torch_geometric") is not None
ATTENTION_OPS = "gat_attention", "gatv2_attention", "dot_attention"
Targets = Mapping[str, float] | None


def _forward(function: Callable[..., Tensor], *args: object) -> Step:
    return lambda: [function(*args)]


def _attention_at(op: str, node: int, src: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """One node's result, from the sources of its edges."""
    if op == "gat_attention":
        scores, values = F.leaky_relu(a[src] + b[node], 0.2), c[src]
    elif op == "gatv2_attention":
        scores, values = (F.leaky_relu(a[src] + b[node], 0.2) * c).sum(2), a[src]
    else:
        scores, values = (a[node] * b[src]).sum(2) * a.shape[2] ** -0.5, c[src]
    return (scores.softmax(0)[:, :, None] * values).sum(0)


class Case:
    """One graph, in the form that each contender prefers."""

    def __init__(self, size: Size, device: str, *, shuffled: bool = False) -> None:
        self.size, self.device, self.name = size, device, size.name + " shuffled" * shuffled
        self.edges = random_edges(size, device, shuffled=shuffled)
        self.graph = graph.Graph.from_edge_index(self.edges, size.nodes).prepare()

    def random(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(rows, width, device=self.device, dtype=dtype)

    def matrix(self, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """CSR with int32 ids, whose rows are that row of `edges`. Parallel edges stay apart."""
        nodes, row, column = self.size.nodes, self.edges[rows], self.edges[1 - rows]
        offsets = torch.searchsorted(row.sort().values, torch.arange(nodes + 1, device=self.device), out_int32=True)
        columns, ones = column[(row * nodes + column).argsort()].int(), torch.ones_like(row, dtype=dtype)
        return torch.sparse_csr_tensor(offsets, columns, ones, (nodes, nodes), check_invariants=False)

    @cached_property
    def adjacency(self) -> Tensor:
        return self.matrix(1)

    def sums(self, x: Tensor) -> Tensor:
        return graph.spmm(self.graph, "copy_lhs", "sum", x)

    def pyg(self, reduce: str, x: Tensor) -> Tensor:
        from torch_geometric.nn import SimpleConv

        out: Tensor = SimpleConv(reduce)(x, self.edges)
        return out

    def row(self, name: str, steps: dict[str, Step], least_bytes: int = 0, targets: Targets = None) -> Comparison:
        steps = {who: step for who, step in steps.items() if _HAS_PYG or who != "PyG"}
        return compare(f"{name}, {self.name}", steps, self.device, targets, least_bytes=least_bytes)

    def least_bytes(self, *tensors: Tensor) -> int:
        """For one pass that reads or writes these, an id for each edge and an offset for each node."""
        return 4 * (self.size.edges + self.size.nodes) + sum(tensor.nbytes for tensor in tensors)

    def spmm(self, width: int = 128, dtype: torch.dtype = torch.float32, targets: Targets = None) -> Comparison:
        x, matrix = self.random(self.size.nodes, width, dtype), self.matrix(1, dtype)
        steps = {OURS: _forward(self.sums, x), "torch.sparse": _forward(torch.mm, matrix, x)}
        return self.row(f"spmm sum {width} {str(dtype).removeprefix('torch.')}", steps, self.least_bytes(x, x), targets)

    def spmm_backward(self, targets: Targets) -> Comparison:
        (x, grad), transposed = self.random(2 * self.size.nodes, 128).chunk(2), self.matrix(0)
        steps: dict[str, Step] = {
            OURS: with_backward(self.sums, x, grad),
            "torch.sparse": with_backward(partial(torch.sparse.mm, self.adjacency), x, grad),
            "cached transpose": lambda: (self.adjacency @ x, transposed @ grad),
        }
        if self.size.edges <= SMALL.edges:
            steps["PyG"] = with_backward(partial(self.pyg, "sum"), x, grad)
        return self.row("spmm sum, forward and backward", steps, 2 * self.least_bytes(x, x), targets)

    def spmm_max(self) -> Comparison:
        x = self.random(self.size.nodes, 128)
        steps = {OURS: _forward(graph.spmm, self.graph, "copy_lhs", "max", x), "PyG": _forward(self.pyg, "max", x)}
        return self.row("spmm max", steps, self.least_bytes(x, x), {BEST: 8})

    def sddmm(self) -> Comparison:
        x, y = self.random(2 * self.size.nodes, 128).chunk(2)
        steps: dict[str, Step] = {
            OURS: lambda: [graph.sddmm(self.graph, "dot", x, y).view(-1)],
            "torch.sparse": lambda: [torch.sparse.sampled_addmm(self.adjacency, y, x.T, beta=0).values()],
        }
        return self.row("sddmm dot", steps, self.least_bytes(x, y) + 4 * self.size.edges, {BEST: 1.35})

    def edge_softmax(self, targets: Targets = None) -> Comparison:
        def pyg() -> list[Tensor]:
            from torch_geometric.utils import softmax

            return [softmax(logits, self.edges[1], num_nodes=self.size.nodes)]

        logits = self.random(self.size.edges, 4)
        steps: dict[str, Step] = {OURS: _forward(graph.edge_softmax, self.graph, logits), "PyG": pyg}
        return self.row("edge_softmax 4", steps, self.least_bytes(logits, logits), targets)

    def segment_reduce(self, targets: Targets) -> Comparison:
        values, lengths = self.random(self.size.edges, 4), self.graph.in_degrees()
        steps: dict[str, Step] = {
            OURS: _forward(graph.segment_reduce, lengths, values),
            "index_add_": lambda: [values.new_zeros(self.size.nodes, 4).index_add_(0, self.edges[1], values)],
        }
        return self.row("segment_reduce sum 4", steps, values.nbytes + lengths.nbytes + 16 * self.size.nodes, targets)

    def attention_operands(self, op: str) -> tuple[list[Tensor], Tensor]:
        """For 4 heads of 64, and the result's gradient."""
        nodes, shape = self.size.nodes, (self.size.nodes, 4, 64)
        shapes: dict[str, list[tuple[int, ...]]] = {
            "gat_attention": [(nodes, 4), (nodes, 4), shape],
            "gatv2_attention": [shape, shape, shape[1:]],
            "dot_attention": [shape] * 3,
        }
        *operands, grad = (torch.randn(size, device=self.device) for size in (*shapes[op], shape))
        if op == "gatv2_attention":
            operands[2] /= 8  # scores of about 1
        return [operand.requires_grad_() for operand in operands], grad

    def check_attention(self, op: str) -> None:
        """For a graph that no peer fits: a sample of nodes, and all the gradients that come from them, against fp64."""
        leaves = self.attention_operands(op)[0]
        out = getattr(graph, op)(self.graph, *leaves)
        sample, grad = sample_of(self.edges, self.size.nodes, out)
        wide, (src, dst) = [leaf.detach().double().requires_grad_() for leaf in leaves], self.edges
        exact = torch.stack([_attention_at(op, node, src[dst == node], *wide) for node in sample.tolist()])
        expected = *exact, *torch.autograd.grad(exact, wide, grad[sample].double())
        require_same(f"{op}, {self.name}: fp64", expected, (*out[sample], *torch.autograd.grad(out, leaves, grad)))

    def attention_steps(self, op: str, peers: bool) -> dict[str, Step]:
        """Forward and backward."""
        leaves, grad = self.attention_operands(op)

        def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
            out = function(*leaves)
            return out, *torch.autograd.grad(out, leaves, grad)

        functions: dict[str, Callable[..., Tensor]] = {OURS: partial(getattr(graph, op), self.graph)}
        functions |= attention_peers.of(op, self.graph, self.edges) if peers else {}
        return {name: partial(step, function) for name, function in functions.items()}

    def attention(self, op: str, targets: Targets = None, *, peers: bool = True) -> Comparison:
        if not peers:
            self.check_attention(op)
        return self.row(f"{op} 4 x 64, forward and backward", self.attention_steps(op, peers), 0, targets)

    def build(self) -> Comparison:
        def prepared() -> list[Tensor]:
            graph.Graph.from_edge_index(self.edges, self.size.nodes).prepare()
            return []

        return self.row("Graph(...).prepare()", {OURS: prepared})


def targets(size: Size, device: str = "cuda") -> Iterator[Comparison]:
    case, is_small = Case(size, device), size.name == SMALL.name
    yield case.spmm(targets={BEST: 1.15})
    yield case.spmm_backward({"torch.sparse": 2.5, "cached transpose": 1.15})
    if is_small:
        yield case.spmm_max()
    yield case.sddmm()
    yield case.edge_softmax({BEST: 20})
    yield case.segment_reduce({BEST: 1 if is_small else 2})


def attention(size: Size, device: str = "cuda", *, peers: bool = True) -> Iterator[Comparison]:
    case = Case(size, device, shuffled=True)
    for op, target in zip(ATTENTION_OPS, (None, 1.5, 1.8), strict=True):
        yield case.attention(op, {attention_peers.TURBO: target} if target and peers else None, peers=peers)


def variations(size: Size, device: str = "cuda") -> Iterator[Comparison]:
    case = Case(size, device, shuffled=True)
    yield from (case.build(), case.spmm(), case.edge_softmax(), case.spmm(dtype=torch.bfloat16))
    yield from map(case.spmm, (16, 41, 602))


def growth(device: str, size: Size = SMALL) -> Iterator[Comparison]:
    """Ten times the edges should take at most ten times the time and the memory. More nodes also outgrow the cache."""
    for nodes, edges in ((1, 1), (1, 10), (10, 10)):
        name = f"{size.name} with {nodes}x the nodes and {edges}x the edges"
        case = Case(Size(name, nodes * size.nodes, edges * size.edges), device, shuffled=True)
        (x, grad), logits = case.random(2 * case.size.nodes, 32).chunk(2), case.random(case.size.edges, 4)
        yield case.build()
        yield case.row("spmm sum 32, forward and backward", {OURS: with_backward(case.sums, x, grad)})
        yield case.row("edge_softmax 4", {OURS: _forward(graph.edge_softmax, case.graph, logits)})


def attention_growth(device: str, size: Size = SMALL) -> Iterator[Comparison]:
    for edges in (1, 10):
        case = Case(Size(f"{size.name} with {edges}x the edges", size.nodes, edges * size.edges), device, shuffled=True)
        yield case.attention("gatv2_attention", peers=False)


def on_the_cpu(size: Size = SMALL) -> Iterator[Comparison]:
    yield Case(size, "cpu").spmm_backward({"torch.sparse": 1, "PyG": 3})


ON_ANY_MACHINE: dict[str, Callable[[], Iterator[Comparison]]] = {
    "graph cpu": on_the_cpu,
    "graph growth cpu": partial(growth, "cpu"),
}
ON_A_GPU: dict[str, Callable[[], Iterator[Comparison]]] = {
    **{f"graph targets {size.name}": partial(targets, size) for size in (SMALL, DENSE)},
    **{f"graph variations {size.name}": partial(variations, size) for size in (SMALL, DENSE, LARGE)},
    "graph growth gpu": partial(growth, "cuda"),
}
ATTENTION_ROWS: dict[str, Callable[[], Iterator[Comparison]]] = {
    "graph attention small": partial(attention, SMALL),
    "graph attention growth": partial(attention_growth, "cuda"),
}
