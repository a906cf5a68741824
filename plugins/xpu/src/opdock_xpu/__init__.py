"""opdock's plugin for Intel GPUs: the `simt` kernels, and SYCL's queues as streams."""

import importlib.util
import os

import torch

from opdock.plugin import Chip, DeviceModuleStreams, Kernel, Streams, hookimpl

_HIDING = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")
_WARP_SIZE = 32  # the sub-group size that Intel's Triton defaults to
_MATRIX_SUB_GROUP = 16  # it uses the XMX engines only where this is the smallest, so not on the Arc A-series
_LEAST_SHARED_MEMORY = 65536  # for the builds of torch that do not report it


@hookimpl
def opdock_probe() -> str | None:
    if not torch.version.xpu:
        return f"torch {torch.__version__} is built without XPU support"
    if torch.xpu.device_count() == 0:
        settings = [f"; {name} is {os.environ[name]!r}" for name in _HIDING if name in os.environ]
        return "no Intel GPU is visible" + ("".join(settings) or "; check that its Level Zero driver is installed")
    if importlib.util.find_spec("triton") is None:
        return "Intel's Triton is not installed; install the release that this torch asks for"
    from opdock import simt

    return simt.why_unavailable("intel", needs="a C++ compiler, and the headers of Python, SYCL and Level Zero")


@hookimpl
def opdock_simulate() -> str | None:
    return None if importlib.util.find_spec("triton") else "its kernels would run in Triton's interpreter"


@hookimpl
def opdock_kernels() -> dict[str, dict[str, Kernel]]:
    from opdock import simt

    return {"triton": simt.kernels()}


@hookimpl
def opdock_chip(device: torch.device) -> Chip:
    properties = torch.xpu.get_device_properties(device)
    has_xmx = getattr(properties, "has_subgroup_matrix_multiply_accumulate", False)
    return {
        "name": properties.name,
        "matrix_cores": has_xmx and min(properties.sub_group_sizes) == _MATRIX_SUB_GROUP,
        "warp_size": _WARP_SIZE,
        "max_threads": min(properties.max_work_group_size, properties.max_num_sub_groups * _WARP_SIZE),
        "cores": properties.gpu_subslice_count,
        "shared_memory": getattr(properties, "local_mem_size", _LEAST_SHARED_MEMORY),
    }


@hookimpl
def opdock_streams() -> Streams:
    return DeviceModuleStreams("xpu", handle="sycl_queue")
