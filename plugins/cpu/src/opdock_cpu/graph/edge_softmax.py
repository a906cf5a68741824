"""edge_softmax and segment_softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from opdock.plugin import Call, Kernel
from opdock_cpu.graph.terms import OWNER, Walk
from opdock_cpu.library import allocate, run


def _of_edges(call: Call, edges: Tensor, grouped: Tensor, offsets: Tensor) -> tuple[Any, ...]:
    return *Walk.grouped(grouped, offsets), *Walk.by_id(edges), call["norm_by"] == "dst"


def _of_segments(lengths: Tensor, values: Tensor) -> tuple[Any, ...]:
    walk = Walk.segments(lengths, values.shape[0], with_owners=True)
    return *walk, *walk, OWNER


def _forward(call: Call, logits: Tensor, walks: tuple[Any, ...]) -> tuple[Tensor]:
    out = allocate(call.outputs[0])
    run("softmax", logits.contiguous(), out, *walks, out.numel() // out.shape[0])
    return (out,)


def _backward(call: Call, grad_out: Tensor, out: Tensor, walks: tuple[Any, ...]) -> tuple[Tensor]:
    grad = allocate(call.gradients[0])
    run("softmax_backward", grad_out.contiguous(), out.contiguous(), grad, *walks, out.numel() // out.shape[0])
    return (grad,)


_kernel: Callable[..., Kernel] = partial(Kernel, lambda call, chip: call, checks_indices=True)

KERNELS = {
    "graph.edge_softmax": _kernel(
        lambda call, logits, edges, grouped, offsets, norm_by: _forward(
            call, logits, _of_edges(call, edges, grouped, offsets)
        ),
        lambda call, grad_out, out, edges, grouped, offsets: _backward(
            call, grad_out, out, _of_edges(call, edges, grouped, offsets)
        ),
    ),
    "graph.segment_softmax": _kernel(
        lambda call, lengths, values: _forward(call, values, _of_segments(lengths, values)),
        lambda call, grad_out, out, lengths: _backward(call, grad_out, out, _of_segments(lengths, out)),
    ),
}
