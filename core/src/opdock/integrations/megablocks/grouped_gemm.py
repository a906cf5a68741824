"""`grouped_gemm`: the products that MegaBlocks uses, for any device and floating-point dtype."""

from typing import Any

import torch
from torch import Tensor

from opdock.integrations.megablocks.backward_only import backward_only
from opdock.integrations.megablocks.extension import fill
from opdock.ops import moe
from opdock.ops.indices import INTEGERS, are_end_offsets
from opdock.runtime.dispatch.function import autocast_operand
from opdock.runtime.execution import assertions


def _bins(batch_sizes: Tensor, a: Tensor) -> Tensor:
    """Sizes on the host are checked. `grouped_mm` alone would give zeros for rows that no group covers."""
    if not isinstance(batch_sizes, Tensor) or batch_sizes.dtype not in INTEGERS or batch_sizes.ndim != 1:
        raise TypeError(f"gmm: `batch_sizes` is {batch_sizes!r}; expected a 1-D tensor of integers")
    if a.ndim != 2:
        raise ValueError(f"gmm: `a` has shape {list(a.shape)}; expected 2 dimensions")
    on_host = batch_sizes.device.type == "cpu"
    if on_host and (sum(sizes := batch_sizes.tolist()) != a.shape[0] or min(sizes, default=0) < 0):
        raise ValueError(f"gmm: `batch_sizes` is {sizes}; expected sizes that add up to the {a.shape[0]} rows of `a`")
    return batch_sizes.cumsum(0, dtype=torch.int32).to(a.device, non_blocking=on_host)


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    return moe.grouped_mm(a, b.mT if trans_b else b, _bins(batch_sizes, a))


def backend_gmm(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool = False, trans_b: bool = False, c: Tensor | None = None
) -> Tensor:
    """Not differentiable. With `trans_a`, each group's `a.T @ b`. The result is written over `c`, if that is given."""
    if trans_a and trans_b:
        raise ValueError("gmm: `trans_a` and `trans_b` are both set; expected at most one")
    with torch.no_grad():
        if trans_a:
            bins = _bins(batch_sizes, a)
            if batch_sizes.device.type != "cpu":  # a kernel asserts this in forward, which does not run here
                bins = assertions.checked(bins, are_end_offsets(bins, a.shape[0]), "gmm: `batch_sizes` do not fit `a`")
            a, b = autocast_operand(a), autocast_operand(b)
            weight = a.new_empty(bins.shape[0], a.shape[1], b.shape[-1])
            result = backward_only(moe.grouped_mm, "weight", b, a, weight, bins)
        else:
            # MegaBlocks restores only CUDA's autocast for backward. Elsewhere its weights come back uncast.
            uncast = b.dtype == torch.float32 and a.dtype in (torch.float16, torch.bfloat16)
            result = gmm(a, b.to(a.dtype) if uncast else b, batch_sizes, trans_b)
        if c is None:
            return result
        fill("gmm", c, result)
        return c


MODULES: dict[str, dict[str, Any]] = {
    "grouped_gemm": {},
    "grouped_gemm.ops": {"gmm": gmm},
    "grouped_gemm.backend": {"gmm": backend_gmm},
}
