"""swiglu, on npu_swiglu. That takes the gate and `up` as the halves of one tensor, so two separate ones are copied."""

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal

_MOST_DIMENSIONS = 8


def plan(call: Call, chip: Chip) -> Refusal | None:
    if not 1 <= call["gate"].ndim <= _MOST_DIMENSIONS:
        return Refusal(f"npu_swiglu takes 1 to {_MOST_DIMENSIONS} dimensions, not {call['gate'].ndim}")
    return None


def _joined(gate: Tensor, up: Tensor) -> Tensor:
    width = gate.shape[-1]
    side_by_side = (
        gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
        and up.storage_offset() == gate.storage_offset() + width
        and up.stride() == gate.stride()
        and gate.stride(-1) == 1
    )
    if side_by_side:
        return gate.as_strided((*gate.shape[:-1], 2 * width), gate.stride()).contiguous()
    return torch.cat([gate, up], -1)


def forward(plan: None, gate: Tensor, up: Tensor) -> tuple[Tensor]:
    return (torch.ops.npu.npu_swiglu(_joined(gate, up), -1),)


def backward(plan: None, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    both: Tensor = torch.ops.npu.npu_swiglu_backward(grad_out.contiguous(), _joined(gate, up), -1)
    return tuple(half.clone(memory_format=torch.contiguous_format) for half in both.chunk(2, -1))
