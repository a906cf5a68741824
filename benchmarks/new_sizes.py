"""What the host pays for a call of a size that it has not seen, as with packed sequences or sampled graphs."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

import opdock
from benchmarks.results import Figure
from opdock.ops import graph, llm, moe

_WARM_UP, _TIMED = 200, 400  # sizes
_WIDTH, _EXPERTS = 64, 4

Call = tuple[Callable[[], Tensor], list[Tensor]]  # and the inputs to differentiate


def _leaves(device: str, *shapes: tuple[int, ...]) -> list[Tensor]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def _rms_norm(size: int, device: str) -> Call:
    leaves = _leaves(device, (size, _WIDTH // 4), (_WIDTH // 4,))
    return partial(llm.rms_norm, leaves[0], leaves[1]), leaves


def _experts(size: int, device: str) -> Call:
    shapes = (size, _WIDTH), (_EXPERTS, 2 * _WIDTH, _WIDTH), (_EXPERTS, _WIDTH, _WIDTH), (size, 2)
    x, gate_up, down, weights = leaves = _leaves(device, *shapes)
    return partial(moe.experts, x, gate_up, down, torch.randint(_EXPERTS, (size, 2), device=device), weights), leaves


def _spmm(size: int, device: str) -> Call:
    g = graph.Graph.from_edge_index(torch.randint(size, (2, 4 * size + size % 7), device=device), size).prepare()
    leaves = _leaves(device, (size, _WIDTH // 4))
    return partial(graph.spmm, g, "copy_lhs", "sum", leaves[0]), leaves


_OPS = {"rms_norm": _rms_norm, "experts": _experts, "spmm": _spmm}


def _host_us(call: Call, device: str) -> float:
    """Forward and backward, from an idle device and without waiting for it."""
    function, leaves = call
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    out = function()
    torch.autograd.grad(out, leaves, out.detach())
    return (time.perf_counter() - start) * 1e6


def new_size(name: str, device: str) -> Iterator[Figure]:
    """Each size is called twice, on new tensors. The inputs are small, so that the host's share is at its largest."""
    sizes, new, known = list(range(100, 100 + _WARM_UP + _TIMED)), [], []
    random.Random(0).shuffle(sizes)
    for size in sizes:
        new.append(_host_us(_OPS[name](size, device), device))
        known.append(_host_us(_OPS[name](size, device), device))
    first, again = (statistics.median(times[_WARM_UP:]) for times in (new, known))
    beside = f"a known size {again:.0f} ({first / again:.2f}x)"
    yield Figure(f"{name} of a new size, forward and backward", first, "µs", beside, "at most 1.3x a known size")


def on_the_reference(name: str) -> Iterator[Figure]:
    with opdock.use("reference"):
        (figure,) = new_size(name, "cpu")
    yield dataclasses.replace(figure, name=f"{figure.name}, on the reference")


def rows(device: str) -> Mapping[str, Callable[[], Iterator[Figure]]]:
    found = {f"new size of {name}": partial(new_size, name, device) for name in _OPS}
    if device == "cpu":  # the cpu plugin has no expert layer, so that row is the reference's already
        found |= {f"new size of {name}'s reference": partial(on_the_reference, name) for name in ("rms_norm", "spmm")}
    return found
