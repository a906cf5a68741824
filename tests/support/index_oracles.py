"""The MoE index ops in plain Python, written apart from their references. Each returns a tuple of CPU tensors."""

from collections import Counter
from itertools import accumulate, pairwise

import torch


def _wrapped(values, dtype):
    half = 2 ** (torch.iinfo(dtype).bits - 1)
    return torch.tensor([(value + half) % (2 * half) - half for value in values], dtype=dtype)


def _by_row(x, function, dtype, width):
    rows = x.tolist() if x.ndim == 2 else [x.tolist()]
    return (_wrapped([value for row in rows for value in function(row)], dtype).reshape(*x.shape[:-1], width),)


def histogram(x, max_val):
    return _by_row(x, lambda row: map(Counter(row).__getitem__, range(max_val)), torch.int32, max_val)


def inclusive_cumsum(x, dim):
    return _by_row(x, accumulate, x.dtype, x.shape[-1])


def exclusive_cumsum(x, dim):
    return _by_row(x, lambda row: [0, *accumulate(row)][:-1], x.dtype, x.shape[-1])


def sort(x, end_bit=None):
    values = x.tolist()
    keys = values if end_bit in (None, torch.iinfo(x.dtype).bits) else [value % 2**end_bit for value in values]
    order = sorted(range(len(values)), key=keys.__getitem__)
    return torch.tensor([values[i] for i in order], dtype=x.dtype), torch.tensor(order, dtype=x.dtype)


def round_up(x, value):
    raised = [count + value - 1 for count in x.flatten().tolist()]
    return (_wrapped([n - n % value if n >= 0 else n + -n % value for n in raised], torch.int32).reshape(x.shape),)


def replicate(x, bins, num_outputs):
    experts = [e for e, (start, stop) in enumerate(pairwise([0, *bins.tolist()])) for _ in range(start, stop)]
    x = x.cpu()
    return (torch.cat([x[:, experts], x.new_zeros(x.shape[0], num_outputs - len(experts))], 1),)


def topology(padded_bins, block_size, output_block_rows, output_block_columns):
    out = []
    for expert, (start, stop) in enumerate(pairwise([0, *padded_bins.tolist()])):
        own = range(expert * output_block_columns, (expert + 1) * output_block_columns)
        out += list(own) * ((stop - start) // block_size)
    return (torch.tensor(out, dtype=torch.int16),)


def route(expert_ids, num_experts):
    queues = [[] for _ in range(num_experts + 1)]
    for assignment, expert in enumerate(expert_ids.flatten().tolist()):
        queues[expert if 0 <= expert < num_experts else num_experts].append(assignment)
    indices = [assignment for queue in queues for assignment in queue]
    bin_ids = [expert for expert, queue in enumerate(queues) for _ in queue]
    counts = [len(queue) for queue in queues[:-1]]
    return tuple(
        torch.tensor(values, dtype=torch.int32) for values in (indices, bin_ids, counts, [*accumulate(counts)])
    )


ORACLES = {
    f"moe.{oracle.__name__}": oracle
    for oracle in (histogram, inclusive_cumsum, exclusive_cumsum, sort, round_up, replicate, topology, route)
}
