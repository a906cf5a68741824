"""`megablocks_ops`, MegaBlocks' CUDA extension. All but `histogram` fill outputs that the caller allocated."""

from torch import Tensor

from opdock.integrations.megablocks.backward_only import backward_only
from opdock.ops import moe

__all__ = [
    "exclusive_cumsum",
    "histogram",
    "inclusive_cumsum",
    "indices",
    "replicate_backward",
    "replicate_forward",
    "sort",
]


def fill(where: str, out: Tensor, result: Tensor) -> None:
    """Unlike a bare `copy_`, this neither broadcasts nor converts."""
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        found, expected = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (out, result))
        raise ValueError(f"{where}: the output is {found}; expected {expected}")
    out.copy_(result)


def histogram(x: Tensor, num_bins: int) -> Tensor:
    return moe.histogram(x, num_bins)


def inclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> None:
    fill("inclusive_cumsum", out, moe.inclusive_cumsum(x, dim))


def exclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> None:
    fill("exclusive_cumsum", out, moe.exclusive_cumsum(x, dim))


def sort(x: Tensor, end_bit: int, x_out: Tensor, iota_out: Tensor) -> None:
    values, positions = moe.sort(x, end_bit)
    fill("sort", x_out, values)
    fill("sort", iota_out, positions)


def indices(
    padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int, out: Tensor
) -> None:
    fill("indices", out, moe.topology(padded_bins, block_size, output_block_rows, output_block_columns))


def replicate_forward(x: Tensor, bins: Tensor, out: Tensor) -> None:
    fill("replicate_forward", out, moe.replicate(x, bins, out.shape[-1]))


def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor) -> None:
    fill("replicate_backward", out, backward_only(moe.replicate, "x", grad, out, bins, grad.shape[-1]))
