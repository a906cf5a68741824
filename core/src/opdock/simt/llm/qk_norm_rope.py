"""The plan and launches of qk_norm_rope, whose kernels are in qk_norm_rope_kernels.py."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.common.partial_sums import plan_sum
from opdock.simt.common.rows import Strides
from opdock.simt.llm.qk_norm_rope_kernels import norm_rope_backward, norm_rope_forward
from opdock.simt.llm.rope import table_strides

_WIDEST = 1024  # features in a head


class Tile(NamedTuple):
    pairs: int  # of features, in one head of each of its tokens
    per_thread: int
    heads: int  # at most
    stages: int
    programs_per_core: int = 0  # in backward


# On an H200, the best of 8 and of 60 tiles for heads of 128: 1.1 and 1.2 times the memory floor.
FORWARD, BACKWARD = Tile(1024, 8, 4, 3), Tile(1024, 8, 8, 4, 3)


@dataclass(frozen=True)
class NormRopePlan:
    launch: Launch
    outputs: tuple[TensorMeta, ...] = field(repr=False)
    backward: Launch | None = field(repr=False)
    gradients: tuple[TensorMeta | None, ...] = field(repr=False)  # of q and k
    totals: tuple[Launch | None, ...] = field(repr=False)  # for the gradients of their weights


def plan(call: Call, profile: Profile) -> NormRopePlan | Refusal:
    batch, heads, tokens, dim = call["q"].shape
    if dim > _WIDEST or call["cos"].shape[-1] == 0:
        return Refusal(f"takes heads of at most {_WIDEST} features, of which some are rotated")
    if batch * tokens * (heads + call["k"].shape[1]) >= 2**30:
        return Refusal("takes fewer than 2^30 heads in all")
    strides = {name: call[name].strides for name in call.args if isinstance(call[name], TensorMeta)}
    launch, _ = _launch(call, profile, norm_rope_forward, FORWARD, strides)
    if not call.needs_grad:
        return NormRopePlan(launch, call.outputs, None, (), ())
    strides = {name: call.backward_strides[name] for name in (*strides, "grad_q_out", "grad_k_out")}
    backward, programs = _launch(call, profile, norm_rope_backward, BACKWARD, strides)
    totals = (meta and plan_sum(count, dim, profile) for meta, count in zip(call.gradients[2:], programs, strict=True))
    return NormRopePlan(launch, call.outputs, backward, call.gradients[:2], tuple(totals))


def _launch(
    call: Call, profile: Profile, kernel: Any, tile: Tile, strides: dict[str, Strides]
) -> tuple[Launch, list[int]]:
    """The launch, and how many of its programs take q and k. A gradient lies in memory as its output does."""
    (batch, q_count, tokens, dim), k_count, half = call["q"].shape, call["k"].shape[1], call["cos"].shape[-1] // 2
    pairs, rest = power_of_two(half), power_of_two(dim - 2 * half)
    width = max(pairs, rest)
    rows, constants, programs = max(1, tile.pairs // width), dict[str, int](), []
    for name, count in (("Q", q_count), ("K", k_count)):
        heads = max(divisor for divisor in range(1, tile.heads + 1) if count % divisor == 0)
        constants |= {f"{name}_COUNT": count, f"{name}_HEADS": heads}
        tiles = ceil_div(batch * tokens, rows) * (count // heads)
        share = max(1, profile.cores * tile.programs_per_core * count // (q_count + k_count))
        programs.append(min(tiles, share) if tile.programs_per_core else tiles)
    constants |= {"ROWS": rows, "DIM": dim, "HALF": half, "PAIRS": pairs, "REST": rest}
    constants |= {"ROUND_FIRST": call["casting"] == "llama", "STAGES": tile.stages}
    scalars = [batch * tokens, tokens, programs[0], call["offset"], call["eps"]]
    scalars += [*table_strides(call, strides["cos"])[:3], *table_strides(call, strides["sin"])[:3]]
    for name, out in zip("qk", call.outputs, strict=True):
        scalars += [*strides[name], *out.strides, *strides[f"{name}_weight"]]
    if tile.programs_per_core:
        scalars += [*strides["grad_q_out"], *strides["grad_k_out"]]
    warps = profile.warps(rows * width, tile.per_thread)
    # A fused multiply-add in the rest's sums gives each lane another last bit, and lanes that share a feature race.
    options = {"enable_fp_fusion": False} if dim > 2 * half else {}
    return profile.launch(kernel, (sum(programs), 1, 1), tuple(scalars), constants, warps, options=options), programs


def qk_norm_rope(
    plan: NormRopePlan, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float,
    offset: float, casting: str, rotary_dim: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    q_meta, k_meta = plan.outputs
    q_out, k_out = q.new_empty_strided(q_meta.shape, q_meta.strides), q.new_empty_strided(k_meta.shape, k_meta.strides)
    plan.launch(q, k, q_weight, k_weight, cos, sin, q_out, k_out)
    return q_out, k_out


def qk_norm_rope_backward(
    plan: NormRopePlan, grad_q_out: Tensor, grad_k_out: Tensor, q: Tensor, k: Tensor, q_weight: Tensor,
    k_weight: Tensor, cos: Tensor, sin: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    assert plan.backward
    found = [q.new_empty_strided(meta.shape, meta.strides) if meta else None for meta in plan.gradients]
    partials = [
        q.new_empty((int(total.scalars[0]), q.shape[-1]), dtype=torch.float32) if total else None
        for total in plan.totals
    ]
    plan.backward(grad_q_out, grad_k_out, q, k, q_weight, k_weight, cos, sin, *found, *partials)
    for total, shares, weight in zip(plan.totals, partials, (q_weight, k_weight), strict=True):
        found.append(weight.new_empty(*weight.shape) if total else None)
        if total:
            total(shares, found[-1])
    return tuple(found)
