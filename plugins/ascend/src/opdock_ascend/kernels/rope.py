"""rope, llama4_rope and qwen2vl_mrope. Each brings its tables to fp32 [batch or 1, tokens, columns] for one kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, TensorMeta
from opdock_ascend.kernels.device.rope import rotate_heads
from opdock_ascend.kernels.launch import MOST, Launch, Tiling, ceil_div
from opdock_ascend.kernels.layouts import as_floats

HALVES = Tiling(rotate_heads, (32, 64, 1024), 96, {"INTERLEAVED": False, "FULL": False})
FULL = Tiling(rotate_heads, (32, 64, 1024), 96, {"INTERLEAVED": False, "FULL": True})
INTERLEAVED = Tiling(rotate_heads, (64, 1024), 192, {"INTERLEAVED": True, "FULL": False})
_ITEMS_PER_CORE = 4  # heads are split into groups until there are this many, so that the cores end together
_Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Side:
    """How q or k is rotated."""

    launch: Launch | None
    groups: int
    out: TensorMeta


@dataclass(frozen=True)
class Plan:
    sides: tuple[_Side, ...]
    pairs: int
    columns: int  # of the tables: one for each pair, or one for each feature
    order: tuple[int, ...]  # the dimensions that the kernel takes for batch, heads, tokens and features
    decodes: bool  # with one token, the batch takes the tokens' place in the tile
    sections: tuple[int, ...]


def plan(call: Call, chip: Chip) -> Plan:
    is_llama4, shape = call.op == "llm.llama4_rope", call["q"].shape
    rotated = call.args.get("rotary_dim")
    pairs = (shape[3] if rotated is None else rotated) // 2
    columns = pairs if is_llama4 or pairs == 0 else call["cos"].shape[-1]
    tiling = INTERLEAVED if is_llama4 or call.args.get("interleaved") else FULL if columns > pairs else HALVES
    head, token = (2, 1) if is_llama4 else (1, 2)
    decodes = shape[token] == 1
    order = (token, head, 0, 3) if decodes else (0, head, token, 3)

    def side(out: TensorMeta) -> _Side:
        if pairs == 0:
            return _Side(None, 1, out)
        batches, heads, tokens, _ = (out.shape[dim] for dim in order)
        block = tiling.block_for(chip, pairs)
        across = batches * ceil_div(pairs, block)
        tiles = across * ceil_div(tokens, tiling.tiles(chip)[block])
        groups = min(heads, ceil_div(_ITEMS_PER_CORE * chip["vector_cores"], tiles))
        return _Side(tiling.launch(chip, tokens, block, across * groups), groups, out)

    sections = tuple(call.args.get("mrope_section", ()))
    return Plan(tuple(map(side, call.outputs)), pairs, columns, order, decodes, sections)


def _strides(x: Tensor) -> tuple[int, ...] | None:
    """Of batch, head and token, if a DMA can follow them."""
    strides = [x.stride(dim) if x.shape[dim] > 1 else x.shape[3] for dim in range(3)]
    return tuple(strides) if x.stride(3) == 1 and strides[2] >= x.shape[3] and max(strides) <= MOST else None


def _rotate(plan: Plan, side: _Side, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    out = side.out.empty(x.device)
    if side.launch is None:
        return out.copy_(x)
    source, target, rotated = x.permute(plan.order), out.permute(plan.order), 2 * plan.pairs
    if _strides(source) is None:
        source = source.contiguous()
    written = target if _strides(target) else target.new_empty(target.shape)
    swap = plan.columns - plan.pairs if sign < 0 else 0  # the transpose swaps the halves of a full-width sine
    tables = cos, sin, cos[0].numel() * (cos.shape[0] > 1), plan.columns, swap
    read_by, written_by = _strides(source) or (), _strides(written) or ()
    side.launch(source, *read_by, written, *written_by, *tables, *source.shape[:3], plan.pairs, side.groups, sign)
    if rotated < x.shape[3]:
        written[..., rotated:].copy_(source[..., rotated:])
    if written is not target:
        target.copy_(written)
    return out


def _rotate_both(plan: Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sign: float) -> _Pair:
    def table(given: Tensor) -> Tensor:
        batch = given.shape[0] if given.ndim > 2 else 1
        rows = given[..., : plan.columns].reshape(batch, given.shape[-2], plan.columns)
        return as_floats(rows.expand(q.shape[0], 1, -1).transpose(0, 1) if plan.decodes else rows)

    cos, sin = table(cos), table(sin)
    return _rotate(plan, plan.sides[0], q, cos, sin, sign), _rotate(plan, plan.sides[1], k, cos, sin, sign)


def rope(
    plan: Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, interleaved: bool
) -> _Pair:
    return _rotate_both(plan, q, k, cos, sin, 1.0)


def rope_backward(plan: Plan, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> _Pair:
    return _rotate_both(plan, grad_q, grad_k, cos, sin, -1.0)


def _turn_by_complex(plan: Plan, q: Tensor, k: Tensor, table: Tensor, sign: float) -> _Pair:
    """torch_npu cannot index or copy a complex tensor, so this only views it."""
    if table.is_conj():
        table, sign = table.conj(), -sign
    cos, sin = (torch.view_as_real(table) if table.is_complex() else table).unbind(-1)
    return _rotate_both(plan, q, k, cos, sin, sign)


def llama4_rope(plan: Plan, q: Tensor, k: Tensor, freqs_cis: Tensor) -> _Pair:
    return _turn_by_complex(plan, q, k, freqs_cis, 1.0)


def llama4_rope_backward(plan: Plan, grad_q: Tensor, grad_k: Tensor, freqs_cis: Tensor) -> _Pair:
    return _turn_by_complex(plan, grad_q, grad_k, freqs_cis, -1.0)


def _mixed(plan: Plan, tables: Tensor) -> Tensor:
    pieces = tables.split(list(plan.sections) * (plan.columns // plan.pairs), -1)
    return torch.cat([piece[index % 3] for index, piece in enumerate(pieces)], -1)


def qwen2vl_mrope(plan: Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: tuple[int, ...]) -> _Pair:
    return _rotate_both(plan, q, k, _mixed(plan, cos), _mixed(plan, sin), 1.0)


def qwen2vl_mrope_backward(plan: Plan, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> _Pair:
    return _rotate_both(plan, grad_q, grad_k, _mixed(plan, cos), _mixed(plan, sin), -1.0)
