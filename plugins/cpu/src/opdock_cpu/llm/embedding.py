"""embedding. Its gradient is a graph's sum, in which each position is an edge into its row."""

import torch
from torch import Tensor

from opdock.plugin import Call, Kernel
from opdock_cpu.graph.terms import Features, Operand, Walk, message, node_sums
from opdock_cpu.library import allocate
from opdock_cpu.moe.route import sort_by_bucket


def forward(call: Call, indices: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor]:
    out = allocate(call.outputs[0])
    torch.index_select(weight, 0, indices.flatten().long(), out=out.view(-1, weight.shape[1]))
    return (out,)


def backward(call: Call, grad_out: Tensor, indices: Tensor) -> tuple[Tensor]:
    rows, width = call["weight"].shape
    positions, _, _, ends = sort_by_bucket(indices, rows)
    walk = Walk(positions, positions.shape[0], 0, torch.cat([ends.new_zeros(1), ends]), rows)
    strides, grad = (width, 0, 1), allocate(call.gradients[0])
    grads = Operand(grad_out.reshape(-1, width), strides, 0)
    node_sums(message("copy_lhs", grads, None), walk, Features(1, width), grad, strides)
    if call["padding_idx"] is not None:
        grad[call["padding_idx"]] = 0
    return (grad,)


KERNELS = {"llm.embedding": Kernel(lambda call, chip: call, forward, backward)}
