"""What the kernels that fuse a model's head share: the size of a chunk, its matrix products and the last scaling."""

from dataclasses import replace

import torch
from torch import Tensor

from opdock.simt.common.launch import Launch, Profile, ceil_div, common_factor
from opdock.simt.llm.cross_entropy_kernels import scale_all

INPUTS = ("x", "weight", "bias")
CHUNK_BYTES = 11 * 2**27  # each chunk reads and writes the whole fp32 gradient of the weight, so chunks must be few
_ALIGNED_CLASSES, _ALIGNED_ROWS = 64, 128
_SCALED_AT_ONCE = 4096


def buffer_width(classes: int) -> int:
    """An odd vocabulary would misalign the rows of the logits."""
    return ceil_div(classes, _ALIGNED_CLASSES) * _ALIGNED_CLASSES


def chunk_rows(rows: int, row_bytes: int, most_bytes: int = CHUNK_BYTES) -> int:
    """Chunks of about one size, and never a single one."""
    most = max(min(most_bytes, CHUNK_BYTES) // row_bytes, 1)
    unit = _ALIGNED_ROWS if min(most, rows // 2) >= _ALIGNED_ROWS else 1
    return ceil_div(ceil_div(rows, max(ceil_div(rows, most // unit * unit), 2)), unit) * unit


def for_rows(launches: tuple[Launch, Launch], rows: int) -> Launch:
    """The plan has those of a whole chunk and of the last. Without the ignored rows, the last may have any height."""
    for launch in launches:
        planned, *others = launch.scalars
        if planned == rows:
            return launch
    height = launch.constants["ROWS"]
    programs = launch.grid[0] // ceil_div(int(planned), height) * ceil_div(rows, height)
    return replace(launch, grid=(programs, 1, 1), scalars=(rows, *others))


def plan_scaling(count: int, profile: Profile) -> Launch:
    group, grid = common_factor(16, count), (ceil_div(count, _SCALED_AT_ONCE), 1, 1)
    constants = {"GROUP": group, "BLOCK": _SCALED_AT_ONCE}
    return profile.launch(scale_all, grid, (count // group,), constants, profile.warps(_SCALED_AT_ONCE, 16))


def scaled(scaling: Launch | None, unit: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """An fp32 gradient times `factor`, rounded to `dtype` in the same pass."""
    if scaling is None or unit is None:
        return None
    out = unit.new_empty(unit.shape, dtype=dtype)
    scaling(unit.contiguous(), factor, out)
    return out


def multiplies_into_fp32(mixed_products: bool, dtype: torch.dtype) -> bool:
    """Whether `addmm` takes half operands for an fp32 result. A setting that can change between calls forbids fp16."""
    if not mixed_products or dtype == torch.float32:
        return False
    return dtype == torch.bfloat16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def add_matmul(mixed_products: bool, total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total` is fp32, and holds nothing yet if this is the first product."""
    if a.dtype == torch.float32:
        torch.addmm(total, a, b, beta=int(not first), out=total)
    elif multiplies_into_fp32(mixed_products, a.dtype):
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(not first), out=total)
    else:
        product = a @ b if a.dtype == torch.bfloat16 else a.float() @ b.float()  # a boosted sum would overflow fp16
        (total.copy_ if first else total.add_)(product)
