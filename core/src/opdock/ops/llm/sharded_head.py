"""The fused ops on a head that is sharded over the vocabulary, as in Megatron's tensor parallelism.

Each rank runs fused_linear_log_probs' forward on its shard. The ranks gather five numbers for each row and merge them
into the statistics of the whole vocabulary, from which that op's backward gives each shard's part of the gradients.
Only x's gradient is then summed over the ranks. Dynamo traces all of this.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import working_dtype
from opdock.ops.llm import log_prob_terms, loss_terms
from opdock.ops.llm.log_prob_terms import Transform
from opdock.runtime.dispatch import traced
from opdock.runtime.dispatch.sharded import is_dtensor, shown
from opdock.runtime.execution import index_checks
from opdock.runtime.schema.spec import CollectiveSharding, OpSpec
from opdock.runtime.selection import policy

_OP = "llm.fused_linear_log_probs"
_IGNORED = -1  # among a shard's targets, where the caller's `ignore_index` could be one of its classes


def _problem(tensors: Mapping[str, Any]) -> str:
    from torch.distributed.tensor import Shard

    weight, expected = tensors["weight"], "Shard(0) on one mesh dimension, and Replicate() on any other"
    if not is_dtensor(weight):
        return f"`weight` is a plain tensor beside a DTensor; expected a DTensor with {expected}"
    if [placement for placement in weight.placements if not placement.is_replicate()] != [Shard(0)]:
        return f"`weight` is a DTensor with {shown(weight)}; expected {expected}"
    if weight.device_mesh.get_coordinate() is None:
        return "`weight` is a DTensor of other ranks; expected one whose device mesh has this rank"
    for name, tensor in tensors.items():
        found = f"a DTensor with {shown(tensor)}" if is_dtensor(tensor) else "a plain tensor"
        if is_dtensor(tensor) and tensor.device_mesh != weight.device_mesh:
            return f"`{name}` is {found}; expected one on the device mesh of `weight`"
        if name in ("weight", "bias"):
            if not is_dtensor(tensor) or tensor.placements != weight.placements:
                return f"`{name}` is {found}; expected a DTensor with {shown(weight)}, as `weight` has"
        elif is_dtensor(tensor) and not all(placement.is_replicate() for placement in tensor.placements):
            return f"`{name}` is {found}; expected Replicate() on each mesh dimension, or a plain tensor"
    return ""


@dataclass(frozen=True)
class _Shards:
    """The ranks that share a vocabulary. As in torch.chunk, the last shards may be short or empty."""

    mesh: Any
    dim: int
    classes: int

    @property
    def rank(self) -> int:
        return int(self.mesh.get_coordinate()[self.dim])

    @property
    def size(self) -> int:
        each: int = -(-self.classes // self.mesh.size(self.dim))
        return each

    def whole(self, local: Tensor, placement: Any) -> Tensor:
        """Gathers or sums the ranks' tensors."""
        from torch.distributed.tensor import DTensor, Replicate

        placements = [placement if dim == self.dim else Replicate() for dim in range(self.mesh.ndim)]
        return DTensor.from_local(local, self.mesh, placements, run_check=False).full_tensor().clone()  # which waits


def _summary(log_probs: Tensor, is_top1: Tensor, stats: Tensor, transform: Transform) -> Tensor:
    """A shard's [rows, 5] for `log_prob_terms.merged`."""
    top, log_total, gap, _ = stats.unbind(1)
    summary = torch.stack([top, log_total, gap, log_probs + log_total, is_top1.to(top.dtype)], 1)
    if transform.softcap is None:  # a bias may mask a whole shard
        return torch.where(top[:, None] == -torch.inf, _massless(top), summary)
    return summary


