"""Brings tensors into the forms that the kernels take. A DMA moves runs of adjacent elements, and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock_ascend.kernels.launch import MOST

_ND = 2
_PLAIN_FORMATS = (-1, 0, 1, _ND, 30, 35, 47)  # torch_npu's undefined, NCHW, NHWC, ND, NCDHW, NC and NCL


def in_plain_format(tensor: Tensor) -> Tensor:
    """torch_npu may keep a tensor in a private format such as FRACTAL_NZ, whose memory does not follow its strides."""
    if tensor.device.type != "npu" or tensor.is_complex() or torch.ops.npu.get_npu_format(tensor) in _PLAIN_FORMATS:
        return tensor
    plain: Tensor = torch.ops.npu.npu_format_cast(tensor, _ND)
    return plain


def as_rows(tensor: Tensor, width: int) -> tuple[Tensor, int]:
    """[rows, width] and the stride of its rows. It is copied unless each row is a run that follows the one before."""
    rows = tensor.reshape(-1, width)
    if not rows.is_contiguous() and (rows.stride(1) != 1 or not width <= rows.stride(0) <= MOST):
        rows = rows.contiguous()
    return rows, width if rows.is_contiguous() else rows.stride(0)


def with_room(tensor: Tensor, width: int, block: int) -> Tensor:
    """Contiguous, and safe to gather from. A gather has no mask, so it reads `block` elements of the last row too."""
    return tensor.contiguous() if width >= block else F.pad(tensor.reshape(-1), (0, block - width))


def as_table(tensor: Tensor, width: int, block: int) -> tuple[Tensor, int]:
    """As `as_rows`, for a gather."""
    return as_rows(tensor, width) if width >= block else (with_room(tensor, width, block), width)


def as_ids(ids: Tensor, limit: int) -> Tensor:
    """As int32, for the chip has no vector unit for int64. An id outside [0, limit) stays outside."""
    return (ids.clamp(-1, limit) if ids.dtype == torch.int64 else ids).int().contiguous()


def as_floats(small: Tensor) -> Tensor:
    """Weights and tables are widened beforehand, so that their dtype makes no variant of a kernel."""
    return small.float().contiguous()


def unused(like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Stands for a pointer that the kernel's options leave alone."""
    return like.new_empty(1, dtype=dtype)
