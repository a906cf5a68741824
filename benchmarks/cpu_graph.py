"""The graph ops on a CPU, forward and backward, beside torch.sparse, DGL and PyG on the small graph."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opdock
from benchmarks.graph import Case
from benchmarks.graph_data import SMALL, Size, Step, compare
from benchmarks.harness import step_on_copies
from benchmarks.results import BEST, OURS, Comparison
from opdock.ops import graph

_PACKAGES = {"DGL": "dgl", "PyG": "torch_geometric"}
_WIDTH, _HEADS = 128, 4


class Rows:
    """Each peer gets the graph already sorted, in the form that it prefers."""

    def __init__(self, size: Size, dtype: torch.dtype) -> None:
        self.case, self.dtype, self.nodes, self.edges = Case(size, "cpu"), dtype, size.nodes, size.edges
        self.src, self.dst = self.case.edges
        if importlib.util.find_spec("dgl"):
            self.dgl: Any = opdock.integrations.dgl.import_dgl()
            self.dgl.utils.set_num_threads(torch.get_num_threads())
            self.dgl_graph = self.dgl.graph((self.src, self.dst), num_nodes=self.nodes).int()
            self.dgl_graph.create_formats_()

    def _compare(
        self,
        name: str,
        functions: Mapping[str, Callable[..., Tensor]],
        shapes: list[tuple[int, int]],
        more: Callable[..., dict[str, Step]] = lambda *tensors: {},
    ) -> Comparison:
        """`shapes` are the inputs' and then the output's. The floor reads or writes each of them twice."""
        *inputs, grad = (self.case.random(*shape, self.dtype) for shape in shapes)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        present = (who for who in functions if who not in _PACKAGES or importlib.util.find_spec(_PACKAGES[who]))
        steps = {who: step_on_copies(functions[who], leaves, [grad]) for who in present} | more(*inputs, grad)
        label = f"{name} {str(self.dtype).removeprefix('torch.')}"
        return compare(label, steps, "cpu", {BEST: 1.2}, least_bytes=2 * self.case.least_bytes(*inputs, grad))

    def spmm(self) -> Comparison:
        matrix, transposed = self.case.matrix(1, self.dtype), self.case.matrix(0, self.dtype)

        def cached(x: Tensor, grad: Tensor) -> dict[str, Step]:
            # Only with `reduce` does torch.sparse take bf16. In fp32 the plain product is MKL's.
            products = {"torch.sparse": torch.mm, "torch.sparse with reduce": partial(torch.sparse.mm, reduce="sum")}
            if self.dtype != torch.float32:
                del products["torch.sparse"]
            return {who: lambda mm=mm: (mm(matrix, x), mm(transposed, grad)) for who, mm in products.items()}  # type: ignore[misc]

        functions = {OURS: self.case.sums, "DGL": lambda x: self.dgl.ops.copy_u_sum(self.dgl_graph, x)}
        return self._compare(f"spmm sum {_WIDTH}", functions, [(self.nodes, _WIDTH)] * 2, cached)

    def sddmm(self) -> Comparison:
        functions: dict[str, Callable[..., Tensor]] = {
            OURS: partial(graph.sddmm, self.case.graph, "dot"),
            "DGL": lambda x, y: self.dgl.ops.u_dot_v(self.dgl_graph, x, y),
            "PyG": lambda x, y: (x.index_select(0, self.src) * y.index_select(0, self.dst)).sum(1, keepdim=True),
        }
        return self._compare(f"sddmm dot {_WIDTH}", functions, [*[(self.nodes, _WIDTH)] * 2, (self.edges, 1)])

    def edge_softmax(self) -> Comparison:
        def pyg(logits: Tensor, **groups: Any) -> Any:
            return importlib.import_module("torch_geometric.utils").softmax(logits, **groups)

        functions: dict[str, Callable[..., Tensor]] = {
            OURS: partial(graph.edge_softmax, self.case.graph),
            "DGL": lambda logits: self.dgl.ops.edge_softmax(self.dgl_graph, logits),
            "PyG": partial(pyg, index=self.dst, num_nodes=self.nodes),
        }
        return self._compare(f"edge_softmax {_HEADS}", functions, [(self.edges, _HEADS)] * 2)

    def segment_reduce(self, width: int) -> Comparison:
        def pyg(values: Tensor) -> Any:
            return importlib.import_module("torch_geometric.utils").scatter(values, self.dst, dim_size=self.nodes)

        lengths = self.case.graph.in_degrees()
        functions: dict[str, Callable[..., Tensor]] = {
            OURS: partial(graph.segment_reduce, lengths),
            "DGL": lambda values: self.dgl.ops.segment_reduce(lengths, values, "sum"),
            "PyG": pyg,
            "aten": partial(torch.segment_reduce, reduce="sum", lengths=lengths, unsafe=True),
        }
        if self.dtype != torch.float32:
            del functions["DGL"]  # it has no such kernel
        return self._compare(f"segment_reduce sum {width}", functions, [(self.edges, width), (self.nodes, width)])


def rows(dtype: torch.dtype, size: Size = SMALL) -> Iterator[Comparison]:
    each = Rows(size, dtype)
    yield from (each.spmm(), each.sddmm(), each.edge_softmax())
    yield from map(each.segment_reduce, (_HEADS, 64))


ROWS = {"graph ops float32": partial(rows, torch.float32), "graph ops bfloat16": partial(rows, torch.bfloat16)}
