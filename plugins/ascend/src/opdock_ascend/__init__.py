"""opdock's plugin for Huawei Ascend: torch_npu's fused ops, Triton-Ascend kernels, index ops in PyTorch, streams."""

from collections.abc import Mapping
from typing import Any

import torch

from opdock.plugin import Chip, DeviceModuleStreams, Kernel, Refusal, Streams, hookimpl

# Each hook imports what it needs: the `opdock` command imports this package on every machine.


@hookimpl
def opdock_probe() -> str | None:
    from opdock_ascend import probe

    return probe.why_unavailable()


@hookimpl
def opdock_simulate(simulator: Any) -> None:
    from opdock_ascend import simulation

    simulation.prepare(simulator)


@hookimpl
def opdock_kernels() -> dict[str, Mapping[str, Kernel] | Refusal]:
    from opdock_ascend import probe

    return _with_triton(probe.triton_kernels())


@hookimpl
def opdock_plans() -> dict[str, Mapping[str, Kernel] | Refusal]:
    from opdock_ascend import kernels

    return _with_triton(kernels.kernels())  # any Triton will do, as nothing is compiled


def _with_triton(triton: Mapping[str, Kernel] | Refusal) -> dict[str, Mapping[str, Kernel] | Refusal]:
    from opdock_ascend import composites, fused

    return {"torch_npu": fused.kernels(), "torch": composites.kernels(), "triton": triton}


@hookimpl
def opdock_chip(device: torch.device) -> Chip:
    from opdock_ascend import chips

    return chips.facts(torch.npu.get_device_properties(device))  # type: ignore[attr-defined]


@hookimpl
def opdock_streams() -> Streams:
    return DeviceModuleStreams("npu")  # reading a handle submits torch_npu's host queue, and waits for no device
