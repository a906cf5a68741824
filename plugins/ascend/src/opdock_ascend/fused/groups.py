"""Products over each expert's rows, on npu_grouped_matmul, with nothing read to the host.

That op trusts its offsets, wants the last to be the number of rows, and promises nothing for an expert without rows.
So the last expert also gets the rows of none, and masks put those and the empty experts right.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Refusal
from opdock_ascend.composites.offsets import MOST_POSITIONS, owners

_MOST_GROUPS, _WIDTH_LIMIT = 1024, 65536
_ONES = 8  # columns of fp32 in 32 bytes


def refusal(experts: int, rows: int, *widths: int) -> Refusal | None:
    if experts > _MOST_GROUPS:
        return Refusal(f"npu_grouped_matmul takes at most {_MOST_GROUPS} experts, not {experts}")
    if max(widths) >= _WIDTH_LIMIT:
        return Refusal(f"npu_grouped_matmul takes widths below {_WIDTH_LIMIT}, not {max(widths)}")
    if min(widths) == 1:
        return Refusal("npu_grouped_matmul tells a transpose by its strides, which a width of 1 leaves open")
    if rows > MOST_POSITIONS:
        return Refusal(f"numbers the rows in int32, and there are {rows}")
    return None


@dataclass(frozen=True)
class Groups:
    """Make one with `of`. Rows of no expert must be zero in the operands of `outer_products` and `sums`."""

    ends: Tensor  # as npu_grouped_matmul wants them
    owners: Tensor  # each row's expert, or the last one
    spare: Tensor  # [rows, 1]: the rows of no expert
    idle: Tensor  # [experts, 1, 1]: the experts without rows

    @classmethod
    def of(cls, bins: Tensor, rows: int) -> "Groups":
        """`bins` are valid end offsets, in int32."""
        experts, ends, found = bins.shape[0], bins.to(torch.int64, copy=True), owners(bins, rows)
        idle = bins == torch.cat([bins.new_zeros(1), bins[:-1]])
        ends[-1:].fill_(rows)
        return cls(ends, found.clamp(max=experts - 1), (found == experts)[:, None], idle[:, None, None])

    def products(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight[e] + bias[e]`, and zero in the rows of no expert."""
        weight = weight if weight.mT.is_contiguous() else weight.contiguous()
        out = self._multiply(x.contiguous(), weight, group_type=0)
        if bias is not None:
            out = (out + self.spread(bias)).to(x.dtype)
        return out.masked_fill_(self.spare, 0)

    def outer_products(self, left: Tensor, right: Tensor, *, transposed: bool) -> Tensor:
        """`left.T @ right` over each expert's rows. With `transposed`, its columns are contiguous."""
        if transposed:
            return self.outer_products(right, left, transposed=False).mT
        return self._multiply(left.contiguous().mT, right.contiguous(), group_type=2).masked_fill_(self.idle, 0)

    def sums(self, x: Tensor) -> Tensor:
        """Of each expert's rows, in fp32. As a product with ones, they add up in a fixed order."""
        ones = x.new_ones(x.shape[0], _ONES, dtype=torch.float32)
        return self.outer_products(ones, x.float(), transposed=False)[:, 0].contiguous()

    def spread(self, table: Tensor) -> Tensor:
        """For each row, its expert's row of `table`."""
        return table.index_select(0, self.owners)

    def _multiply(self, x: Tensor, weight: Tensor, group_type: int) -> Tensor:
        out: list[Tensor] = torch.ops.npu.npu_grouped_matmul(
            [x], [weight], group_list=self.ends, split_item=3, group_type=group_type
        )
        return out[0]
