"""gat_attention, gatv2_attention and dot_attention: their tiles, plans and launches. The kernels serve all three."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Launch, Profile, ceil_div, common_factor, power_of_two
from opdock.simt.common.rows import packed
from opdock.simt.graph.attention_kernels import SUMMARY, at_destinations, at_sources, attend
from opdock.simt.graph.attention_states import merge_bundles, state_size
from opdock.simt.graph.formulas import MOST, Operand, Sizes, Term
from opdock.simt.graph.node_kernels import BUNDLE
from opdock.simt.graph.steps import AtEdges
from opdock.simt.graph.tiling import MANY_EDGES, VECTOR


class Tuning(NamedTuple):
    """Timed on an H200, for 4 heads of 64 in fp32. benchmarks/tune_attention.py sweeps them."""

    chunk: int = 64  # edges; a graph with very many has four times as many in a chunk
    columns: int = 8  # of one head in each thread, if the head is wide enough
    loaded: int = 128  # bytes of gathered rows that a thread loads before it needs the first
    slab: int = 1024  # bytes of a node's row that one program takes, if its heads are narrower
    rounds: int = 8  # nodes whose shares of GATv2's `att` gradient one lane adds up


TUNING = {  # by op and kernel
    "graph.gat_attention": {
        "attend": Tuning(columns=16, loaded=256),
        "at_destinations": Tuning(loaded=64),
        "at_sources": Tuning(loaded=64),
    },
    "graph.gatv2_attention": {"attend": Tuning(loaded=64), "at_destinations": Tuning(), "at_sources": Tuning()},
    "graph.dot_attention": dict.fromkeys(("attend", "at_destinations", "at_sources"), Tuning(64, 4, 64, 512)),
}
_MOST_PER_THREAD = 16  # elements of one head; a wider head takes more warps
_DEEPEST = 4  # edges at a time; a node's last step is partly idle
_LEAST_PART = 64  # bytes that neighbouring threads read together
_WIDEST = 4096  # a head stays in registers
_RESIDENT = 32  # programs that a core holds


class _Roles(NamedTuple):
    """What an op has for each of the kernels' operands."""

    src: Any
    dst: Any
    edge: Any
    att: Any = None
    value: Any = None
    edge_value: Any = None


_NAMES = {
    "graph.gat_attention": _Roles("src_score", "dst_score", "edge_score", value="value"),
    "graph.gatv2_attention": _Roles("src", "dst", "edge", att="att"),
    "graph.dot_attention": _Roles("key", "query", "edge_key", value="value", edge_value="edge_value"),
}


@dataclass(frozen=True)
class Walk:
    """One kernel over one grouping."""

    nodes: Launch
    chunks: Launch | None
    bundles: Launch | None
    states: int = field(repr=False)  # elements
    lanes: int = field(repr=False)  # of `nodes`, for each head

    def __call__(self, table: Tensor, offsets: Tensor, *tensors: Tensor | None) -> None:
        graph = table.contiguous(), offsets.contiguous(), table.new_empty(self.states, dtype=torch.float32)
        if self.chunks:
            self.chunks(*graph, *tensors)
        if self.bundles:
            self.bundles(*graph)
        self.nodes(*graph, *tensors)


@dataclass(frozen=True)
class Plan:
    attend: Walk
    weights: AtEdges | None
    at_destinations: Walk | None
    at_sources: Walk | None
    out: TensorMeta = field(repr=False)
    gradients: tuple[TensorMeta | None, ...] = field(repr=False)  # by role


