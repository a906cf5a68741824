"""A kernel launch with everything fixed but its pointers, and the facts about a GPU that size it."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import triton
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.errors import InterpreterError

from opdock.plugin import CompileError

Grid = tuple[int, int, int]
MAX_THREADS = 1024


@dataclass(repr=False)
class Launch:
    """Calling it starts `kernel[grid](*tensors, *scalars, **constants)` on the current device and stream.

    Every call must pass tensors of the same dtypes on the same device, with None in the same places.
    """

    kernel: Any
    grid: Grid
    scalars: tuple[int | float, ...]
    constants: Mapping[str, Any]
    warps: int
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # for the compiler, such as num_stages

    def __post_init__(self) -> None:
        """For a subclass. A copy that core makes for other sizes skips this, and keeps what was set here."""

    def __call__(self, *tensors: Tensor | None) -> None:
        self.through_triton(tensors)

    @property
    def keywords(self) -> dict[str, Any]:
        """The kernels were tuned and checked with fused multiply-adds, which Triton 3.10 leaves off unless asked."""
        return {**self.constants, "enable_fp_fusion": True, **self.options, "num_warps": self.warps}

    def through_triton(self, tensors: tuple[Tensor | None, ...]) -> Any:
        """Launch through Triton's public interface, and return the compiled kernel."""
        args, options = (*tensors, *self.scalars), self.keywords
        try:
            return self.kernel[self.grid](*args, **options)
        except InterpreterError:
            raise
        except (TritonError, subprocess.CalledProcessError) as error:
            raise _compile_error(error) from error
        except Exception:
            # Triton reports some compiler failures and all device faults as RuntimeError. Only the former recur here.
            try:
                compiled = self.kernel.run(*args, grid=self.grid, warmup=True, **options)
                triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)  # C code, before Triton 3.7
            except Exception as error:
                raise _compile_error(error) from error
            raise

    def __repr__(self) -> str:
        constants = "".join(f", {name}={value}" for name, value in self.constants.items())
        return f"{self.kernel.fn.__name__}(grid={self.grid}, warps={self.warps}{constants})"


def _compile_error(error: Exception) -> CompileError:
    last_line = str(error).strip().rpartition("\n")[2]
    return CompileError(f"{type(error).__name__}: {last_line}")


@dataclass(frozen=True)
class Profile:
    warp_size: int
    cores: int
    shared_memory: int  # bytes that one program may use
    launch: type[Launch]
    mixed_products: bool = False  # torch.addmm can add a product of half types into fp32
    device_asserts: bool = False  # a failed `tl.device_assert` stops the program
    max_threads: int = MAX_THREADS  # in one program, a power of two

    @property
    def asserting(self) -> dict[str, bool]:
        """The options of a launch that checks indices. Without them, Triton leaves its assertions out."""
        return {"debug": True, "sanitize_overflow": False} if self.device_asserts else {}

    def warps(self, elements: int, per_thread: int) -> int:
        """The warps that give each thread about `per_thread` of a tile's elements, both powers of two."""
        return max(1, min(elements // per_thread, self.max_threads) // self.warp_size)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def common_factor(most: int, *sizes: int) -> int:
    """The largest power of two up to `most` that divides every size. math.gcd would tie a plan to the exact sizes."""
    while any(size % most for size in sizes):
        most //= 2
    return most


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
