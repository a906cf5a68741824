"""in_edges: each result finds its node among the running degrees, in int32."""

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.composites.offsets import MOST_POSITIONS, owners


def plan(call: Call, chip: Chip) -> Refusal | None:
    if call["count"] > MOST_POSITIONS:
        return Refusal(f"numbers the edges in int32, and {call['count']} are asked for")
    return None


def _pick(table: Tensor, places: Tensor, otherwise: int) -> Tensor:
    """Columns of `table`. A place outside it gives `otherwise`."""
    inside = places.clamp(0, table.shape[-1] - 1)
    return table.index_select(-1, inside).masked_fill_(inside != places, otherwise)


def in_edges(plan: None, by_dst: Tensor, dst_offsets: Tensor, nodes: Tensor, count: int) -> tuple[Tensor, ...]:
    nodes = nodes.long()
    stops = _pick(dst_offsets, nodes + 1, 0)
    lengths = (stops - _pick(dst_offsets, nodes, MOST_POSITIONS)).clamp_(min=0)  # 0 for a node out of range
    ends = lengths.cumsum(0, dtype=torch.int32)
    places = _pick(stops - ends, owners(ends, count), -count) + torch.arange(
        count, dtype=torch.int32, device=ends.device
    )
    return tuple(_pick(by_dst[row], places, -1) for row in (1, 0, 2))
