"""Sample inputs for the index ops. Integer data has the dtype of `make` if that is an integer one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_Make = Callable[..., Tensor]
_Samples = Iterator[tuple[str, dict[str, Any]]]


def _integers(make: _Make, *shape: int, high: int, low: int = 0) -> Tensor:
    dtype = make().dtype
    values = make(*shape, dtype=torch.int64, high=high - low) + low
    return values.to(torch.int32 if dtype.is_floating_point else dtype)


def _any_bits(make: _Make, *shape: int) -> Tensor:
    """Over the whole range of the dtype: the product wraps, and so does the cast."""
    return (make(*shape, dtype=torch.int64, high=2**62) * 5).to(_integers(make, high=1).dtype)


def _with_aliases(values: Tensor) -> Tensor:
    """Every third value moves far out of range, but keeps its lower half, which is all that a narrowing cast sees."""
    values.view(-1)[::3] += 1 << torch.iinfo(values.dtype).bits // 2
    return values


def _end_offsets(make: _Make, experts: int, total: int) -> Tensor:
    cuts = make(experts, dtype=torch.int32, high=total + 1).sort().values
    cuts[-1] = total
    return cuts


def route(make: _Make) -> _Samples:
    yield "plain", {"expert_ids": _integers(make, 21, 2, high=5), "num_experts": 5}
    yield "other ranks", {"expert_ids": _with_aliases(_integers(make, 301, low=-2, high=10)), "num_experts": 8}
    yield "one expert", {"expert_ids": _integers(make, 2500, 1, high=2), "num_experts": 1}
    many = _with_aliases(_integers(make, 1701, 3, low=-9, high=1040))
    yield "many experts", {"expert_ids": many, "num_experts": 1024}
    yield "no tokens", {"expert_ids": _integers(make, 0, 2, high=5), "num_experts": 5}


def route_workload(make: _Make, rows: int, width: int = 1) -> dict[str, Any]:
    """The ids are flat, so the larger size counts."""
    return {"expert_ids": _integers(make, max(rows, width), high=128), "num_experts": 128}


def histogram(make: _Make) -> _Samples:
    yield "plain", {"x": _integers(make, 3, 300, high=7), "max_val": 7}
    yield "long and out of range", {"x": _with_aliases(_integers(make, 9001, low=-3, high=70)), "max_val": 64}
    yield "many bins", {"x": _with_aliases(_integers(make, 2, 700, low=-99, high=5100)), "max_val": 5000}
    yield "empty rows", {"x": _integers(make, 2, 0, high=4), "max_val": 4}


def histogram_workload(make: _Make, rows: int, width: int = 1024) -> dict[str, Any]:
    return {"x": _integers(make, rows, width, high=16), "max_val": 16}


def cumsum(make: _Make) -> _Samples:
    yield "plain", {"x": _integers(make, 3, 37, high=100), "dim": 1}
    yield "one element", {"x": _integers(make, 1, low=1, high=100), "dim": 0}
    yield "long and wrapping", {"x": _any_bits(make, 20001), "dim": 0}
    yield "empty", {"x": _integers(make, 0, high=100), "dim": 0}


def cumsum_workload(make: _Make, rows: int, width: int = 128) -> dict[str, Any]:
    return {"x": _integers(make, rows, width, high=100), "dim": 1}


def round_up(make: _Make) -> _Samples:
    yield "plain", {"x": make(37, dtype=torch.int32, high=1000), "value": 128}
    yield "negative", {"x": make(3, 20, dtype=torch.int32, high=20) - 10, "value": 3}
    yield "empty", {"x": make(0, dtype=torch.int32), "value": 2}


def round_up_workload(make: _Make, rows: int, width: int = 128) -> dict[str, Any]:
    return {"x": make(rows, width, dtype=torch.int32, high=1000), "value": 128}


def sort(make: _Make) -> _Samples:
    yield "plain", {"x": _integers(make, 50, high=8), "end_bit": 3}
    yield "signed", {"x": _any_bits(make, 100).repeat(2)}
    yield "low bits", {"x": _any_bits(make, 5001), "end_bit": 7}
    yield "several digits", {"x": _any_bits(make, 2500), "end_bit": 13}
    yield "empty", {"x": _integers(make, 0, high=8)}


def sort_workload(make: _Make, rows: int, width: int = 1) -> dict[str, Any]:
    """There is one dimension, so the larger size counts, as far as the indices' dtype reaches."""
    most = torch.iinfo(_integers(make, high=1).dtype).max + 1
    return {"x": _integers(make, min(max(rows, width), most), high=128), "end_bit": 7}


def _data(make: _Make, *shape: int) -> Tensor:
    return make(*shape) if make().is_floating_point() else _any_bits(make, *shape)


def replicate(make: _Make) -> _Samples:
    def given(rows: int, ends: list[int], num_outputs: int, dtype: torch.dtype) -> dict[str, Any]:
        bins = torch.tensor(ends, dtype=dtype, device="cpu")
        return {"x": _data(make, rows, len(ends)), "bins": bins, "num_outputs": num_outputs}

    yield "plain", given(3, [5, 22, 31, 40], 40, torch.int32)
    yield "empty bins and surplus", given(2, [0, 4500, 4500, 4503, 4503], 4600, torch.int64)
    yield "many bins", {"x": _data(make, 1, 1100), "bins": _end_offsets(make, 1100, 900), "num_outputs": 900}
    yield "no outputs", given(2, [0, 0], 0, torch.int32)


def replicate_workload(make: _Make, rows: int, width: int = 128) -> dict[str, Any]:
    total = min(width**2 // 16, 1024)
    return {"x": _data(make, rows, width), "bins": _end_offsets(make, width, total), "num_outputs": total}


def _topology(make: _Make, experts: int, block_size: int, rows: int, columns: int) -> dict[str, Any]:
    padded_bins = (_end_offsets(make, experts, rows) * block_size).to(_integers(make, high=1).dtype)
    sizes = {"block_size": block_size, "output_block_rows": rows, "output_block_columns": columns}
    return {"padded_bins": padded_bins} | sizes


def topology(make: _Make) -> _Samples:
    yield "plain", _topology(make, 5, 128, 11, 6)
    yield "all of int16", _topology(make, 1024, 3, 300, 32)
    yield "one wide expert", _topology(make, 1, 1, 2, 5000)
    yield "no rows", _topology(make, 3, 128, 0, 4)


def topology_workload(make: _Make, rows: int, width: int = 128) -> dict[str, Any]:
    most = torch.iinfo(_integers(make, high=1).dtype).max
    return _topology(make, width, 2, min(rows, most // 2), min(4, 2**15 // width))