def _tile(
    heads: int, widths: tuple[int, int], itemsize: int, tables: int, tuning: Tuning, profile: Profile
) -> tuple[Any, int, int]:
    """Its constants, its depth and its warps. As for spmm it is one warp if it can be, so a long row holds up few."""
    width = power_of_two(max(widths))
    vector = common_factor(VECTOR // itemsize, *[width for width in widths if width > 1] or [1])
    parts = max(min(tuning.columns // vector, width * itemsize // _LEAST_PART), 1)
    lanes, warps = max(profile.warp_size * vector * parts // width, 1), profile.warps(width, _MOST_PER_THREAD)
    together = min(power_of_two(heads), max(tuning.slab // (width * itemsize), 1), lanes)
    held = lanes * width * 4 * tables // (warps * profile.warp_size)  # bytes in each thread, in fp32
    depth = min(power_of_two(tuning.loaded // held + 1) // 2, _DEEPEST)
    return {"ROWS": lanes // together, "HEADS": together, "PARTS": parts, "BLOCK": width // parts}, max(depth, 1), warps


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    names, (out, weights), is_dot = _NAMES[call.op], call.outputs, call.op == "graph.dot_attention"
    metas = _Roles(*[call[name] if name else None for name in names])
    sizes, (_, heads, value_width) = Sizes(call["num_src"], out.shape[0], call["by_dst"].shape[1]), out.shape
    width = metas.src.shape[2] if metas.src.ndim == 3 else 1
    if max(width, value_width) > _WIDEST:
        return Refusal(f"it takes heads that are at most {_WIDEST} wide")
    if max(*sizes, heads * max(width, value_width, SUMMARY.value), max(sizes.u, sizes.v) * heads) > MOST:
        return Refusal(f"it takes at most {MOST} edges, features, or heads of nodes")
    option = call["scale"] if is_dot else call["negative_slope"]
    scalars = (
        float(width**-0.5 if option is None else option),
        1 / (1 - call["dropout"]) if call["dropout"] < 1 else 0.0,
    )
    by_edge = any(meta is not None for meta in (metas.edge, metas.edge_value, call["keep"], weights))
    constants = {"DOT": is_dot, "H": heads, "D": width, "DV": value_width, "BY_EDGE": by_edge}
    needed = _Roles(*[name in call.needs_grad for name in names])

    def walk(kernel: Any, owners: int, others: int, a: int, b: int) -> Walk:
        """`a` and `b` are the widths of a state's rows."""
        tuning = TUNING[call.op][kernel.fn.__name__]
        tables = 1 + (is_dot or (kernel is at_sources and width > 1))
        tables += sum(meta is not None and meta.ndim == 3 for meta in (metas.edge, metas.edge_value))
        tile, depth, warps = _tile(heads, (width, value_width), out.dtype.itemsize, tables, tuning, profile)
        chunk = tuning.chunk if sizes.e <= MANY_EDGES else 4 * tuning.chunk
        chunks, bundles, state = sizes.e // chunk, sizes.e // (chunk * BUNDLE.value), {"A": a, "B": b, "CHUNK": chunk}
        rounds, own = 1, scalars
        if kernel is at_sources:
            if needed.att:
                rounds = min(max(owners // (tile["ROWS"] * profile.cores * _RESIDENT), 1), tuning.rounds)
            own = (*scalars, rounds)  # type: ignore[assignment]

        def launch(kernel: Any, rows: int, rest: tuple[float, ...], constants: dict[str, Any]) -> Launch:
            tiles = ceil_div(rows, tile["ROWS"])
            grid = tiles * ceil_div(heads, tile["HEADS"]), 1, 1
            return profile.launch(kernel, grid, (tiles, sizes.e, owners, others, *rest), constants, warps)

        def over(rows: int, of_chunks: bool) -> Launch:
            return launch(kernel, rows, own, {**constants, **state, "CHUNKS": of_chunks, **tile, "DEPTH": depth})

        merging = {"SOFTMAX": kernel is attend, "H": heads, **state, **tile}
        return Walk(
            over(ceil_div(owners, rounds), False),
            over(chunks, True) if chunks else None,
            launch(merge_bundles, bundles, (), merging) if bundles else None,
            max(chunks + bundles, 1) * heads * state_size(a, b),
            ceil_div(ceil_div(owners, rounds), tile["ROWS"]) * tile["ROWS"],
        )

    normalise = inward = outward = None
    if weights:
        on_edges, on_nodes = Operand("e", 1, heads, 4), Operand("v", 1, heads, 4)
        term = Term("exp(a-b)/g", "copy_lhs", 1, heads, on_edges, on_nodes, on_nodes)
        normalise = AtEdges.plan(term, on_edges, sizes, weights, profile, by_destination=True)
    if call.needs_grad:
        inward = walk(at_destinations, sizes.v, sizes.u, width * needed.dst, width * needed.dst)
    if call.needs_grad - {names.dst}:
        a, b = (needed.value, needed.src) if metas.att is None else (needed.src, needed.att)
        outward = walk(at_sources, sizes.u, sizes.v, value_width * a, width * b)
    gradients = tuple(meta.dense() if is_needed else None for meta, is_needed in zip(metas, needed, strict=True))
    return Plan(walk(attend, sizes.v, sizes.u, value_width, 0), normalise, inward, outward, out, gradients)


def _forward(plan: Plan, roles: _Roles, keep: Any, by_dst: Tensor, dst_offsets: Tensor) -> tuple[Tensor | None, ...]:
    def floats(*shape: int) -> Tensor:
        return by_dst.new_empty(shape, dtype=torch.float32)

    out, (nodes, heads, _) = by_dst.new_empty(plan.out.shape, dtype=plan.out.dtype), plan.out.shape
    stats = floats(nodes, heads, 2) if plan.at_destinations else None
    parts: Any = (None,) * 3
    if plan.weights:
        parts = floats(by_dst.shape[1], heads), floats(nodes, heads), floats(nodes, heads)
    plan.attend(by_dst, dst_offsets, *packed(*roles, keep), out, stats, *parts)
    return out, plan.weights(by_dst, None, *parts) if plan.weights else None, stats


def _backward(plan: Plan, roles: _Roles, grad_out: Tensor, grad_weights: Any, keep: Any, *saved: Tensor) -> _Roles:
    assert plan.at_destinations
    by_dst, dst_offsets, by_src, src_offsets, stats = saved
    grads = _Roles(*[meta and grad_out.new_empty(meta.shape, dtype=meta.dtype) for meta in plan.gradients])
    summaries = stats.new_empty(*stats.shape[:2], SUMMARY.value)
    given = *packed(*roles, keep, grad_out, grad_weights), summaries
    plan.at_destinations(by_dst, dst_offsets, *given, stats.contiguous(), grads.dst)
    if plan.at_sources:
        shares = None if grads.att is None else stats.new_empty(plan.at_sources.lanes, *grads.att.shape)
        plan.at_sources(by_src, src_offsets, *given, grads.src, grads.edge, shares, grads.value, grads.edge_value)
        if shares is not None:
            grads.att.copy_(shares.sum(0))
    return grads


def gat_attention(
    plan: Plan, value: Tensor, src_score: Tensor, dst_score: Tensor, edge_score: Tensor | None, keep: Tensor | None,
    by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor | None, src_offsets: Tensor | None, num_src: int,
    negative_slope: float, dropout: float, return_weights: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return _forward(plan, _Roles(src_score, dst_score, edge_score, value=value), keep, by_dst, dst_offsets)


def gat_attention_backward(
    plan: Plan, grad_out: Tensor, grad_weights: Tensor | None,
    value: Tensor, src_score: Tensor, dst_score: Tensor, edge_score: Tensor | None, keep: Tensor | None,
    by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor, src_offsets: Tensor, stats: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    roles = _Roles(src_score, dst_score, edge_score, value=value)
    grads = _backward(plan, roles, grad_out, grad_weights, keep, by_dst, dst_offsets, by_src, src_offsets, stats)
    return grads.value, grads.src, grads.dst, grads.edge


def gatv2_attention(
    plan: Plan, src: Tensor, dst: Tensor, att: Tensor, edge: Tensor | None, keep: Tensor | None,
    by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor | None, src_offsets: Tensor | None, num_src: int,
    negative_slope: float, dropout: float, return_weights: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return _forward(plan, _Roles(src, dst, edge, att), keep, by_dst, dst_offsets)


def gatv2_attention_backward(
    plan: Plan, grad_out: Tensor, grad_weights: Tensor | None,
    src: Tensor, dst: Tensor, att: Tensor, edge: Tensor | None, keep: Tensor | None,
    by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor, src_offsets: Tensor, stats: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    roles = _Roles(src, dst, edge, att)
    grads = _backward(plan, roles, grad_out, grad_weights, keep, by_dst, dst_offsets, by_src, src_offsets, stats)
    return grads.src, grads.dst, grads.att, grads.edge


def dot_attention(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, edge_key: Tensor | None, edge_value: Tensor | None,
    keep: Tensor | None, by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor | None, src_offsets: Tensor | None,
    num_src: int, scale: float | None, dropout: float, return_weights: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return _forward(plan, _Roles(key, query, edge_key, None, value, edge_value), keep, by_dst, dst_offsets)


def dot_attention_backward(
    plan: Plan, grad_out: Tensor, grad_weights: Tensor | None,
    query: Tensor, key: Tensor, value: Tensor, edge_key: Tensor | None, edge_value: Tensor | None, keep: Tensor | None,
    by_dst: Tensor, dst_offsets: Tensor, by_src: Tensor, src_offsets: Tensor, stats: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    roles = _Roles(key, query, edge_key, None, value, edge_value)
    grads = _backward(plan, roles, grad_out, grad_weights, keep, by_dst, dst_offsets, by_src, src_offsets, stats)
    return grads.dst, grads.src, grads.value, grads.edge, grads.edge_value
