"""opdock's plugin for `cuda` devices: the `simt` kernels, a launcher with little overhead, and CUDA's streams."""

import importlib.util
from collections.abc import Mapping

import torch

from opdock.plugin import Chip, DeviceModuleStreams, Kernel, Refusal, Streams, hookimpl

# The hooks import what needs Triton, so that the probe works without it.

_ROCM_SHARED_MEMORY = 65536  # the least of any AMD GPU, for the builds of torch that do not report it


@hookimpl
def opdock_probe() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    if torch.cuda.device_count() == 0:  # unlike is_available, this leaves CUDA usable in a forked child
        return "no CUDA device is visible"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install the release that this torch asks for"
    from opdock_cuda import triton_compat

    try:
        if not triton_compat.is_interpreting():
            triton_compat.build_driver()
    except Exception as error:
        needs = "a C compiler (gcc or clang on PATH, or CC), Python's headers and the GPU driver's library"
        return f"Triton cannot build its launcher, which needs {needs}: {type(error).__name__}: {error}"
    return None


@hookimpl
def opdock_simulate() -> str | None:
    missing = [name for name in ("triton", "numpy") if importlib.util.find_spec(name) is None]
    return f"its kernels would run in Triton's interpreter, which needs {' and '.join(missing)}" if missing else None


@hookimpl
def opdock_kernels() -> dict[str, Mapping[str, Kernel] | Refusal]:
    from opdock_cuda import kernels

    launch = kernels.launch_type()
    return {"triton": kernels.portable(launch), "gluon": kernels.gluon(launch)}


@hookimpl
def opdock_notes() -> list[str]:
    from opdock_cuda import kernels

    return kernels.notes()


@hookimpl
def opdock_chip(device: torch.device) -> Chip:
    from opdock_cuda import triton_compat

    facts, is_rocm = torch.cuda.get_device_properties(device), torch.version.hip is not None
    capability = 10 * facts.major + facts.minor  # on ROCm it tells little: gfx90a has Hopper's
    return {
        "name": facts.name,
        "architecture": facts.gcnArchName.partition(":")[0] if is_rocm else f"sm_{capability}",
        "triton": triton_compat.VERSION,
        "capability": capability,
        # Before torch 2.10, addmm has no `out_dtype`, or wants its first argument in the matrices' dtype.
        # torch's version compares as a version, not as text.
        "mixed_products": torch.__version__ >= "2.10" and not is_rocm and facts.major >= 8,
        "warp_size": facts.warp_size,
        "cores": facts.multi_processor_count,
        # ROCm builds have no opt-in limit above the usual one.
        "shared_memory": getattr(facts, "shared_memory_per_block_optin", 0)
        or getattr(facts, "shared_memory_per_block", _ROCM_SHARED_MEMORY),
    }


@hookimpl
def opdock_streams() -> Streams:
    return DeviceModuleStreams("cuda")  # ROCm builds have that name too
