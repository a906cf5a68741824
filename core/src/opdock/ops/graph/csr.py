"""The tensors that stand for a graph in registered ops, all int32, and the rules for them.

`edges` is [2, edges]: each edge's source and destination. A grouping lists the edges by one of their ends, the owner.
Its table is [3, edges]: the owner, the other end and the edge id, sorted by owner and then by edge id. Its offsets are
[owners + 1]: node n owns the columns from `offsets[n]` up to `offsets[n + 1]`.
"""

import torch
from torch import Tensor

from opdock.ops.indices import below, check_shape, end_offsets, sort_ids
from opdock.plugin import Call

Grouping = tuple[Tensor, Tensor]  # the table and the offsets
SRC, DST = 0, 1  # the rows of `edges`


def group(edges: Tensor, end: int, owners: int) -> Grouping:
    """An owner out of range sorts outside the offsets, which then fail to span the table. Ops look for that."""
    keys, order = sort_ids(edges[end], owners)
    table = torch.stack([keys, edges[1 - end].index_select(0, order), order.int()])
    nodes = torch.arange(owners + 1, dtype=torch.int32, device=edges.device)
    return table, torch.searchsorted(keys, nodes, out_int32=True)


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
