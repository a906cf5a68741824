"""experts: a whole layer of gated MLPs, from the router's choices to each token's weighted sum."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops import indices as integers
from opdock.ops.floats import check_floating, check_same_dtype, widen
from opdock.ops.indices import check_shape
from opdock.ops.moe.grouped_mm import group_sizes, outer_products, products, sums
from opdock.ops.moe.route import per_assignment, sort_by_expert
from opdock.ops.moe.row_maps import NONE, combine, scattered, take, tokens_of
from opdock.plugin import Call, RowAccess, TensorMeta, Tolerance, like
from opdock.runtime.base import torch_private
from opdock.runtime.define import define_op

Activation = Literal["silu", "gelu_tanh", "gpt_oss"]

# Three times grouped_mm's: a gradient takes on the errors of the gate's, up's and down's products. TF32 still fails.
_TOLERANCE = Tolerance(half=6, full=768)


def _check(call: Call) -> None:
    check_floating(call, "x", "weights", "gate_up_bias", "down_bias")
    check_same_dtype(call, "gate_up", "x")
    check_same_dtype(call, "down", "x")
    integers.check_integer(call, "expert_ids")
    check_shape(call, "x", "tokens", "hidden")
    tokens, hidden = call["x"].shape
    check_shape(call, "gate_up", "experts", "2 * inner", hidden)
    experts, doubled, _ = call["gate_up"].shape
    if experts == 0 or doubled % 2 != 0:
        expected = f"[experts, 2 * inner, {hidden}], with 1 or more experts"
        raise call.error("gate_up", f"has shape {list(call['gate_up'].shape)}", expected)
    check_shape(call, "down", experts, hidden, doubled // 2)
    check_shape(call, "expert_ids", tokens, "top_k")
    integers.check_countable(call, "expert_ids")
    check_shape(call, "weights", *call["expert_ids"].shape)
    check_shape(call, "gate_up_bias", experts, doubled)
    check_shape(call, "down_bias", experts, hidden)
    if not math.isfinite(call["alpha"]):
        raise call.error("alpha", f"is {call['alpha']}", "a finite number")
    if not call["limit"] > 0:
        raise call.error("limit", f"is {call['limit']}", "a number above 0")


def _describe(call: Call) -> list[RowAccess]:
    (tokens, hidden), count = call["x"].shape, call["expert_ids"].numel
    return [
        RowAccess("gather", tokens, hidden, count, call.dtype),
        RowAccess("scatter", tokens, hidden, count, call.dtype, combine="sum"),
    ]


def _gated(hidden: Tensor, options: Mapping[str, Any]) -> Tensor:
    wide, inner, limit = widen(hidden), hidden.shape[1] // 2, options["limit"]
    gate, up = (wide[:, ::2], wide[:, 1::2]) if options["interleaved"] else (wide[:, :inner], wide[:, inner:])
    if options["activation"] == "gpt_oss":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(options["alpha"] * gate) * (up.clamp(-limit, limit) + 1)
    return (F.silu(gate) if options["activation"] == "silu" else F.gelu(gate, approximate="tanh")) * up


def _layer(args: Mapping[str, Any]) -> tuple[Tensor, ...]:
    x, expert_ids = args["x"], args["expert_ids"]
    indices, _, _, bins = sort_by_expert(expert_ids, args["gate_up"].shape[0])
    count = indices.shape[0]
    sizes = group_sizes("moe.experts", bins, count)
    position = torch.arange(count, dtype=torch.int32, device=x.device)
    rows = scattered(torch.where(position < bins[-1], position, NONE), indices, count, NONE)
    hidden = products(take(x, tokens_of(indices, expert_ids.shape[1])), args["gate_up"].mT, sizes, args["gate_up_bias"])
    y = products(_gated(hidden, args).to(x.dtype), args["down"].mT, sizes, args["down_bias"])
    return combine(y, rows.view(expert_ids.shape), args["weights"]), indices, rows.clone(), bins, hidden


def _forward(call: Call, *args: Any) -> tuple[Tensor, ...]:
    return _layer(dict(zip(call.args, args, strict=True)))


def _backward(
    call: Call,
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
    """A router weight's gradient is `<grad_out @ down, gated>`, so the experts' outputs need not be kept."""
    for_x, for_gate_up, for_down, for_weights, for_gate_up_bias, for_down_bias = call.gradients
    sizes, tokens = group_sizes(call.op, bins, indices.shape[0]), tokens_of(indices, weights.shape[1])
    grad_y = take(grad_out, tokens)
    unweighted = widen(products(grad_y, down, sizes))
    weight = take(weights.reshape(-1), indices).to(unweighted.dtype)[:, None]
    with torch_private.with_autograd():
        leaf = hidden.detach().requires_grad_()
        gated = _gated(leaf, call.args)
        (grad_hidden,) = torch.autograd.grad(gated, leaf, unweighted * weight)
    gated = gated.detach()
    dots = (unweighted * gated).sum(1)
    if for_weights and down_bias is not None:
        dots = dots + products(widen(grad_y), down_bias.to(dots.dtype)[..., None], sizes)[:, 0]
    return (
        combine(products(grad_hidden, gate_up, sizes), rows.view(weights.shape), None) if for_x else None,
        outer_products(grad_hidden, take(x, tokens), sizes, for_gate_up) if for_gate_up else None,
        outer_products(grad_y, (gated * weight).to(x.dtype), sizes, for_down) if for_down else None,
        take(dots, rows).view(weights.shape).to(weights.dtype) if for_weights else None,
        sums(grad_hidden, sizes, for_gate_up_bias.dtype) if for_gate_up_bias else None,
        sums(grad_y * weight, sizes, for_down_bias.dtype) if for_down_bias else None,
    )


def _arguments(
    make: Callable[..., Tensor], tokens: int, hidden: int, inner: int, experts: int, k: int
) -> dict[str, Any]:
    return {
        "x": make(tokens, hidden).tanh(),  # bounded, or a few rows would dwarf the scale that errors are held to
        "gate_up": make(experts, 2 * inner, hidden) / max(hidden, 1) ** 0.75,  # so sums of one sign stay within fp16
        "down": make(experts, hidden, inner) / max(inner, 1) ** 0.75,
        "expert_ids": make(tokens, k, dtype=torch.int64, high=experts),
        "weights": make(tokens, k).sigmoid(),
    }


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def biased(sample: dict[str, Any], **dtype: torch.dtype) -> dict[str, Any]:
        shapes = {"gate_up_bias": sample["gate_up"].shape[:2], "down_bias": sample["down"].shape[:2]}
        return sample | {name: make(*shape, **dtype) / 2 for name, shape in shapes.items()}

    def clamped(*sizes: int) -> dict[str, Any]:
        """Multiples of 1/16 stay exact in bf16, so rounding moves no value across the limit, where the slope jumps."""
        sample = _arguments(make, *sizes)
        x, gate_up = sample["x"].sign() * (sample["x"].abs() > 0.8), (sample["gate_up"] * 48).round() / 16
        transposed = {"gate_up": gate_up.mT.contiguous().mT, "down": sample["down"].mT.contiguous().mT}
        sample = biased(sample | transposed | {"x": x})
        options = {"activation": "gpt_oss", "interleaved": True, "alpha": 1.5, "limit": 0.9}
        return sample | options | {"gate_up_bias": (sample["gate_up_bias"] * 16).round() / 16}

    yield "plain", biased(_arguments(make, 26, 32, 64, 3, 2))
    odd = biased(_arguments(make, 9, 37, 11, 6, 3), dtype=torch.float32)
    ids, weights = (odd["expert_ids"] * 2 - 2).int(), make(9, 3, dtype=torch.float32)
    yield "empty experts and other ranks", odd | {"expert_ids": ids, "weights": weights, "activation": "gelu_tanh"}
    yield "gpt oss", clamped(70, 40, 24, 2, 2)
    yield "several tiles", _arguments(make, 150, 264, 136, 2, 2)
    yield "one expert", _arguments(make, 300, 16, 8, 1, 1) | {"interleaved": True}
    elsewhere = _arguments(make, 4, 16, 8, 2, 2)
    yield "all on other ranks", elsewhere | {"expert_ids": elsewhere["expert_ids"] + 2}
    yield "no tokens", biased(_arguments(make, 0, 16, 8, 2, 2))


def _workload(make: Callable[..., Tensor], rows: int, width: int = 1024) -> dict[str, Any]:
    return _arguments(make, rows, width, min(max(width, 8), 8 * (1 + rows // 128)), 4, 4)


@define_op(
    "moe.experts",
    check=_check,
    outputs={"out": like("x")},
    residuals={
        "indices": per_assignment,  # as `route` gives them
        "rows": per_assignment,  # the sorted position of each assignment, or -1 if its expert is on another rank
        "bins": lambda call: TensorMeta.contiguous(call["gate_up"].shape[:1], torch.int32),
        # The first product, by sorted position. Rows past the last bin are zero.
        "hidden": lambda call: TensorMeta.contiguous([call["expert_ids"].numel, call["gate_up"].shape[1]], call.dtype),
    },
    describe=_describe,
    forward=_forward,
    backward=_backward,
    differentiable=["x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"],
    gradients_keep_order=True,
    autocast=["x", "gate_up", "down"],
    capturable=False,
    samples=_samples,
    workload=_workload,
    tolerance=_TOLERANCE,
)
def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """For each token, the sum over its choices of `weight * down[e] @ gated(gate_up[e] @ x)`, with the biases added.

    `x` is [tokens, hidden], `gate_up` [experts, 2 * inner, hidden], `down` [experts, hidden, inner], and `expert_ids`
    and `weights` are [tokens, top_k]. An id outside [0, experts) adds nothing, and its weight's gradient is zero.

    The gate is the first half of the first product and `up` the second, or they alternate if `interleaved`. "silu" and
    "gelu_tanh" give `activation(gate) * up`. "gpt_oss" gives `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`,
    where `g = min(gate, limit)`. Each product and the gated value may be rounded to x's dtype.
    """
    tensors = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": expert_ids, "weights": weights}
    options = {"activation": activation, "interleaved": interleaved, "alpha": alpha, "limit": limit}
    return _layer(tensors | options | {"gate_up_bias": gate_up_bias, "down_bias": down_bias})[0]
