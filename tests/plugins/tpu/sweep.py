"""The programs that the tpu plugin would launch over a sweep of shapes, traced and not run."""

import itertools
import math
from typing import Any, NamedTuple
from unittest import mock

import torch

import opdock
from opdock.ops import graph
from opdock.runtime.schema import wrappers
from opdock.runtime.schema.spec import CATALOGUE
from opdock_tpu import bridge, opdock_plans, plans
from plugins.tpu.helpers import empty, trace

ROWS, WIDTHS, COUNTS = (3, 200, 15001, 262147), (100, 384, 4096), (7, 4096)
LARGE = 2**27  # bytes. The compiler may keep a copy of a smaller table in VMEM, where no count of temporaries shows it


class Case(NamedTuple):
    name: str
    rows: int
    width: int
    count: int | None  # of the indexed accesses
    dtype: torch.dtype
    op: str
    args: tuple
    options: dict

    def __str__(self):
        return f"{self.name}, {self.rows}x{self.width}, {self.count} positions, {self.dtype}"


class Launch(NamedTuple):
    case: Case
    kernel: str
    program: plans.Program
    tensors: list
    jaxpr: Any

    def __str__(self):
        return f"{self.case}, {self.kernel}, {self.program.function.__name__}"

    @property
    def allowed_temporary(self):
        """A quarter of a large table. A SparseCore's result is padded and then masked, so it exists twice."""
        case, row = self.case, self.case.width * self.case.dtype.itemsize
        if case.count is None or case.rows * row <= LARGE:
            return math.inf
        return case.rows * row // 4 + (case.count + 2048) * row * (self.kernel == "sparse_core")


def indexed_cases(rows, width, count, dtype):
    def case(name, op, *args, positions=count, **options):
        return Case(name, rows, width, positions, dtype, op, args, options)

    table, terms, ids = empty(rows, width, dtype=dtype), empty(count, width, dtype=dtype), empty(count)
    g, lengths = graph.Graph(ids, ids, rows), empty(rows)
    yield case("embedding", "llm.embedding", ids.long(), table, 0)
    yield case("segment sum", "graph.segment_reduce", lengths, terms, "sum")
    yield case("spmm mul", "graph.spmm", g, "mul", "sum", table, empty(count, dtype=torch.float32))
    if count == COUNTS[0]:
        return
    yield case("segment max", "graph.segment_reduce", lengths, terms, "max")
    yield case("segment min split", "graph.segment_reduce", lengths, terms, "min", ties="split")
    yield case("segment max frozen", "graph.segment_reduce", lengths, terms.detach(), "max")
    yield case("spmm copy_lhs", "graph.spmm", g, "copy_lhs", "mean", table)
    yield case("spmm copy_rhs", "graph.spmm", g, "copy_rhs", "sum", None, terms)
    heads = empty(rows, 4, width // 4, dtype=dtype), empty(count, 4, 1, dtype=dtype)
    yield case("spmm heads", "graph.spmm", g, "mul", "sum", *heads)
    picks, bins, weights = empty(2 * rows), empty(8), empty(2 * rows, dtype=torch.float32)
    yield case("moe.gather", "moe.gather", table, picks, picks, bins, 2, positions=2 * rows)
    buffer = empty(2 * rows, width, dtype=dtype)
    yield case("moe.scatter", "moe.scatter", buffer, picks, picks, weights, bins, 2, positions=2 * rows)


def dense_cases(rows, width, dtype):
    x = empty(rows, width, dtype=dtype)
    yield Case("rms_norm", rows, width, None, dtype, "llm.rms_norm", (x, empty(width, dtype=dtype)), {})
    yield Case("swiglu", rows, width, None, dtype, "llm.swiglu", (x, x), {})


def cases():
    for dtype in (torch.float32, torch.bfloat16):
        for shape in itertools.product(ROWS, WIDTHS, COUNTS):
            yield from indexed_cases(*shape, dtype)
        for shape in itertools.product((1, 4099), (100, 4096, 16384, 32768, 70001)):
            yield from dense_cases(*shape, dtype)


def launches(chip, case, kernels=None):
    """Those of forward and backward, for each kernel that accepts the case."""
    for kernel in kernels or [entry.kernel for entry in opdock.capabilities(case.op, plugin="tpu")]:
        with opdock.use(f"tpu/{kernel}"):
            decision = opdock.explain(opdock.Target("tpu", chip), case.op, *case.args, **case.options)
        assert "its plan raised" not in str(decision), decision
        if decision.plugin == "tpu":
            yield from _launches(decision, case)


def _launches(decision, case):
    found, spec, kernel = [], CATALOGUE[case.op], opdock_plans()[decision.kernel][case.op]

    def record(program, tensors):
        jaxpr, results = trace(program, tensors)
        found.append(Launch(case, decision.kernel, program, tensors, jaxpr))
        return results

    args, options = wrappers.lowered(case.op, case.args, case.options)
    args = spec.clean((*args, *options.values()))
    with mock.patch.object(bridge, "launch", record):
        results = kernel.forward(decision.plan, *args)
        if needs_grad := spec.needs_grad(args):
            kernel.backward(
                decision.plan,
                results[0],
                *spec.saved((*args, *results), spec.unread_positions(spec.call(args, needs_grad))),
            )
    return found
