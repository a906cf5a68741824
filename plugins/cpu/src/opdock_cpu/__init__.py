"""opdock's plugin for CPUs: vectorised, threaded C++ kernels, in a library that links neither Python nor torch."""

import platform

import torch

from opdock.plugin import Chip, Kernel, hookimpl
from opdock_cpu import library


@hookimpl
def opdock_probe() -> str | None:
    try:
        library.load()
    except OSError as error:
        return f"its compiled kernels cannot be loaded; reinstall the plugin on this machine: {error}"
    return None


@hookimpl
def opdock_chip(device: torch.device) -> Chip:
    return {"architecture": platform.machine(), "instruction_set": library.instruction_set()}


@hookimpl
def opdock_kernels() -> dict[str, dict[str, Kernel]]:
    from opdock_cpu.graph import attention, edge_softmax, sddmm, spmm
    from opdock_cpu.llm import cross_entropy, embedding, fused_linear_cross_entropy, glu, rms_norm, rope
    from opdock_cpu.moe import gather_scatter, route

    llm = cross_entropy, embedding, fused_linear_cross_entropy, glu, rms_norm, rope
    modules = *llm, gather_scatter, route, attention, edge_softmax, sddmm, spmm
    return {"native": {op: kernel for module in modules for op, kernel in module.KERNELS.items()}}
