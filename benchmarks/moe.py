"""The mixture-of-experts workloads, in bf16. MegaBlocks is a peer if MEGABLOCKS_SOURCE names its unpacked sdist."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import opdock
from benchmarks.harness import Workload
from benchmarks.llm import random
from benchmarks.peers import load, optional
from opdock.ops import moe

_BYTES = torch.bfloat16.itemsize


class Shape(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int


FINE, COARSE = Shape(16384, 2048, 768, 128, 8), Shape(8192, 4096, 14336, 8, 2)
_NARROW = Shape(24576, 1536, 256, 128, 8)


def choices(tokens: int, top_k: int, experts: int, *, skewed: bool = False) -> Tensor:
    """Each token's distinct choices. When skewed, expert e is chosen in proportion to 1 / (e + 1)."""
    odds = torch.arange(1.0, experts + 1, device="cuda") ** -float(skewed)
    return torch.multinomial(odds.expand(tokens, experts), top_k, generator=torch.Generator("cuda").manual_seed(0))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def _looped_mm(x: Tensor, weight: Tensor, bins: Tensor) -> Tensor:
    groups = x.tensor_split(bins[:-1].tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(groups, weight.unbind(), strict=True)])


def _layer(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def layer(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        (tokens, top_k), experts = expert_ids.shape, down.shape[0]
        ids, order = expert_ids.view(-1).int().sort()
        bins = torch.histc(ids, experts, 0, experts).cumsum(0, dtype=torch.int32)
        gate, up = product(x[order // top_k], gate_up.mT, bins).chunk(2, dim=-1)
        y = product(F.silu(gate) * up, down.mT, bins)
        return (y[_inverse(order)].view(tokens, top_k, -1) * weights[..., None]).sum(1)

    return layer


def _for_sonicmoe(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor) -> list[Tensor]:
    """Its default layout, in which the gate's rows alternate with up's, and the routing as three lists."""
    interleaved = gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    tokens = torch.arange(x.shape[0], dtype=torch.int32, device=x.device).repeat_interleave(expert_ids.shape[1])
    routing = weights.float().flatten(), tokens, expert_ids.int().flatten()
    return [x, *routing, interleaved.permute(1, 2, 0), down.permute(1, 2, 0)]


def _sonicmoe(function: Callable[..., Any], *inputs: Tensor) -> Any:
    *routed, gate_up, down = inputs
    stream, swiglu = torch.cuda.current_stream().cuda_stream, load("sonicmoe.enums:ActivationType.SWIGLU")
    return function(*routed, gate_up, None, down, None, down.shape[2], stream, swiglu)[0]


def _for_liger(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor) -> list[Tensor]:
    return [x, gate_up, down, expert_ids.int(), weights]


def _experts(
    name: str, shape: Shape, target: float | None = None, *, skewed: bool = False, train: bool = True
) -> Workload:
    tokens, hidden, inner, experts, top_k = shape

    def inputs() -> list[Tensor]:
        x, weights = random(tokens, hidden), random(tokens, top_k).softmax(-1)
        gate_up, down = random(experts, 2 * inner, hidden) / hidden**0.5, random(experts, hidden, inner) / inner**0.5
        tensors = x, gate_up, down, choices(tokens, top_k, experts, skewed=skewed), weights
        return [tensor.requires_grad_(train and tensor.is_floating_point()) for tensor in tensors]

    matrix = 3 * hidden * inner
    used = choices(tokens, top_k, experts, skewed=skewed).unique().numel()
    peers = {"aten": _layer(torch._grouped_mm), "compile": _compiled(_layer(torch._grouped_mm))}
    if target and shape != COARSE:  # each tunes itself for a minute or more on every new shape
        peers |= optional("sonicmoe", "sonicmoe:moe_general_routing_inputs", _sonicmoe)
        peers |= optional("liger", "liger_kernel.ops.fused_moe:LigerFusedMoEFunction.apply")
    return Workload(
        f"experts {name}" + ", forward" * (not train),
        inputs,
        moe.experts,
        _layer(_looped_mm),
        peers,
        least_bytes=(2 * used + experts if train else used) * matrix * _BYTES,
        target=target,
        flops=(6 if train else 2) * tokens * top_k * matrix,
        eager_only=("liger",),
        other_targets={"compile": 1.15, "aten": 1.6} if target and shape == FINE else {},
        conversions={"sonicmoe": _for_sonicmoe, "liger": _for_liger},
    )


def _grouped_mm(shape: Shape) -> Workload:
    rows, depth, width = shape.tokens * shape.top_k, shape.hidden, 2 * shape.inner

    def inputs() -> list[Tensor]:
        bins = moe.route(choices(shape.tokens, shape.top_k, shape.experts), shape.experts).bins
        return [random(rows, depth).requires_grad_(), random(shape.experts, depth, width).requires_grad_(), bins]

    name, peers = f"grouped_mm {rows}x{depth}x{width}", {"aten": torch._grouped_mm}
    return Workload(name, inputs, moe.grouped_mm, _looped_mm, peers, 0, flops=6 * rows * depth * width)


@functools.cache
def _megablocks() -> Any:
    """Its Triton kernels, which need nothing else of it, or None."""
    if not (source := os.environ.get("MEGABLOCKS_SOURCE")):
        return None
    spec: Any = importlib.util.spec_from_file_location(
        "megablocks_kernels", Path(source, "megablocks/backend/kernels.py")
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _routed(rows: int, shape: Shape, skewed: bool) -> list[Tensor]:
    ids = choices(shape.tokens, shape.top_k, shape.experts, skewed=skewed)
    indices, bin_ids, _, bins = moe.route(ids, shape.experts)
    return [random(rows, shape.hidden), indices, bin_ids, bins]


def _gather(name: str, shape: Shape, target: float | None = None, *, skewed: bool = False) -> Workload:
    top_k = shape.top_k

    def plain(x: Tensor, indices: Tensor, *routing: Tensor) -> Tensor:
        return x[indices // top_k]

    peers: dict[str, Callable[..., Any]] = {"aten": plain, "compile": _compiled(plain)}
    if kernels := _megablocks():
        peers["megablocks"] = lambda x, indices, bin_ids, bins: kernels.gather(x, indices, bin_ids, None, bins, top_k)
    inputs, least = partial(_routed, shape.tokens, shape, skewed), shape.tokens * (1 + top_k) * shape.hidden * _BYTES
    return Workload(f"gather {name}, forward", inputs, partial(moe.gather, top_k=top_k), plain, peers, least, target)


def _scatter(name: str, shape: Shape, target: float | None = None, *, skewed: bool = False) -> Workload:
    tokens, top_k = shape.tokens, shape.top_k

    def inputs() -> list[Tensor]:
        y, indices, bin_ids, bins = _routed(tokens * top_k, shape, skewed)
        return [y, indices, bin_ids, random(tokens * top_k), bins]

    def plain(y: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor, bins: Tensor) -> Tensor:
        return (y[_inverse(indices.long())] * weights[:, None]).view(tokens, top_k, -1).sum(1)

    peers = {"aten": plain, "compile": _compiled(plain)}
    if kernels := _megablocks():
        peers["megablocks"] = partial(kernels.scatter, top_k=top_k)
    least = tokens * (1 + top_k) * shape.hidden * _BYTES
    return Workload(f"scatter {name}, forward", inputs, partial(moe.scatter, top_k=top_k), plain, peers, least, target)


def _beside_megablocks(name: str, shape: Shape) -> Workload:
    """A padded or binned op. Bins are padded to 128 rows, and the capacity is an average expert's rows."""
    (tokens, hidden, _, experts, top_k), capacity = shape, shape.tokens * shape.top_k // shape.experts
    options = (capacity, top_k) if name == "binned_gather" else (top_k,)

    def inputs() -> list[Tensor]:
        x, indices, bin_ids, bins = _routed(tokens, shape, skewed=False)
        weights = random(tokens * top_k)
        if name == "padded_scatter":
            padded_bins = moe.round_up(moe.histogram(bin_ids, experts), 128).cumsum(0, dtype=torch.int32)
            return [random(int(padded_bins[-1]), hidden), indices, bin_ids, weights, bins, padded_bins]
        return (
            [x, indices, bins]
            if name == "binned_gather"
            else [random(experts, capacity, hidden), indices, weights, bins]
        )

    def ours(*tensors: Tensor) -> Any:
        return getattr(moe, name)(*tensors, *options)

    def exact(*tensors: Tensor) -> Any:
        with opdock.use("reference"):
            return ours(*tensors)

    def theirs(x: Tensor, indices: Tensor, *rest: Tensor) -> Any:
        no_weights = [None] * (name == "binned_gather")
        return getattr(_megablocks(), name)(x, indices, *no_weights, *rest, *options)

    least = tokens * (1 + top_k) * hidden * _BYTES
    return Workload(f"{name} fine, forward", inputs, ours, exact, {"megablocks": theirs}, least)


def permutations() -> Iterator[Workload]:
    for permutation, target in ((_gather, 1.4), (_scatter, 2.3)):
        yield permutation("fine", FINE, target)
        yield permutation("fine, skewed", FINE, skewed=True)
        yield permutation("fine, 16 tokens", FINE._replace(tokens=16))
    if _megablocks():
        yield from (_beside_megablocks(name, FINE) for name in ("padded_scatter", "binned_gather", "binned_scatter"))


def workloads() -> Iterator[Workload]:
    yield from (_experts("fine", FINE, 1.0), _experts("narrow", _NARROW, 1.0))


def more_workloads() -> Iterator[Workload]:
    yield _experts("coarse", COARSE, 1.0)
    for name, shape in (("fine", FINE), ("coarse", COARSE)):
        yield _experts(f"{name}, skewed", shape, skewed=True)
        yield _experts(f"{name}, 16 tokens", shape._replace(tokens=16))
        yield _experts(f"{name}, 16 tokens", shape._replace(tokens=16), train=False)
    yield _grouped_mm(FINE)
