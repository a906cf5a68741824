"""experts: the products read tokens through the routing and apply the gate as they finish, at no extra pass.

Forward is route, gate product, down product, combine. Backward keeps only the first product: a router weight's
gradient is `(grad_out @ down) @ gated`, and the weight goes into `gated` for the gradient of `down`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.common.rows import packed
from opdock.simt.moe.gates import Gate
from opdock.simt.moe.gather_scatter import plan_combine
from opdock.simt.moe.groups import Tiler, plan_clearing, plan_sums, plan_tiler
from opdock.simt.moe.products import MOST_ROWS, OuterProduct, Products, RowProduct, transposed
from opdock.simt.moe.route import Router, plan_router

_Step = Callable[..., None]


@triton.jit(do_not_specialize=["count"])
def router_gradients(
    DOTS: tl.tensor, MAP: tl.tensor, GRAD: tl.tensor, IDS: tl.tensor, BIAS: tl.tensor, OUT: tl.tensor, count: tl.tensor,
    PARTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each assignment, the sum of its parts in DOTS, plus its token's gradient times its expert's bias."""
    assignment = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.load(MAP + assignment, assignment < count, -1)
    parts = tl.zeros((AT_ONCE, ROWS), tl.float32)
    for first_part in range(0, PARTS, AT_ONCE):
        part = first_part + tl.arange(0, AT_ONCE).to(tl.int64)[:, None]
        parts += tl.load(DOTS + part * count + row[None, :], (part < PARTS) & (row[None, :] >= 0), 0)
    total = tl.sum(parts, 0)
    if BIAS is not None:
        expert = tl.load(IDS + assignment, row >= 0, 0).to(tl.int64)[:, None]
        terms = tl.zeros((ROWS, BLOCK), tl.float32)
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            mask = (row[:, None] >= 0) & (column < WIDTH)
            grad = tl.load(GRAD + assignment[:, None] // TOP_K * WIDTH + column, mask, 0).to(tl.float32)
            terms += grad * tl.load(BIAS + expert * WIDTH + column, mask, 0).to(tl.float32)
        total += tl.sum(terms, 1)
    tl.store(OUT + assignment, total.to(OUT.dtype.element_ty), assignment < count)


@dataclass(frozen=True)
class _Backward:
    through_gate: _Step
    dot_parts: int
    to_tokens: _Step
    combine: Launch  # not forward's: this one gets no weights, and a Launch keeps its Nones
    for_weights: Launch
    for_gate_up: _Step | None
    for_down: _Step | None
    for_gate_up_bias: _Step | None
    for_down_bias: _Step | None


@dataclass(frozen=True)
class ExpertsPlan:
    gate_up: _Step
    down: _Step
    router: Router = field(repr=False)
    tiler: Tiler = field(repr=False)
    clear: Launch | None = field(repr=False)  # for `hidden`, when it is kept
    combine: Launch = field(repr=False)
    gradients: tuple[TensorMeta | None, ...] = field(repr=False)
    backward: _Backward | None = field(repr=False)


def _plan_combine(call: Call, profile: Profile) -> Launch:
    (tokens, width), top_k = call["x"].shape, call["weights"].shape[1]
    return plan_combine((tokens * top_k, width), (width, 1), tokens, top_k, profile)


def _gate(call: Call) -> Gate:
    return Gate(*(call[name] for name in Gate._fields))


def plan(call: Call, profile: Profile, engine: type[Products]) -> ExpertsPlan | Refusal:
    ids, (experts, doubled, _) = call["expert_ids"], call["gate_up"].shape
    rows, top_k = ids.numel, ids.shape[1]
    router = plan_router(ids, experts, profile, with_rows=True)
    if isinstance(router, Refusal):
        return router
    if rows > MOST_ROWS:
        return Refusal(f"{rows} assignments are more than {MOST_ROWS}")
    products = engine(profile, rows, experts, call.dtype.itemsize)
    return ExpertsPlan(
        products.row_product(RowProduct(rows, transposed(call["gate_up"]), top_k, "gate", _gate(call)))[0],
        products.row_product(RowProduct(rows, transposed(call["down"])))[0],
        router,
        plan_tiler(rows, experts, products.tile_rows, profile),
        plan_clearing(rows, doubled, profile) if call.needs_grad else None,
        _plan_combine(call, profile),
        call.gradients,
        _plan_backward(call, profile, products) if call.needs_grad else None,
    )


def _plan_backward(call: Call, profile: Profile, products: Products) -> _Backward:
    rows, top_k, width = call["weights"].numel, call["weights"].shape[1], call["x"].shape[1]
    _, for_gate_up, for_down, _, for_gate_up_bias, for_down_bias = call.gradients
    gate_up = TensorMeta(call["gate_up"].shape, call.dtype, call.backward_strides["gate_up"])
    down = TensorMeta(call["down"].shape, call.dtype, call.backward_strides["down"])
    through_gate, parts = products.row_product(RowProduct(rows, down, top_k, "gate_gradient", _gate(call)))
    block, at_once = 128 if call["down_bias"] is None else 16, min(32, power_of_two(parts))
    constants = {"PARTS": parts, "TOP_K": top_k, "WIDTH": width, "AT_ONCE": at_once, "ROWS": block, "BLOCK": 256}
    return _Backward(
        through_gate,
        parts,
        products.row_product(RowProduct(rows, gate_up))[0],
        _plan_combine(call, profile),
        profile.launch(router_gradients, (ceil_div(rows, block), 1, 1), (rows,), constants, profile.warps(256, 2)),
        products.outer_product(OuterProduct(rows, transposed(for_gate_up), top_k)) if for_gate_up else None,
        products.outer_product(OuterProduct(rows, for_down, top_k)) if for_down else None,
        plan_sums(rows, 0, for_gate_up_bias, profile) if for_gate_up_bias else None,
        plan_sums(rows, top_k, for_down_bias, profile) if for_down_bias else None,
    )


def experts(
    plan: ExpertsPlan, x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor,
    activation: str, gate_up_bias: Tensor | None, down_bias: Tensor | None, interleaved: bool,
    alpha: float, limit: float,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    gate_up_bias, down_bias = packed(gate_up_bias, down_bias)
    indices, _, _, bins, rows = plan.router(expert_ids)
    table, count, (_, width, inner) = plan.tiler(bins), indices.shape[0], down.shape
    gated, hidden = x.new_empty((count, inner)), x.new_empty((count, 2 * inner)) if plan.clear else None
    plan.gate_up(x.contiguous(), gate_up, table, indices, gate_up_bias, gated, hidden, None, None, None)
    y = x.new_empty((count, width))
    plan.down(gated, down, table, None, down_bias, y, None, None, None, None)
    del gated
    out = x.new_empty(x.shape)
    plan.combine(y, rows, weights.contiguous(), out)
    if plan.clear is None:
        return out, None, None, None, None
    plan.clear(table, hidden)
    return out, indices, rows, bins, hidden


def experts_backward(
    plan: ExpertsPlan, grad_out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, indices: Tensor, rows: Tensor, bins: Tensor, hidden: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """In the order that holds the least memory: a weight's gradient comes after the buffers that it does not need."""
    steps, device, (count, doubled) = plan.backward, x.device, hidden.shape
    assert steps
    for_x, for_gate_up, for_down, for_weights, for_gate_up_bias, for_down_bias = plan.gradients
    grad_x = grad_gate_up = grad_down = grad_weights = grad_gate_up_bias = grad_down_bias = None
    grad_out, weights, indices, rows, bins, hidden = packed(grad_out, weights, indices, rows, bins, hidden)

    table = plan.tiler(bins)
    scaled = x.new_empty((count, doubled // 2)) if for_down else None
    grad_hidden = torch.empty_like(hidden) if for_x or for_gate_up or for_gate_up_bias else None
    dots = x.new_empty((steps.dot_parts, count), dtype=torch.float32) if for_weights else None
    steps.through_gate(grad_out, down, table, indices, None, scaled, hidden, weights, grad_hidden, dots)
    if for_x:
        per_row, grad_x = x.new_empty((count, x.shape[1])), x.new_empty(x.shape)
        steps.to_tokens(grad_hidden, gate_up, table, None, None, per_row, None, None, None, None)
        steps.combine(per_row, rows, None, grad_x)
        del per_row
    if for_weights:
        grad_weights = torch.empty_like(weights)
        steps.for_weights(dots, rows, grad_out, *packed(expert_ids, down_bias), grad_weights)
    if for_gate_up_bias and steps.for_gate_up_bias:
        steps.for_gate_up_bias(grad_hidden, bins, None, None, grad_gate_up_bias := for_gate_up_bias.empty(device))
    if for_down_bias and steps.for_down_bias:
        steps.for_down_bias(grad_out, bins, indices, weights, grad_down_bias := for_down_bias.empty(device))
    if for_gate_up and steps.for_gate_up:
        steps.for_gate_up(x.contiguous(), grad_hidden, bins, indices, grad_gate_up := for_gate_up.empty(device))
    del grad_hidden
    if for_down and steps.for_down:
        steps.for_down(grad_out, scaled, bins, indices, grad_down := for_down.empty(device))
    return grad_x, grad_gate_up, grad_down, grad_weights, grad_gate_up_bias, grad_down_bias
