"""route, sort and histogram."""

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Kernel
from opdock_cpu.library import allocate, empty, run


def plan(call: Call, chip: Chip) -> Call:
    return call


def sort_by_bucket(ids: Tensor, buckets: int) -> tuple[Tensor, ...]:
    """What `route` gives: the order, the sorted ids, and each bucket's count and end."""
    count = ids.numel()
    results = tuple(empty((size,), torch.int32) for size in (count, count, buckets, buckets))
    run("route", ids.contiguous(), *results, count, buckets)
    return results


def sort(call: Call, x: Tensor, end_bit: int | None) -> tuple[Tensor, Tensor]:
    values, indices = map(allocate, call.outputs)
    run("sort", x.contiguous(), values, indices, x.shape[0], 8 * x.element_size() if end_bit is None else end_bit)
    return values, indices


def histogram(call: Call, x: Tensor, max_val: int) -> tuple[Tensor]:
    counts = allocate(call.outputs[0])
    run("histogram", x.contiguous(), counts, x.numel() // x.shape[-1], x.shape[-1], max_val)
    return (counts,)


KERNELS = {
    "moe.route": Kernel(plan, lambda call, expert_ids, num_experts: sort_by_bucket(expert_ids, num_experts)),
    "moe.sort": Kernel(plan, sort),
    "moe.histogram": Kernel(plan, histogram),
}
