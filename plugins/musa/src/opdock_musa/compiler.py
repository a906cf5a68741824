"""MUSA's Triton: whether it is here, and what it says of a device. The fused ops and references serve without it."""

import importlib.util
from collections.abc import Mapping

import torch

from opdock.plugin import Chip, Kernel, Refusal

_OLDEST = 3, 2  # the language that `simt` is written in


def kernels(*, any_triton: bool = False) -> Mapping[str, Kernel] | Refusal:
    """`any_triton` is for plans alone and for the interpreter, neither of which needs a back end."""
    if importlib.util.find_spec("triton") is None:
        return Refusal("Triton is not installed; install Moore Threads' build of it")
    try:
        if not any_triton and (reason := _why_unfit()):
            return Refusal(reason)
        from opdock_musa import profile

        return profile.kernels()
    except Exception as error:
        return Refusal(f"Triton is installed, but loading it raises {type(error).__name__}: {error}")


def _why_unfit() -> str | None:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        return f"Triton is {triton.__version__}; expected 3.2 or later"
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget

    # Each build has its own name for the back end (mtgpu, mthreads), and all take this target.
    names = [name for name, backend in backends.items() if backend.compiler.supports_target(GPUTarget("musa", 31, 32))]
    if not names:
        return f"Triton {triton.__version__} has no MUSA back end; install Moore Threads' build in its place"
    from opdock import simt

    return simt.why_unavailable(names[0], needs="a C compiler, Python's headers and the MUSA SDK")


def facts(device: torch.device, warp_size: int) -> Chip:
    """The shared memory that Triton will hold each launch to, or else `triton_fault`, why it may launch nothing."""
    if isinstance(refusal := kernels(), Refusal):
        return {"triton_fault": refusal.reason}
    from triton.runtime import driver

    try:
        with torch.musa.device(device):  # type: ignore[attr-defined]
            target = driver.active.get_current_target()
        shared_memory = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    except Exception as error:
        return {"triton_fault": f"Triton's driver raises {type(error).__name__}: {error}"}
    # Some builds compile for the newest architecture on any card. Code for the wrong warp size can miscount silently.
    if (target.backend, target.warp_size) != ("musa", warp_size):
        found = f"{target.backend} with warps of {target.warp_size}"
        return {"triton_fault": f"Triton compiles for {found}; expected musa with warps of {warp_size}"}
    return {"shared_memory": shared_memory}
