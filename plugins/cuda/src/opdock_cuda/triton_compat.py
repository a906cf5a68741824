"""All that differs between Triton's releases, and the plugin's uses of its private API."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import triton

Start = Callable[[tuple[int, int, int], Sequence[Any], Sequence[Any]], None]  # takes a grid, tensors and scalars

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


def c_launcher(compiled: Any, constants: tuple[Any, ...], device: int) -> Start | None:
    """For the C_LAUNCHER_RELEASES. None if Triton has something to allocate or add for each launch."""
    runner = compiled.run
    if runner.global_scratch_size or runner.profile_scratch_size or getattr(runner, "gsan_enabled", False):
        return None
    launch, raw_stream = runner.launch, triton.runtime.driver.active.get_current_stream
    kernel = compiled.function, runner.launch_cooperative_grid, runner.launch_pdl
    metadata, scratch = (compiled.packed_metadata, None, None, None), (None, None)  # no hooks, nor metadata for them
    if not hasattr(runner, "arg_annotations"):  # 3.6
        before = *kernel, *scratch, *metadata
        return lambda grid, tensors, scalars: launch(*grid, raw_stream(device), *before, *tensors, *scalars, *constants)
    fixed = *kernel, *metadata, *scratch, runner.arg_annotations, runner.kernel_signature

    # From 3.8, freeing the compiled kernel unloads its code.
    def start(grid: Sequence[int], tensors: Sequence[Any], scalars: Sequence[Any], kept_loaded: Any = compiled) -> None:
        launch(*grid, raw_stream(device), *fixed, (*tensors, *scalars, *constants))

    return start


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
