"""opdock's plugin for Moore Threads GPUs: the `simt` kernels, torch_musa's fused ops, its streams, and a porter."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from opdock.plugin import Chip, DeviceModuleStreams, Kernel, Refusal, Streams, hookimpl

# Each hook imports what it needs: the `opdock` command and an extension's setup.py import this package on any machine.


@hookimpl
def opdock_probe() -> str | None:
    from opdock_musa import probe

    return probe.why_unavailable()


@hookimpl
def opdock_simulate(simulator: Any) -> None:
    from opdock_musa import simulation

    simulation.prepare(simulator)


@hookimpl
def opdock_kernels() -> dict[str, Mapping[str, Kernel] | Refusal]:
    from opdock_musa import compiler, fused, simulation

    if simulation.is_prepared():
        return opdock_plans()
    return {"triton": compiler.kernels(), **fused.probed()}


@hookimpl
def opdock_plans() -> dict[str, Mapping[str, Kernel] | Refusal]:
    """The kernels on whatever Triton is installed, and on stand-ins for the fused ops."""
    from opdock_musa import compiler, fused, simulation

    return {
        "triton": compiler.kernels(any_triton=True),
        "rms_norm": fused.norm_kernels(simulation.rms_norm),
        "swish_glu": fused.glu_kernels(simulation.swish_glu),
    }


@hookimpl
def opdock_chip(device: torch.device) -> Chip:
    from opdock_musa import chips, compiler

    chip = chips.facts(torch.musa.get_device_properties(device))  # type: ignore[attr-defined]
    return {**chip, **compiler.facts(device, chip["warp_size"])}


@hookimpl
def opdock_streams() -> Streams:
    return DeviceModuleStreams("musa")


@hookimpl
def opdock_commands() -> dict[str, Callable[..., Any]]:
    from opdock_musa import commands

    return {"port": commands.port}
