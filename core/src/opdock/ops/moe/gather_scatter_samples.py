"""Sample inputs for the six gathers and scatters. Each of them gets the same routings."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.ops.moe.route import sort_by_expert

_Make = Callable[..., Tensor]
_PADDING = 4


def _arguments(op: str, make: _Make, ids: Tensor, experts: int, width: int, **changes: Any) -> dict[str, Any]:
    """An average expert just fits the capacity, so some drop tokens. The padding of a scatter's buffer holds NaN."""
    tokens, top_k = ids.shape
    indices, bin_ids, counts, bins = sort_by_expert(ids, experts)
    found: dict[str, Any] = {"indices": indices, "bins": bins, "top_k": top_k}
    if op.startswith("binned"):
        capacity = -(-ids.numel() // experts)
        used, size = torch.arange(capacity, device="cpu") < counts[:, None], {"bin_size": capacity}
    elif op.startswith("padded"):
        padded = (counts + _PADDING - 1) // _PADDING * _PADDING
        used = torch.cat([torch.arange(int(p), device="cpu") < c for p, c in zip(padded, counts, strict=True)])
        most = ids.numel() + min(experts, ids.numel()) * _PADDING  # the shapes must not depend on the draw
        used = torch.cat([used, used.new_zeros(most - used.shape[0])])
        found |= {"bin_ids": bin_ids, "padded_bins": padded.cumsum(0).int()}
        size = {"rows": most}
    else:
        used, size = bin_ids < experts, {}
        found["bin_ids"] = bin_ids
    if op.endswith("gather"):
        return {"x": make(tokens, width)} | found | size
    buffer = make(*used.shape, width).masked_fill(~used[..., None], torch.nan)
    return {"x": buffer, "weights": make(ids.numel())} | found | changes


def samples(op: str, make: _Make) -> Iterator[tuple[str, dict[str, Any]]]:
    def ids(tokens: int, top_k: int, high: int) -> Tensor:
        return make(tokens, top_k, dtype=torch.int64, high=high)

    yield "plain", _arguments(op, make, ids(11, 2, 4), 4, 64)
    fp32 = make(21, dtype=torch.float32)
    yield "empty experts and other ranks", _arguments(op, make, ids(7, 3, 5) * 2 - 2, 6, 123, weights=fp32)
    wide = _arguments(op, make, ids(5, 1, 1), 1, 2500, weights=None)
    yield "one expert and int64", {k: v.long() if k != "x" and isinstance(v, Tensor) else v for k, v in wide.items()}
    yield "many experts and choices", _arguments(op, make, ids(25, 12, 1024), 1024, 8)
    yield "no tokens", _arguments(op, make, ids(0, 2, 4), 4, 16)


def workload(op: str, make: _Make, rows: int, width: int = 2048) -> dict[str, Any]:
    return _arguments(op, make, make(rows, 2, dtype=torch.int64, high=8), 8, width)
