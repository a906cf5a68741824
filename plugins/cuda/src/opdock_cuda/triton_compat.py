"""All that differs between Triton's releases, and the plugin's uses of its private API."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import triton

Start = Callable[[Sequence[Any]], None]  # takes the tensors
Starter = Callable[[tuple[int, int, int], Sequence[Any]], Start]  # takes the grid and the scalars

VERSION = triton.__version__.partition("+")[0]
RELEASE = tuple(map(int, re.findall(r"\d+", VERSION)[:2]))

# A wrong argument to the C launcher is a crash or a wrong result. Add a release once tests/plugins/cuda passes with
# it on a GPU, or if its launcher's source is that of one here, as 3.7.0's is 3.7.1's.
C_LAUNCHER_RELEASES = ("3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0")
HAS_GLUON = HAS_BF16X6 = RELEASE >= (3, 6)

# At exit Python empties only the modules that are still referred to. Triton 3.9's C++ keeps the globals of Gluon's for
# ever, and nanobind reports a leak unless they were emptied.
_emptied_at_exit: list[ModuleType] = []


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret) if RELEASE >= (3, 4) else os.environ.get("TRITON_INTERPRET") == "1"


def has_launch_hooks() -> bool:
    """Whether a profiler wants to see launches. A hook is a chain of functions, one, or None."""
    runtime = triton.knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def build_launcher(compiled: Any) -> None:
    """Before 3.7, each signature has a C launcher of its own to compile."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def c_launcher(compiled: Any, constants: tuple[Any, ...], device: int) -> Starter | None:
    """For the C_LAUNCHER_RELEASES. None if Triton has something to allocate or add for each launch."""
    runner = compiled.run
    if runner.global_scratch_size or runner.profile_scratch_size or getattr(runner, "gsan_enabled", False):
        return None
    launch, raw_stream = runner.launch, triton.runtime.driver.active.get_current_stream
    kernel = compiled.function, runner.launch_cooperative_grid, runner.launch_pdl
    metadata, scratch = (compiled.packed_metadata, None, None, None), (None, None)  # no hooks, nor metadata for them
    is_flat = not hasattr(runner, "arg_annotations")  # 3.6
    fixed: tuple[Any, ...] = *kernel, *scratch, *metadata
    if not is_flat:
        fixed = *kernel, *metadata, *scratch, runner.arg_annotations, runner.kernel_signature

    def starter(grid: tuple[int, int, int], scalars: Sequence[Any]) -> Start:
        (x, y, z), rest = grid, (*scalars, *constants)
        if is_flat:
            return lambda tensors: launch(x, y, z, raw_stream(device), *fixed, *tensors, *rest)

        def start(tensors: Sequence[Any], kept_loaded: Any = compiled) -> None:  # from 3.8, freeing it unloads its code
            launch(x, y, z, raw_stream(device), *fixed, (*tensors, *rest))

        return start

    return starter


def gluon_builtins() -> tuple[Any, ...]:
    """The thread barrier, the view of shared memory, the threads' asynchronous load, and TMA's load, store and add."""
    from triton._C.libtriton import ir
    from triton.experimental.gluon import language
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    _emptied_at_exit.extend(module for name, module in sys.modules.copy().items() if name.startswith(language.__name__))

    def tma_add(target: Any, place: Any, source: Any, _semantic: Any = None) -> None:
        coordinates = _semantic._convert_to_ir_values(place, require_i64=False)
        _semantic.builder.create_async_tma_reduce(
            ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, coordinates, source.handle
        )

    def newest(owner: Any, name: str, older_name: str) -> Any:
        return getattr(owner, name, None) or getattr(owner, older_name)

    return (
        newest(language, "barrier", "thread_barrier"),  # from 3.7
        newest(language.shared_memory_descriptor, "reinterpret", "_reinterpret"),  # from 3.9
        newest(async_copy, "async_load", "async_copy_global_to_shared"),  # these three from 3.8
        newest(tma, "async_load", "async_copy_global_to_shared"),
        newest(tma, "async_store", "async_copy_shared_to_global"),
        getattr(tma, "async_atomic_add", None) or language._core.builtin(tma_add),
    )