def _massless(like: Tensor) -> Tensor:
    never, zero = torch.full_like(like, -torch.inf), torch.zeros_like(like)
    return torch.stack([never, never, zero, never, zero], 1)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        kept: Tensor,
        shards: _Shards,
        transform: Transform,
        needs_grad: tuple[str, ...],
    ) -> tuple[Tensor, Tensor, Tensor]:
        from torch.distributed.tensor import Shard

        owner = target.clamp(0, shards.classes - 1) // shards.size
        is_own = owner == shards.rank
        # Where the target is in another shard, class 0 stands in for it.
        local = torch.where(kept, torch.where(is_own, target - shards.rank * shards.size, 0), _IGNORED)
        ctx.options = transform.temperature, transform.logit_scale, transform.softcap, _IGNORED
        ctx.policy, ctx.shards, ctx.needs_grad = policy.ambient.policy, shards, needs_grad
        if weight.shape[0] == 0:
            summary = _massless(x.new_empty(x.shape[0], dtype=working_dtype(x.dtype)))
        else:  # only a call that trains has statistics
            found = traced.forward(_OP, ctx.policy, needs_grad or ("x",), x, weight, local, bias, *ctx.options)
            summary = _summary(found[0], found[2], found[3], transform)
        *outputs, stats = log_prob_terms.merged(shards.whole(summary[None], Shard(0)), owner, transform)
        stats = torch.cat([stats[:, :3], torch.where(is_own[:, None], stats[:, 3:], -stats[:, 3:])], 1)
        ctx.save_for_backward(x, weight, local, bias, torch.where(kept[:, None], stats, 0))
        is_top1 = outputs[2] & kept
        ctx.mark_non_differentiable(is_top1)
        return torch.where(kept, outputs[0], 0), torch.where(kept, outputs[1], 0), is_top1

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        from torch.distributed.tensor import Partial

        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError("`create_graph` cannot go with a `weight` that is sharded over the vocabulary")
        x, weight, target, bias, stats = ctx.saved_tensors
        if weight.shape[0] == 0:
            found = [None if tensor is None else torch.zeros_like(tensor) for tensor in (x, weight, bias)]
        else:
            inputs, grads = (x, weight, target, bias), (grad_log_probs, grad_entropy, None)
            found = traced.backward(_OP, ctx.policy, ctx.needs_grad, inputs, (*grads, *inputs, stats), ctx.options)
        of_x, of_weight, of_bias = (
            gradient if name in ctx.needs_grad else None
            for name, gradient in zip(("x", "weight", "bias"), found, strict=True)
        )
        return None if of_x is None else ctx.shards.whole(of_x, Partial()), of_weight, of_bias, *[None] * 5


def _log_probs(local: Mapping[str, Any], shards: _Shards) -> tuple[Tensor, ...]:
    transform = Transform(local.get("temperature", 1.0), local["logit_scale"], local["softcap"])
    target, names = local["target"].long(), ("x", "weight", "bias") if torch.is_grad_enabled() else ()
    needs_grad = tuple(name for name in names if local[name] is not None and local[name].requires_grad)
    tensors = local["x"], local["weight"], local["bias"], target, target != local["ignore_index"]
    results: tuple[Tensor, ...] = _LogProbs.apply(*tensors, shards, transform, needs_grad)
    return results


def _cross_entropy(local: Mapping[str, Any], shards: _Shards) -> tuple[Tensor, ...]:
    for name in ("label_smoothing", "z_loss"):
        if local[name]:
            expected = "0 with a `weight` that is sharded over the vocabulary"
            raise ValueError(f"llm.fused_linear_cross_entropy: `{name}` is {local[name]}; expected {expected}")
    loss_terms.refuse_gradient(local["class_weight"])
    objective = loss_terms.Objective.of(local["target"], local["class_weight"], shards.classes, local["x"].dtype, local)
    losses = torch.where(objective.kept[:, 0], -objective.hard[:, 0] * _log_probs(local, shards)[0], 0)
    return (loss_terms.reduced(losses, local["reduction"]),)


def _sharding(compute: Callable[[Mapping[str, Any], _Shards], tuple[Tensor, ...]]) -> CollectiveSharding:
    def run(spec: OpSpec, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        from torch.distributed.tensor import DTensor

        x, weight = arguments["x"], arguments["weight"]
        dim = [placement.is_shard() for placement in weight.placements].index(True)
        shards = _Shards(weight.device_mesh, dim, weight.shape[0])
        local = {name: value.to_local() if is_dtensor(value) else value for name, value in arguments.items()}
        held, due = local["weight"].shape[0], max(min(shards.size, shards.classes - shards.rank * shards.size), 0)
        if held != due:
            raise ValueError(f"{spec.name}: `weight` has {held} rows on this rank; expected {due}, as Shard(0) gives")
        local["target"] = index_checks.on_any_path(spec, {**local, "weight": weight, "bias": arguments["bias"]})[
            "target"
        ]
        outputs = compute(local, shards)
        if not is_dtensor(x):
            return outputs
        return tuple(DTensor.from_local(output, x.device_mesh, x.placements, run_check=False) for output in outputs)

    return CollectiveSharding(_problem, run)


LOG_PROBS, CROSS_ENTROPY = _sharding(_log_probs), _sharding(_cross_entropy)
