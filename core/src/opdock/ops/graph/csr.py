"""The tensors that stand for a graph in registered ops, all int32, and the rules for them.

`edges` is [2, edges]: each edge's source and destination. A grouping lists the edges by one of their ends, the owner.
Its table is [3, edges]: the owner, the other end and the edge id, sorted by owner and then by edge id. Its offsets are
[owners + 1]: node n owns the columns from `offsets[n]` up to `offsets[n + 1]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from opdock.ops.indices import below, check_shape, end_offsets, sort_ids
from opdock.plugin import Call
from opdock.runtime.base import torch_private

Grouping = tuple[Tensor, Tensor]  # the table and the offsets
SRC, DST = 0, 1  # the rows of `edges`
Sorted = tuple[Tensor, Tensor, Tensor]  # keys in stable order, where each came from, and the offsets
Sort = Callable[[Tensor, int], Sorted]
_EXACT_IN_FP32 = 2**24
_OUT_OF_TREE = torch.device("privateuseone")


def sort_keys(keys: Tensor, owners: int) -> Sorted:
    ordered, order = sort_ids(keys, owners)
    return ordered, order.int(), _offsets(ordered, owners)


def _offsets(ordered: Tensor, owners: int) -> Tensor:
    """How many keys are below each of 0 to `owners`.

    A vendor's back end may search on a slow scalar unit, so there the keys are counted, in fp32 while that is exact.
    """
    if ordered.device.type == _OUT_OF_TREE.type and not torch_private.tracing() and len(ordered) < _EXACT_IN_FP32:
        counts = ordered.new_zeros(owners + 2, dtype=torch.float32)
        counts.index_add_(0, ordered.clamp(-1, owners) + 1, counts.new_ones(len(ordered)))
        return counts[:-1].int().cumsum(0, dtype=torch.int32)
    nodes = torch.arange(owners + 1, dtype=torch.int32, device=ordered.device)
    return torch.searchsorted(ordered, nodes, out_int32=True)


def group(edges: Tensor, end: int, owners: int, sort: Sort = sort_keys) -> Grouping:
    """An owner out of range sorts outside the offsets, which then fail to span the table. Ops look for that."""
    keys, order, offsets = sort(edges[end], owners)
    return torch.stack([keys, edges[1 - end].index_select(0, order), order]), offsets


def group_both(edges: Tensor, sizes: tuple[int, int], sort: Sort = sort_keys) -> tuple[Grouping, Grouping]:
    """By source and by destination, with one sort. Each tensor starts its own allocation, so it is aligned."""
    count, shift = edges.shape[1], max(sizes) + 2
    keys = edges.clamp(-1, max(sizes)).contiguous()  # a bad id stays in its own half
    keys[DST].add_(shift)
    keys, order, offsets = sort(keys.view(-1), shift + sizes[DST])
    src, dst = edges.unbind()
    if edges.is_cpu:  # where picking columns is slow
        both = torch.stack([keys, torch.cat([dst, src]).index_select(0, order), order])
        by_src, by_dst = both[:, :count].contiguous(), both[:, count:].contiguous()
        by_dst[0].sub_(shift)
        by_dst[2].sub_(count)
    else:
        ids = torch.arange(count, dtype=torch.int32, device=edges.device)
        unsorted = torch.cat([src, dst, dst, src, ids, ids]).view(3, 2 * count)  # both tables, side by side
        by_src, by_dst = [unsorted.index_select(1, half) for half in order.view(2, count).unbind()]
    return (by_src, offsets[: sizes[SRC] + 1]), (by_dst, offsets[shift:] - count)


def group_in_order(edges: Tensor, end: int, owners: int) -> Grouping:
    """For edges that are sorted by that end already."""
    order = torch.arange(edges.shape[1], dtype=torch.int32, device=edges.device)
    return torch.stack([edges[end], edges[1 - end], order]), _offsets(edges[end].contiguous(), owners)


def check_ids(call: Call, name: str, *sizes: int | str) -> None:
    if call[name].dtype != torch.int32:
        raise call.error(name, f"has dtype {call[name].dtype}", "int32", TypeError)
    check_shape(call, name, *sizes)


def check_grouping(call: Call, table: str, offsets: str, edges: int | str, owners: int | None, needed: bool) -> None:
    if not needed and call[table] is None and call[offsets] is None:
        return
    for name, sizes in ((table, (3, edges)), (offsets, ("nodes + 1" if owners is None else owners + 1,))):
        if call[name] is None:
            raise call.error(name, "is None", "a tensor, which the gradient needs", TypeError)
        check_ids(call, name, *sizes)
    if call[offsets].shape[0] == 0:
        raise call.error(offsets, "is empty", "an offset for each node, and one more")


def require_below(call: Call, name: str, ids: Tensor, limit: int) -> None:
    """For `check_indices`. It makes no mask unless an id is bad."""
    if ids.numel():
        least, most = torch.aminmax(ids)
        if int(least) < 0 or int(most) >= limit:
            below(name, ids, limit).require(call.op)


def require_grouping(call: Call, name: str, table: Tensor | None, offsets: Tensor | None, others: int | None) -> None:
    """On an accelerator no call needs this, as a Graph checks its ids when it is made."""
    if table is None or offsets is None:
        return
    count = table.shape[1]
    for ids, limit in zip(table, (offsets.shape[0] - 1, others, count), strict=True):
        if limit is not None:
            require_below(call, name, ids, limit)
    end_offsets(name, offsets, count).require(call.op)
    first, last = int(offsets[0]), int(offsets[-1])
    if (first, last) != (0, count):
        raise call.error(name, f"has offsets from {first} to {last}", f"0 to {count}, its edges", IndexError)
