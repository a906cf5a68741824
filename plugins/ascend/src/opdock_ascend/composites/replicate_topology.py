"""replicate and topology: each position finds its bin. Bad offsets make the result NaN, or -1."""

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.composites.offsets import MOST_POSITIONS, checked, owners


def _refusal(positions: int) -> Refusal | None:
    return Refusal(f"numbers the positions in int32, and there are {positions}") if positions > MOST_POSITIONS else None


def plan_replicate(call: Call, chip: Chip) -> Refusal | None:
    return _refusal(call["num_outputs"])


def replicate(plan: None, x: Tensor, bins: Tensor, num_outputs: int) -> tuple[Tensor]:
    ends, bad = checked(bins, num_outputs)
    table = torch.cat([x, x.new_zeros(x.shape[0], 1)], 1)
    table = torch.where(bad, torch.nan if x.is_floating_point() else -1, table)  # masked_fill takes no int16
    return (table.index_select(1, owners(ends, num_outputs)),)


def plan_topology(call: Call, chip: Chip) -> Refusal | None:
    return _refusal(call["output_block_rows"] * call["block_size"])


def topology(
    plan: None, padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int
) -> tuple[Tensor]:
    total = output_block_rows * block_size
    ends, bad = checked(padded_bins, total)
    blocks = ends // block_size
    bad = bad | (blocks * block_size != ends).any() | (ends[-1] != total)
    columns = torch.arange(output_block_columns, dtype=torch.int32, device=ends.device)
    out = owners(blocks, output_block_rows)[:, None] * output_block_columns + columns
    return (out.masked_fill_(bad, -1).flatten().to(torch.int16),)
