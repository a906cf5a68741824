"""opdock's plugin for AMD GPUs: the `simt` kernels. torch's ROCm builds give these devices the type `cuda`."""

import importlib.util
import os

import torch

from opdock.plugin import Chip, DeviceModuleStreams, Kernel, Streams, hookimpl

_HIDING = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # CDNA, and RDNA from 3
_LEAST_SHARED_MEMORY = 65536  # for the builds of torch that do not report it


@hookimpl
def opdock_probe() -> str | None:
    if torch.version.hip is None:  # first, so that an NVIDIA machine pays nothing for this plugin
        return f"torch {torch.__version__} is built without ROCm"
    if torch.cuda.device_count() == 0:
        settings = [f"; {name} is {os.environ[name]!r}" for name in _HIDING if name in os.environ]
        return "no AMD GPU is visible" + ("".join(settings) or "; check that this user may open /dev/kfd and /dev/dri")
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install the release that this torch asks for"
    from opdock import simt

    return simt.why_unavailable("amd", needs="a C compiler, Python's headers and ROCm's libamdhip64")


@hookimpl
def opdock_simulate() -> str | None:
    return None if importlib.util.find_spec("triton") else "its kernels would run in Triton's interpreter"


@hookimpl
def opdock_kernels() -> dict[str, dict[str, Kernel]]:
    from opdock_rocm.kernels import kernels

    return {"triton": kernels()}


@hookimpl
def opdock_chip(device: torch.device) -> Chip:
    properties = torch.cuda.get_device_properties(device)
    architecture = properties.gcnArchName.partition(":")[0]  # `major` and `minor` tell little: gfx90a has Hopper's
    return {
        "name": properties.name,
        "architecture": architecture,
        "matrix_cores": architecture.startswith(_MATRIX_CORES),
        "warp_size": properties.warp_size,
        "cores": properties.multi_processor_count,
        "shared_memory": getattr(properties, "shared_memory_per_block", _LEAST_SHARED_MEMORY),
    }


@hookimpl
def opdock_streams() -> Streams:
    return DeviceModuleStreams("cuda")
