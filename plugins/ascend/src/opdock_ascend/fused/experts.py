"""experts: a sort with fp32 keys, `index_select` both ways, and two grouped products. Nothing is read to the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Refusal
from opdock_ascend.composites import histogram_cumsum
from opdock_ascend.fused import grouped_mm
from opdock_ascend.fused.gates import Gate
from opdock_ascend.fused.groups import Groups, refusal

_ELSEWHERE = -1  # in `rows`: the assignment's expert is on another rank


@dataclass(frozen=True)
class Plan:
    gate: Gate
    gradients: grouped_mm.Plan


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    experts, hidden, inner = call["down"].shape
    gate = Gate(call["activation"], call["interleaved"], call["alpha"], call["limit"])
    gradients = grouped_mm.Plan.of(call, gate_up=call.gradients[1], down=call.gradients[2])
    return refusal(experts, call["expert_ids"].numel, hidden, inner, 2 * inner) or Plan(gate, gradients)


def _sorted(table: Tensor, places: Tensor, groups: Groups) -> Tensor:
    """A row of `table` for each sorted position, and zeros past the last bin."""
    return table.index_select(0, places).masked_fill_(groups.spare, 0)


def _combined(buffer: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """Each token's weighted sum, rounded once. `rows` and `weights` are [tokens, top_k]."""
    total = buffer.new_zeros(rows.shape[0], buffer.shape[1], dtype=torch.float32)
    # If an assignment is elsewhere, the buffer's last row is past the last bin, and so is zero.
    elsewhere = rows == _ELSEWHERE
    places = rows.masked_fill(elsewhere, buffer.shape[0] - 1)
    scales = None if weights is None else weights.masked_fill(elsewhere, 0).float()
    for choice in range(rows.shape[1]):  # one at a time, so that no fp32 copy of the whole buffer is made
        term = buffer.index_select(0, places[:, choice])
        total += term if scales is None else term * scales[:, choice, None]
    return total.to(buffer.dtype)


def forward(
    plan: Plan,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    interleaved: bool,
    alpha: float,
    limit: float,
) -> tuple[Tensor, ...]:
    indices, _, _, bins = histogram_cumsum.route(None, expert_ids, gate_up.shape[0])
    count = indices.shape[0]
    groups = Groups.of(bins, count)
    positions = torch.arange(count, dtype=torch.int32, device=x.device).masked_fill_(groups.spare[:, 0], _ELSEWHERE)
    rows = torch.empty_like(positions).scatter_(0, indices.long(), positions)
    hidden = groups.products(x.index_select(0, indices // weights.shape[1]), gate_up.mT, gate_up_bias)
    y = groups.products(plan.gate.value(hidden), down.mT, down_bias)
    return _combined(y, rows.view(weights.shape), weights), indices, rows, bins, hidden


def backward(
    plan: Plan,
    grad_out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    indices: Tensor,
    rows: Tensor,
    bins: Tensor,
    hidden: Tensor,
) -> tuple[Tensor | None, ...]:
    """A router weight's gradient is `<grad_out @ down, gated>`, so the experts' outputs are not needed."""
    wanted, transposed, found = plan.gradients.wanted, plan.gradients.transposed, dict[str, Tensor]()
    groups, tokens, rows = Groups.of(bins, indices.shape[0]), indices // weights.shape[1], rows.view(weights.shape)
    grad_y, scale = _sorted(grad_out, tokens, groups), _sorted(weights.reshape(-1, 1), indices, groups).float()
    hidden = hidden.contiguous()
    gated, unweighted = plan.gate.value(hidden), groups.products(grad_y, down).float()
    if "down" in wanted:
        found["down"] = groups.outer_products(grad_y, (gated * scale).to(x.dtype), transposed="down" in transposed)
    if down_bias is not None and "down_bias" in wanted:
        found["down_bias"] = groups.sums(grad_y * scale).to(down_bias.dtype)
    if "weights" in wanted:
        dots = (unweighted * gated).sum(1)
        if down_bias is not None:
            dots += (grad_y * groups.spread(down_bias.float())).sum(1)
        by_assignment = dots.index_select(0, rows.flatten().clamp(min=0)).view(weights.shape)
        found["weights"] = by_assignment.masked_fill_(rows == _ELSEWHERE, 0).to(weights.dtype)
    if wanted & {"x", "gate_up", "gate_up_bias"}:
        grad_hidden = plan.gate.gradient(unweighted * scale, hidden)
        if "x" in wanted:
            found["x"] = _combined(groups.products(grad_hidden, gate_up), rows, None)
        if "gate_up" in wanted:
            inputs = _sorted(x, tokens, groups)
            found["gate_up"] = groups.outer_products(grad_hidden, inputs, transposed="gate_up" in transposed)
        if gate_up_bias is not None and "gate_up_bias" in wanted:
            found["gate_up_bias"] = groups.sums(grad_hidden).to(gate_up_bias.dtype)
    return tuple(map(found.get, ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias")))
