"""gated_rms_norm: the norm at the end of a gated linear attention."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_alike, widen
from opdock.ops.llm.rms_norm import Casting, as_weighted, check_norm, norm_samples, rstd_meta, rstd_of, wide_gradients
from opdock.plugin import Call, Sharding, Tolerance, like
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    check_norm(call)
    check_alike(call, "gate", "x")


def _weighted(x: Tensor, weight: Tensor, rstd: Tensor, casting: str) -> Tensor:
    normed = as_weighted(widen(x) * rstd.unsqueeze(-1), x.dtype, casting)
    return as_weighted(normed * weight.to(normed.dtype), torch.promote_types(x.dtype, weight.dtype), casting)


def _forward(
    call: Call | None, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, casting: str
) -> tuple[Tensor, Tensor]:
    rstd = rstd_of(widen(x), eps)
    activated = F.silu(widen(gate)) if activation == "silu" else torch.sigmoid(widen(gate))
    return (_weighted(x, weight, rstd, casting) * activated).to(x.dtype), rstd


def _backward(
    call: Call, grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad, a = widen(grad_y), widen(gate)
    activated = torch.sigmoid(a)
    slope = activated * torch.sigmoid(-a)  # 1 - sigmoid would cancel
    if call["activation"] == "silu":
        activated, slope = a * activated, activated + a * slope
    grad_x, grad_weight = wide_gradients(call, grad * activated, x, weight, rstd)
    grad_gate = grad * _weighted(x, weight, rstd, call["casting"]) * slope
    return grad_x.to(x.dtype), grad_gate.to(x.dtype), grad_weight


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def inputs(*shape: int) -> dict[str, Tensor]:
        return {"x": make(*shape), "gate": make(*shape), "weight": make(shape[-1])}

    for label, sample in norm_samples(make):
        if label not in ("no weight", "wide"):
            yield label, inputs(*sample["x"].shape) | {key: sample[key] for key in sample if key != "offset"}
    yield "wide", inputs(3, 8191)
    yield "sigmoid", inputs(2, 9, 128) | {"activation": "sigmoid"}
    yield "sigmoid rounded once", inputs(5, 72) | {"activation": "sigmoid", "casting": "none"}
    yield "saturated", inputs(4, 64) | {"gate": make(4, 64) * 60}
    yield "gate from a projection", inputs(3, 5, 4, 32) | {"gate": make(3, 5, 4, 96)[..., 64:]}
    yield "strided gate", inputs(4, 6, 32) | {"gate": make(6, 4, 64).transpose(0, 1)[..., ::2]}


def _workload(make: Callable[..., Tensor], rows: int, width: int = 128) -> dict[str, Tensor]:
    shape = (rows, 32, width) if width == 128 else (rows, width)
    return {"x": make(*shape), "gate": make(*shape), "weight": make(width)}


@define_op(
    "llm.gated_rms_norm",
    check=_check,
    outputs={"y": like("x")},
    residuals={"rstd": rstd_meta},
    forward=_forward,
    backward=_backward,
    samples=_samples,
    workload=_workload,
    tolerance=Tolerance(half=2, full=16),  # up to three roundings of half a unit; in fp32, the sums and an exponential
    sharding=Sharding(["x", "gate"], slice(-1)),
)
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    activation: Literal["silu", "sigmoid"] = "silu",
    casting: Casting = "llama",
) -> Tensor:
    """`rms_norm(x) * weight * activation(gate)` over the last dimension, in x's dtype.

    The arithmetic is fp32 (fp64 for fp64). With `casting="llama"` the normalised row is rounded to x's dtype, and the
    weighted row to the promoted dtype of x and the weight; "gemma" and "none" round once, at the end.
    """
    return _forward(None, x, gate, weight, eps, activation, casting)[0]
