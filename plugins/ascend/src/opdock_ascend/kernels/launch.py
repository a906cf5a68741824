"""Sizes a kernel's tile for a chip's on-chip buffer (UB), and launches it on at most that chip's vector cores."""

import math
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.errors import InterpreterError

from opdock.plugin import Call, Chip, CompileError, Refusal, RowAccess, TensorMeta
from opdock_ascend.kernels.device.toolchain import build_launcher

MOST = 2**31 - 2**20  # sizes and strides are int32, and a loop's counter runs a little past its end
_MOST_ELEMENTS = 2**34  # so that the tiles can be counted in int32
_LEAST_UB = 2**16
_MOST_ROWS = 128  # a number for each row takes 32 bytes of UB as it is broadcast, which narrow tiles would feel
_NARROWEST = 2  # bytes in an element of a tile
# What starting a row's DMA is taken to cost, in elements moved. This is an estimate: no NPU was at hand to measure it.
_ROW_COST = 128


@dataclass(frozen=True, repr=False)
class Launch:
    """Calling it starts the kernel on the current device and stream. Each program loops over its share of the work."""

    kernel: Any
    programs: int
    rows: int
    block: int
    multibuffer: bool
    flags: Mapping[str, bool]

    @property
    def constants(self) -> dict[str, int]:
        return {**self.flags, "ROWS": self.rows, "BLOCK": self.block}

    def __call__(self, *args: Tensor | float) -> None:
        # The interpreter takes no compiler options.
        options = {"multibuffer": self.multibuffer} if isinstance(self.kernel, triton.JITFunction) else {}
        try:
            self.kernel[(self.programs,)](*args, **self.constants, **options)
        except InterpreterError:
            raise
        except (TritonError, subprocess.CalledProcessError) as error:
            raise self._compile_error(error) from error
        except Exception:
            # A failed build of the launcher is a RuntimeError, as a device's fault is. Only the former recurs here.
            try:
                build_launcher(self.kernel.run(*args, grid=(self.programs,), warmup=True, **self.constants, **options))
            except Exception as error:
                raise self._compile_error(error) from error
            raise

    def _compile_error(self, error: Exception) -> CompileError:
        return CompileError(f"{self!r}: {' '.join(str(error).split())[-400:]}")

    def __repr__(self) -> str:
        tile = f"{self.rows}x{self.block}"
        return f"{self.kernel.fn.__name__}(programs={self.programs}, tile={tile}, multibuffer={self.multibuffer})"


@dataclass(frozen=True)
class Tiling:
    """A kernel, and the few tiles that it may have. tests/plugins/ascend compiles every one of them."""

    kernel: Any
    blocks: tuple[int, ...]  # the tiles' widths
    element_bytes: int  # of UB for each element of a tile, with all its buffers: a bound that the compiler confirms
    flags: Mapping[str, bool] = field(default_factory=dict)
    multibuffer: bool = True
    # Whether it reads an id for each row. For a tile of one row, Triton-Ascend 3.2 can lose a term of that address.
    indexes: bool = False

    def tiles(self, chip: Chip) -> dict[int, int]:
        """The rows of each width's tile. A tile fills UB up to a power of two, and its rows are aligned there."""
        elements = 1 << (chip["ub_bytes"] // self.element_bytes).bit_length() - 1
        narrowest, widest = chip["alignment"] // _NARROWEST, elements // 2 if self.indexes else elements
        blocks = (min(max(block, narrowest), widest) for block in self.blocks)
        return {block: min(elements // block, _MOST_ROWS) for block in blocks}

    def block_for(self, chip: Chip, width: int, accesses: Sequence[RowAccess] = (), *, rereads: bool = False) -> int:
        """The width that moves least. A tile wider than a gathered row costs a copy of the table: see `with_room`."""
        tables = [access for access in accesses if access.kind == "gather" and access.width >= width]
        copied = sum(2 * width * access.rows / access.count for access in tables)

        def cost(block: int) -> float:
            passes = ceil_div(width, block)
            return (passes + rereads * (passes - 1) / 2) * (block + _ROW_COST) + copied * (block > width)

        return min(self.tiles(chip), key=cost)

    def launch(self, chip: Chip, rows: int, block: int, across: int = 1) -> Launch:
        """`across` is how many items of work there are for each tile of rows."""
        height = self.tiles(chip)[block]
        programs = min(chip["vector_cores"], ceil_div(rows, height) * across)
        return Launch(self.kernel, programs, height, block, self.multibuffer and chip["multibuffer"], self.flags)

    def by_tiles(self, chip: Chip, rows: int, width: int, accesses: Sequence[RowAccess] = ()) -> Launch:
        """For a kernel whose item of work is one tile."""
        block = self.block_for(chip, width, accesses)
        return self.launch(chip, rows, block, ceil_div(width, block))


def refusal(call: Call, chip: Chip) -> Refusal | None:
    """Why no kernel here can serve this call on this chip."""
    if chip["ub_bytes"] < _LEAST_UB:
        return Refusal(f"it needs {_LEAST_UB} bytes of on-chip buffer, and this chip has {chip['ub_bytes']}")
    for meta in (*call.args.values(), *call.outputs):
        if not isinstance(meta, TensorMeta):
            continue
        if meta.numel == 0:
            return Refusal("a tensor is empty")
        if (
            meta.numel > _MOST_ELEMENTS
            or max(*meta.shape, math.prod(meta.shape[1:]), math.prod(meta.shape[:-1])) > MOST
        ):
            return Refusal(f"a tensor of shape {list(meta.shape)} has too many rows or columns to count in int32")
    return None


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
