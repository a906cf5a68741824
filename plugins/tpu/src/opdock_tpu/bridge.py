"""Runs a JAX program on torch's tensors: through torch-tpu on a TPU, and in Pallas' interpreter anywhere else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock_tpu.plans import Planned, Program, spread

interpreted = {"cpu"}  # device types; the simulator adds its own
_INT32 = torch.iinfo(torch.int32)


def run(
    function: Callable[..., tuple[Any, ...]], plan: Planned, *tensors: Tensor | None, wanted: tuple[bool, ...] = (True,)
) -> tuple[Any, ...]:
    """The function's results, with None for those that are not `wanted`."""
    program = Program(function, plan, tuple(tensor is not None for tensor in tensors), wanted)
    return spread(launch(program, [tensor.detach() for tensor in tensors if tensor is not None]), wanted)


def launch(program: Program, tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].device.type in interpreted:
        from opdock_tpu.pallas import over_dlpack

        return over_dlpack.launch(program, tensors)
    from opdock_tpu.pallas import over_torch_tpu

    return over_torch_tpu.launch(program, tensors)


def as_ids(ids: Tensor) -> Tensor:
    """int32, with no read by the host. An id beyond that range stays out of every table's, where a cast would wrap."""
    return (ids.clamp(_INT32.min, _INT32.max) if ids.dtype == torch.int64 else ids).int()
