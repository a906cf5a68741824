"""Runs a workload's forward and backward for opdock and each peer: checks the values first, then times them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opdock
from benchmarks import timing
from opdock.runtime.tables import render_table

OURS = "opdock"
_ROUND_MS = 50  # at the floor; a long workload is repeated less often
_MAX_ERROR = 1e-2  # relative, in the 2-norm: a few roundings to bf16


@dataclass(frozen=True)
class Workload:
    """A new op's benchmark is one of these."""

    name: str
    inputs: Callable[[], Sequence[Tensor]]  # random; those that require a gradient are differentiated
    ours: Callable[..., Any]
    exact: Callable[..., Any]  # the same function in plain PyTorch, to be run in fp64
    peers: Mapping[str, Callable[..., Any]]
    least_bytes: int  # each input read once and each output written once, forward and backward
    target: float | None = None  # the speed-up wanted over the best peer
    flops: int = 0  # of matrix products
    eager_only: Sequence[str] = ()  # peers that read on the host, or whose captured memory would not fit


@dataclass(frozen=True)
class Row:
    """A single figure, for what is not one op's forward and backward."""

    name: str
    value: float
    unit: str
    beside: str
    target: str = "-"


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _step(
    function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor], dtype: torch.dtype | None = None
) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward on private copies of the data, which keep their strides."""

    def copy(tensor: Tensor) -> Tensor:
        wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=wanted, device=tensor.device)
        return twin.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    inputs, grads = [copy(tensor) for tensor in inputs], [copy(grad) for grad in grads]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def step() -> tuple[Tensor, ...]:
        outputs = _as_tuple(function(*inputs))
        return outputs + torch.autograd.grad(outputs, leaves, grads) if leaves else outputs

    return step


def _error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    errors = [(a.detach().double() - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def measure(workload: Workload, bytes_per_ms: float, flops_per_ms: float) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = workload.inputs()
    with opdock.record() as calls:
        grads = [torch.randn_like(output) for output in _as_tuple(workload.ours(*inputs))]
    contenders = {OURS: workload.ours, **workload.peers}
    steps = {name: partial(_step, function, inputs, grads) for name, function in contenders.items()}

    exact = [tensor.detach() for tensor in _step(workload.exact, inputs, grads, torch.float64)()]
    errors, refused = {}, {}
    for name in contenders:
        try:
            errors[name] = _error(steps[name]()(), exact)
        except RuntimeError as error:
            if name == OURS:
                raise
            refused[name] = str(error).partition("\n")[0]
            del steps[name]
    del exact
    if wrong := {name: error for name, error in errors.items() if not error < _MAX_ERROR}:
        raise AssertionError(f"{workload.name}: wrong values, with relative errors {wrong}")

    floor = max(workload.least_bytes / bytes_per_ms, workload.flops / flops_per_ms)
    repeats = max(3, min(30, round(_ROUND_MS / floor)))
    eager = timing.device_ms(steps, repeats=repeats)
    graphs = {name: partial(timing.as_graph, make) for name, make in steps.items() if name not in workload.eager_only}
    replayed = timing.device_ms(graphs, 2, repeats)
    return {
        "workload": workload.name,
        "kernels": sorted({f"{call.plugin}/{call.kernel}" for call in calls}),
        "floor_ms": floor,
        "eager_ms": eager,
        "graph_ms": replayed,
        "peak_bytes": {name: timing.peak_bytes(make()) for name, make in steps.items()},
        "error": errors,
        "refused": refused,
        "speedup": _speedup(eager),
        "graph_speedup": _speedup(replayed),
        "graph_over_floor": replayed[OURS] / floor,
        "target": workload.target,
    }


def _speedup(times: Mapping[str, float]) -> float:
    return min(time for name, time in times.items() if name != OURS) / times[OURS]


def tables(results: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result["eager_ms"]))

    def table(field: str, scale: float, digits: int, extra: Mapping[str, Callable[[Any], str]]) -> str:
        rows = [
            [r["workload"]]
            + [f"{r[field][name] * scale:.{digits}f}" if name in r[field] else "-" for name in names]
            + [cell(r) for cell in extra.values()]
            for r in results
        ]
        return render_table(["workload", *names, *extra], rows)

    eager = {"speed-up": lambda r: f"{r['speedup']:.2f}", "target": lambda r: str(r["target"] or "-")}
    graph = {
        "speed-up": lambda r: f"{r['graph_speedup']:.2f}",
        "floor": lambda r: f"{r['floor_ms']:.3f}",
        "over floor": lambda r: f"{r['graph_over_floor']:.2f}",
    }
    return "\n\n".join(
        [
            "Eager, forward and backward unless a row says otherwise, ms\n" + table("eager_ms", 1, 3, eager),
            "CUDA graph replay, ms\n" + table("graph_ms", 1, 3, graph),
            "Peak memory beyond the inputs, MB\n" + table("peak_bytes", 1e-6, 0, {}),
        ]
    )
