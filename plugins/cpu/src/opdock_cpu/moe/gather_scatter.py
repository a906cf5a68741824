"""The gathers and scatters between token rows and an expert-sorted buffer. Each is the other's backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from opdock.plugin import Call, Kernel
from opdock_cpu.library import allocate, dense, run


def _routing(
    call: Call, buffer: Tensor, indices: Tensor, bin_ids: Tensor | None, bins: Tensor, padded_bins: Tensor | None
) -> tuple[Any, ...]:
    """The width, then a `Routing`."""
    width, tensors = buffer.shape[-1], map(dense, (indices, bin_ids, bins, padded_bins))
    return width, *tensors, indices.shape[0], bins.shape[0], call["top_k"], buffer.numel() // width


def _gather(call: Call, x: Tensor, *index_tensors: Any) -> tuple[Tensor]:
    buffer = allocate(call.outputs[0])
    run("gather", x.contiguous(), None, buffer, None, None, *_routing(call, buffer, *index_tensors))
    return (buffer,)


def _gather_backward(call: Call, grad_out: Tensor, *index_tensors: Any) -> tuple[Tensor]:
    grad_x = allocate(call.gradients[0])
    run("scatter", grad_out.contiguous(), None, grad_x, *_routing(call, grad_out, *index_tensors))
    return (grad_x,)


def _scatter(call: Call, x: Tensor, weights: Tensor | None, *index_tensors: Any) -> tuple[Tensor]:
    out = allocate(call.outputs[0])
    run("scatter", x.contiguous(), dense(weights), out, *_routing(call, x, *index_tensors))
    return (out,)


def _scatter_backward(call: Call, grad_out: Tensor, x: Tensor, weights: Tensor | None, *index_tensors: Any) -> Any:
    grad_x, grad_weights = map(allocate, call.gradients)
    dots = (None, None) if grad_weights is None else (x.contiguous(), grad_weights)
    run("gather", grad_out.contiguous(), dense(weights), grad_x, *dots, *_routing(call, x, *index_tensors))
    return grad_x, grad_weights


_kernel: Callable[..., Kernel] = partial(Kernel, lambda call, chip: call, checks_indices=True)

KERNELS = {
    "moe.gather": _kernel(
        lambda call, x, indices, bin_ids, bins, top_k: _gather(call, x, indices, bin_ids, bins, None),
        lambda call, grad_out, indices, bin_ids, bins: _gather_backward(call, grad_out, indices, bin_ids, bins, None),
    ),
    "moe.padded_gather": _kernel(
        lambda call, x, indices, bin_ids, bins, padded_bins, top_k, rows: _gather(
            call, x, indices, bin_ids, bins, padded_bins
        ),
        lambda call, grad_out, indices, bin_ids, bins, padded_bins: _gather_backward(
            call, grad_out, indices, bin_ids, bins, padded_bins
        ),
    ),
    "moe.binned_gather": _kernel(
        lambda call, x, indices, bins, bin_size, top_k: _gather(call, x, indices, None, bins, None),
        lambda call, grad_out, indices, bins: _gather_backward(call, grad_out, indices, None, bins, None),
    ),
    "moe.scatter": _kernel(
        lambda call, x, indices, bin_ids, weights, bins, top_k: _scatter(
            call, x, weights, indices, bin_ids, bins, None
        ),
        lambda call, grad_out, x, weights, indices, bin_ids, bins: _scatter_backward(
            call, grad_out, x, weights, indices, bin_ids, bins, None
        ),
    ),
    "moe.padded_scatter": _kernel(
        lambda call, x, indices, bin_ids, weights, bins, padded_bins, top_k: _scatter(
            call, x, weights, indices, bin_ids, bins, padded_bins
        ),
        lambda call, grad_out, x, weights, indices, bin_ids, bins, padded_bins: _scatter_backward(
            call, grad_out, x, weights, indices, bin_ids, bins, padded_bins
        ),
    ),
    "moe.binned_scatter": _kernel(
        lambda call, x, indices, weights, bins, top_k: _scatter(call, x, weights, indices, None, bins, None),
        lambda call, grad_out, x, weights, indices, bins: _scatter_backward(
            call, grad_out, x, weights, indices, None, bins, None
        ),
    ),
}
