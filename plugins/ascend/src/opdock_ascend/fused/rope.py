"""rope, on npu_rotary_mul. That reads a table column for each feature, and its limits depend on the order of the axes.

In its terms B is the batch, N the heads, S the tokens and D the head's width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal, TensorMeta

_WIDTH_LIMIT, _BROADCAST_LIMIT = 896, 1000  # each is the first value that is ruled out
_HEADS_PER_TOKEN = 8  # in BNSD, CANN fails with error 561002 if B * N is more than this times S


@dataclass(frozen=True)
class Plan:
    mode: str
    layouts: tuple[str, ...]  # of q and of k in memory: "BSND" or "BNSD"


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    q, cos = call["q"], call["cos"]
    if not getattr(getattr(torch, "npu", None), "is_jit_compile_false", lambda: True)():
        return Refusal("npu_rotary_mul takes only a few shapes with jit_compile=True")
    if call["rotary_dim"] not in (None, q.shape[3]):
        return Refusal("npu_rotary_mul rotates the whole head")
    if q.shape[3] >= _WIDTH_LIMIT:
        return Refusal(f"npu_rotary_mul takes a head_dim below {_WIDTH_LIMIT}, not {q.shape[3]}")
    if cos.dtype != q.dtype:
        return Refusal(f"npu_rotary_mul would round the tables to {q.dtype}")
    if call["interleaved"] and cos.ndim > 2 and cos.shape[0] > 1:
        return Refusal("npu_rotary_mul takes one table for the whole batch when it interleaves")
    tensors = q, call["k"]
    chosen = Plan("interleave" if call["interleaved"] else "half", tuple(map(_layout, tensors)))
    reasons = (_beyond_limits(x, layout, chosen.mode, chip) for x, layout in zip(tensors, chosen.layouts, strict=True))
    return next((Refusal(f"npu_rotary_mul {reason}") for reason in reasons if reason), chosen)


def _layout(x: TensorMeta) -> str:
    """With one head or one token the two are the same memory, and BSND has fewer limits."""
    return "BSND" if 1 in x.shape[1:3] or x.strides[1] < x.strides[2] else "BNSD"


def _beyond_limits(x: TensorMeta, layout: str, mode: str, chip: Chip) -> str | None:
    batch, heads, tokens, width = x.shape
    if (batch * heads if mode == "interleave" else max(batch, heads)) >= _BROADCAST_LIMIT:
        what = "batch * heads" if mode == "interleave" else "a batch and heads"
        return f"takes {what} below {_BROADCAST_LIMIT}, not {batch} and {heads}"
    if layout == "BNSD" and width // 2 * x.dtype.itemsize % chip["alignment"]:
        return f"needs half of a head to be a multiple of {chip['alignment']} bytes in BNSD"
    if layout == "BNSD" and batch * heads > _HEADS_PER_TOKEN * tokens:
        return f"needs batch * heads to be at most {_HEADS_PER_TOKEN} * tokens in BNSD"
    return None


def _per_feature(plan: Plan, table: Tensor, width: int) -> Tensor:
    """[B or 1, S, D]. A half-width table gives each pair's column to both of its features."""
    if table.shape[-1] < width:
        table = torch.stack([table, table], -2 if plan.mode == "half" else -1).flatten(-2)
    return table.reshape(-1, table.shape[-2], width).contiguous()


def _rotate(plan: Plan, x: Tensor, layout: str, cos: Tensor, sin: Tensor) -> Tensor:
    heads = layout.index("N")
    tables = cos.unsqueeze(heads), sin.unsqueeze(heads)
    out: Tensor = torch.ops.npu.npu_rotary_mul(x.transpose(1, heads).contiguous(), *tables, plan.mode)
    return out.transpose(1, heads)


def _rotate_both(plan: Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    tables = [_per_feature(plan, table, q.shape[3]) for table in (cos, sin)]
    return tuple(_rotate(plan, x, layout, *tables) for x, layout in zip((q, k), plan.layouts, strict=True))


def forward(
    plan: Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, interleaved: bool
) -> tuple[Tensor, ...]:
    return _rotate_both(plan, q, k, cos, sin)


def backward(plan: Plan, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The transpose. npu_rotary_mul_backward would need the inputs, for gradients of the tables."""
    if sin.shape[-1] == grad_q.shape[3]:
        sin = torch.cat(sin.chunk(2, -1)[::-1], -1)
    return _rotate_both(plan, grad_q, grad_k, cos, -sin)
