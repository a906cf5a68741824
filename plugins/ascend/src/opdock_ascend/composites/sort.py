"""sort: a radix sort whose digits are as wide as fp32 is exact."""

import torch
from torch import Tensor

DIGIT_BITS = 24


def stable_order(keys: Tensor, end_bit: int | None = None) -> Tensor:
    """The int64 positions that sort 1-D integer `keys` by their low `end_bit` bits, or by their signed values."""
    bits = torch.iinfo(keys.dtype).bits
    end_bit, order = bits if end_bit is None else end_bit, None
    for low in range(0, end_bit, DIGIT_BITS):
        # A digit stays in its place, where it is still exact. The top one keeps the sign.
        high = min(low + DIGIT_BITS, end_bit)
        digits = (keys & ((0 if high == bits else 2**high) - 2**low)).float()
        if order is None:
            order = digits.sort(stable=True).indices
        else:
            order = order.index_select(0, digits.index_select(0, order).sort(stable=True).indices)
    return torch.arange(keys.shape[0], device=keys.device) if order is None else order


def sort(plan: None, x: Tensor, end_bit: int | None) -> tuple[Tensor, Tensor]:
    order = stable_order(x, end_bit)
    return x.index_select(0, order), order.to(x.dtype)
