"""opdock's plugin for NVIDIA GPUs: the `simt` kernels, a launcher with little overhead, and CUDA's streams."""

import importlib.util
from collections.abc import Mapping

import torch

from opdock.plugin import Chip, DeviceModuleStreams, Kernel, Refusal, Streams, hookimpl

# The hooks import what needs Triton, so that the probe works without it.


@hookimpl
def opdock_probe() -> str | None:
    if torch.version.hip is not None:
        return f"torch {torch.__version__} is built for ROCm, and the plugin for AMD GPUs is opdock-rocm"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    if torch.cuda.device_count() == 0:  # unlike is_available, this leaves CUDA usable in a forked child
        return "no CUDA device is visible"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install the release that this torch asks for"
    from opdock import simt

    needs = "a C compiler (gcc or clang on PATH, or CC), Python's headers and the GPU driver's library"
    return simt.why_unavailable("nvidia", needs=needs)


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

    facts = torch.cuda.get_device_properties(device)
    capability = 10 * facts.major + facts.minor
    return {
        "name": facts.name,
        "architecture": f"sm_{capability}",
        "triton": triton_compat.VERSION,
        "capability": capability,
        # Before torch 2.10, addmm has no `out_dtype`, or wants its first argument in the matrices' dtype.
        # torch's version compares as a version, not as text.
        "mixed_products": torch.__version__ >= "2.10" and facts.major >= 8,
        "warp_size": facts.warp_size,
        "cores": facts.multi_processor_count,
        "shared_memory": facts.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    }


@hookimpl
def opdock_streams() -> Streams:
    return DeviceModuleStreams("cuda")
