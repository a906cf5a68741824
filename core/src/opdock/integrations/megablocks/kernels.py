"""`megablocks.backend.kernels`, its Triton kernels. A weighted gather and a `*_wgrad` are gradients of a scatter."""

from torch import Tensor

from opdock.integrations.megablocks.backward_only import backward_only
from opdock.ops import moe

__all__ = [
    "binned_gather",
    "binned_scatter",
    "binned_scatter_wgrad",
    "gather",
    "padded_gather",
    "padded_scatter",
    "padded_scatter_wgrad",
    "scatter",
    "scatter_wgrad",
]

scatter, padded_scatter, binned_scatter = moe.scatter, moe.padded_scatter, moe.binned_scatter


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    if weights is None:
        return moe.gather(x, indices, bin_ids, bins, top_k)
    buffer = x.new_empty(indices.numel(), *x.shape[1:])
    return backward_only(scatter, "x", x, buffer, indices, bin_ids, weights, bins, top_k)


def padded_gather(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    if weights is None:
        return moe.padded_gather(x, indices, bin_ids, bins, padded_bins, top_k)
    buffer = x.new_empty(int(padded_bins[-1]), *x.shape[1:])
    return backward_only(padded_scatter, "x", x, buffer, indices, bin_ids, weights, bins, padded_bins, top_k)


def binned_gather(
    x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, expert_capacity: int, top_k: int
) -> Tensor:
    if weights is None:
        return moe.binned_gather(x, indices, bins, expert_capacity, top_k)
    buffer = x.new_empty(bins.numel(), expert_capacity, *x.shape[1:])
    return backward_only(binned_scatter, "x", x, buffer, indices, weights, bins, top_k)


def scatter_wgrad(x: Tensor, grad: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    return backward_only(scatter, "weights", grad, x, indices, bin_ids, x.new_empty(indices.shape), bins, top_k)


def padded_scatter_wgrad(
    x: Tensor, grad: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    weights = x.new_empty(indices.shape)
    return backward_only(padded_scatter, "weights", grad, x, indices, bin_ids, weights, bins, padded_bins, top_k)


def binned_scatter_wgrad(x: Tensor, grad: Tensor, indices: Tensor, bins: Tensor, top_k: int) -> Tensor:
    return backward_only(binned_scatter, "weights", grad, x, indices, x.new_empty(indices.shape), bins, top_k)
