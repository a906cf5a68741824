"""What the host pays: importing, dispatching, a small call, and the first call on a cold Triton cache."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opdock
from benchmarks import llm as workloads
from benchmarks import timing
from benchmarks.results import Figure
from opdock.ops import llm
from opdock.plugin import Kernel

_IMPORT = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import opdock
print(middle - start, time.perf_counter() - middle)
"""
_FIRST_CALL = """
import sys, time, torch, opdock
from opdock.ops import graph, llm, moe
x = torch.randn(2, 8, 64, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
table = torch.randn(64, 128, dtype=torch.bfloat16, device="cuda")
weight, rows = table[0].clone().requires_grad_(), x.detach().view(1024, 128).requires_grad_()
ids = torch.randint(128, (2, 4096), device="cuda")
g, on_edges = graph.Graph(*ids, 1024).prepare(), torch.randn(4096, 4, device="cuda", requires_grad=True)
wide = torch.randn(3, 8, 256, 256, dtype=torch.bfloat16, device="cuda")
experts = wide[0].view(2048, 256), wide[1:].view(8, 512, 256), wide[0], (ids % 8).view(2048, 4), table.view(2048, 4)
experts = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in experts]
calls = {  # one op with a single kernel, and those with the most
    "experts": lambda: moe.experts(*experts),
    "rms_norm": lambda: llm.rms_norm(x, weight),
    "embedding": lambda: llm.embedding(ids, rows),
    "fused_linear_cross_entropy": lambda: llm.fused_linear_cross_entropy(rows, rows, ids[0, :1024]),
    "spmm": lambda: graph.spmm(g, "copy_lhs", "sum", rows),
    "sddmm": lambda: graph.sddmm(g, "dot", rows, rows),
    "edge_softmax": lambda: graph.edge_softmax(g, on_edges),
}
(rows @ rows.T).sum().backward()  # CUDA, cuBLAS and autograd start up whether or not opdock is used
torch.cuda.synchronize()
start = time.perf_counter()
with opdock.use("cuda", strict=True):
    result = calls[sys.argv[1]]()
torch.cuda.synchronize()
middle = time.perf_counter()
result.sum().backward()
torch.cuda.synchronize()
print(middle - start, time.perf_counter() - middle)
"""
_FIRST_CALLED = re.findall(r'"(\w+)": lambda', _FIRST_CALL)


def _run(script: str, *args: str, **variables: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", script, *args], env=os.environ | variables, text=True)
    return [float(word) for word in output.split()]


def import_time() -> Iterator[Figure]:
    runs = [_run(_IMPORT, PYTHONDONTWRITEBYTECODE="") for _ in range(10)][1:]  # the first caches the bytecode
    torch_s, ours_s = (statistics.median(column) for column in zip(*runs, strict=True))
    beside = f"{ours_s / torch_s:.1%} of torch's {torch_s * 1e3:.0f} ms"
    yield Figure("import opdock", ours_s * 1e3, "ms", beside, "at most 10%")


def dispatch_time() -> Iterator[Figure]:
    """Through the op, less the same kernel called directly. The kernels only allocate, so little else is timed."""

    def norm(plan: None, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, None]:
        return torch.empty_like(x), None

    def rope(plan: None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return torch.empty_like(q), torch.empty_like(k)

    x, weight, table = torch.randn(1, 1, 1, 8), torch.randn(8), torch.randn(1, 8)
    cases: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
        "rms_norm": (norm, (x, weight, 1e-6)),
        "rope": (rope, (x, x, table, table)),
    }
    for name, (forward, args) in cases.items():
        op, kernel = getattr(llm, name), Kernel(lambda call, chip: None, forward)
        # With any other evidence, the self-test would disable a kernel that computes nothing.
        opdock.register_kernel(
            op, kernel, name="idle", device_type="cpu", dtypes=[torch.float32], evidence="hardware", priority=-1
        )
        steps = {"op": partial(op, *args), "direct": partial(forward, None, *args), "aten": partial(torch.add, x, x)}
        with torch.no_grad(), opdock.use("idle", strict=True):
            times = timing.wall_us(steps)
        cost = times["op"] - times["direct"]
        yield Figure(f"dispatch of {name}", cost, "µs", f"{cost / times['aten']:.1f} small aten calls", "at most 3")


def small_call() -> Iterator[Figure]:
    x, weight = workloads.random(8, 4096), workloads.random(4096)
    peers = workloads.peers(workloads.plain_rms_norm, "rms_norm", workloads.EPS, aten=workloads.aten_rms_norm)
    steps = {name: partial(function, x, weight) for name, function in {"opdock": llm.rms_norm, **peers}.items()}
    steps["aten"] = partial(torch.nn.functional.rms_norm, x, (4096,), weight, workloads.EPS)
    torch.compiler.reset()
    with torch.no_grad():
        exact = workloads.plain_rms_norm(x.double(), weight.double())
        for step in steps.values():
            torch.testing.assert_close(step().double(), exact, rtol=2e-2, atol=1e-6)
        times = timing.wall_us(steps)
    ours = times.pop("opdock")
    beside = ", ".join(f"{name} {time:.1f} ({time / ours:.2f}x ours)" for name, time in times.items())
    yield Figure("rms_norm 8x4096, no grad", ours, "µs", beside, "at most 1.6x aten; liger at least 3x ours")


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def small_step() -> Iterator[Figure]:
    """The host's share of the eager rows, beside the least that any op written in Python could take."""
    x, weight, grad = (workloads.random(*shape) for shape in ((8, 4096), (4096,), (8, 4096)))
    leaves = x.requires_grad_(), weight.requires_grad_()

    def step(function: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(function(*leaves), leaves, grad)

    functions: dict[str, Any] = {"opdock": llm.rms_norm, "aten": workloads.aten_rms_norm, "empty": _Empty.apply}
    times = timing.wall_us({name: partial(step, function) for name, function in functions.items()}, 11, 100)
    beside = f"aten {times['aten']:.0f}, an autograd.Function that launches nothing {times['empty']:.0f}"
    yield Figure("rms_norm 8x4096, forward and backward", times["opdock"], "µs", beside)


def first_call(name: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        forward, backward = _run(_FIRST_CALL, name, TRITON_CACHE_DIR=cache)
    yield Figure(f"first call of {name}", forward, "s", f"then {backward:.2f} s for the first backward", "at most 3 s")


ON_ANY_MACHINE = {"import": import_time, "dispatch": dispatch_time}
ON_A_GPU: dict[str, Callable[[], Iterator[Figure]]] = {
    "small call": small_call,
    "small step": small_step,
    **{f"first call of {name}": partial(first_call, name) for name in _FIRST_CALLED},
}
