"""Runs an op that declares a `Sharding` on DTensors: its usual kernel on each rank's shards, with no collective.

An op with a `CollectiveSharding` is validated here and then runs itself. Dynamo traces all of this.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.schema.results import Results, as_tuple
from opdock.runtime.schema.signature import LOCAL_TENSOR, is_dtensor
from opdock.runtime.schema.spec import CollectiveSharding, OpSpec, find_spec

__all__ = ["is_dtensor", "run", "shown", "why_not_shardable"]


def why_not_shardable(op_function: Callable[..., Any], *tensors: Tensor | None) -> str:
    """Why the op refuses these tensors' meshes and placements, or an empty string, as for a call with no DTensor.

    They are in the order of its tensor parameters, with None for an absent one. Shapes and dtypes are not judged.
    """
    spec = find_spec(op_function)
    if len(tensors) > len(spec.tensor_names):
        raise TypeError(f"{spec.name}: got {len(tensors)} tensors; expected ({', '.join(spec.tensor_names)})")
    return _problem(spec, dict(zip(spec.tensor_names[: len(tensors)], tensors, strict=True)))


def _problem(spec: OpSpec, arguments: dict[str, Any]) -> str:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    distributed = [name for name, value in tensors.items() if is_dtensor(value)]
    if not distributed:
        return ""
    first, sharding = distributed[0], spec.sharding
    if sharding is None:
        return f"{spec.name}: `{first}` is a DTensor; expected {LOCAL_TENSOR}"
    if isinstance(sharding, CollectiveSharding):
        problem = sharding.problem(tensors)
        return f"{spec.name}: {problem}" if problem else ""
    for name in tensors:
        if name not in distributed:
            expected = f"a DTensor, as `{first}` is, which has {shown(tensors[first])}"
            return f"{spec.name}: `{name}` is a plain tensor; expected {expected}"
    leader = sharding.inputs[0]
    if leader not in tensors:
        return f"{spec.name}: `{leader}` is no tensor; expected a DTensor, as `{first}` is"
    for name in tensors:
        if expected := _expected(tensors, name, leader, sharding.dims if name in sharding.inputs else None):
            return f"{spec.name}: `{name}` is a DTensor with {shown(tensors[name])}; expected {expected}"
    return ""


def _expected(tensors: dict[str, Any], name: str, leader: str, dims: slice | None) -> str:
    """What this DTensor should be and is not. Without `dims`, it must be replicated."""
    tensor = tensors[name]
    if tensor.device_mesh != tensors[leader].device_mesh:
        return f"one on the device mesh of `{leader}`"
    allowed = [] if dims is None else list(range(tensor.ndim))[dims]
    for placement in tensor.placements:
        if not (placement.is_replicate() or (placement.is_shard() and placement.dim in allowed)):
            return " or ".join(["Replicate()", *[f"Shard({dim})" for dim in allowed]]) + " on each mesh dimension"
    if dims is not None and tensor.placements != tensors[leader].placements:
        return f"{shown(tensors[leader])}, as `{leader}` has"
    return ""


def shown(tensor: Any) -> str:
    names = [
        f"Shard({placement.dim})" if placement.is_shard() else f"{type(placement).__name__}()"
        for placement in tensor.placements
    ]
    return f"placements [{', '.join(names)}]"


class _OwnGradient(torch.autograd.Function):
    """Autograd cannot see that two DTensors wrap one gradient, and would make it the `.grad` of both leaves."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()


def run(spec: OpSpec, function: Callable[..., Any], args: Sequence[Any]) -> Results:
    """The outputs of `function`, which is the op, for arguments among which is a DTensor."""
    from torch.distributed.tensor import DTensor, Partial

    assert spec.sharding is not None
    arguments = dict(zip(spec.names, args, strict=True))
    if problem := _problem(spec, arguments):
        raise TypeError(problem)
    layouts = _global_layouts(spec, function, arguments)
    if isinstance(spec.sharding, CollectiveSharding):
        return spec.sharding.run(spec, arguments)
    leader = arguments[spec.sharding.inputs[0]]
    mesh, placements = leader.device_mesh, leader.placements
    # A replicated input meets only this rank's rows, so its gradient is a term of a sum over the ranks that split them.
    summed = [Partial() if placement.is_shard() else placement for placement in placements]
    local = {
        name: value.to_local(grad_placements=None if name in spec.sharding.inputs else summed)
        for name, value in arguments.items()
        if isinstance(value, DTensor)
    }
    for group in spec.differentiable:
        sharing = [name for name in group if name in local and arguments[name].requires_grad]
        for name in sharing[1:]:  # not the first too, as the compiler would merge equal copies
            if any(arguments[other].is_leaf for other in sharing):
                local[name] = _OwnGradient.apply(local[name])
    if mesh.get_coordinate() is None:  # a rank outside the mesh holds no data
        outputs = tuple(local[spec.sharding.inputs[0]].new_empty(0, dtype=dtype) for _, _, dtype in layouts)
    else:
        outputs = as_tuple(function(**{**arguments, **local}))
    if not torch.compiler.is_compiling():
        for output in outputs:
            if output.requires_grad:  # no kernel can read a gradient that a collective is still filling
                output.register_hook(torch_private.after_collective)
    return tuple(
        DTensor.from_local(output, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)
        for output, (shape, strides, _) in zip(outputs, layouts, strict=True)
    )


def _global_layouts(
    spec: OpSpec, function: Callable[..., Any], arguments: dict[str, Any]
) -> list[tuple[Sequence[int], tuple[int, ...], torch.dtype]]:
    """Validate the whole tensors, so that all ranks raise or none, and give each output's shape, strides and dtype.

    Shards can agree where the whole tensors do not, and an uneven shard does not show the size of the whole.
    """
    if not torch.compiler.is_dynamo_compiling():
        call = spec.call(list(arguments.values()), frozenset())
        return [(meta.shape, meta.strides, meta.dtype) for meta in call.outputs]
    # Dynamo does not trace validation, which runs inside the custom op. The compiler drops this unused call.
    whole = {
        name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    }
    return [(out.shape, out.stride(), out.dtype) for out in as_tuple(function(**{**arguments, **whole}))]
