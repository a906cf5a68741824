"""swiglu and geglu: the gated activations of a transformer's MLP."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_alike, check_floating, widen
from opdock.plugin import Call, Sharding, Tolerance, like
from opdock.runtime.define import define_op

# The activation is rounded before the product, so half types round twice; fp32 allows a hardware exponential.
_TOLERANCE = Tolerance(half=2, full=16)
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _check(call: Call) -> None:
    check_floating(call, "gate")
    check_alike(call, "up", "gate")


def _gradients(grad_out: Tensor, gate: Tensor, up: Tensor, u: Tensor, slope: Tensor | float) -> tuple[Tensor, Tensor]:
    """Both activations are `a * sigmoid(u(a))`. `gate` is widened, and `slope` is u'(a)."""
    grad, sigmoid = widen(grad_out), torch.sigmoid(u)
    activated = gate * sigmoid
    grad_gate = grad * up * (sigmoid + activated * torch.sigmoid(-u) * slope)  # 1 - sigmoid would cancel
    return grad_gate.to(up.dtype), (grad * activated).to(up.dtype)


def swiglu_backward(call: Call, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    a = widen(gate)
    return _gradients(grad_out, a, up, a, 1.0)


def geglu_backward(call: Call, grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    a = widen(gate)
    cubic = _GELU_CUBIC * a * a
    return _gradients(grad_out, a, up, _GELU_SCALE * a * (1 + cubic), _GELU_SCALE * (1 + 3 * cubic))


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def pair(*shape: int) -> dict[str, Tensor]:
        return {"gate": make(*shape), "up": make(*shape)}

    yield "plain", pair(2, 9, 256)
    yield "odd width", pair(7, 123)
    yield "wide", pair(2, 70001)
    yield "scalar", pair()
    yield "saturated", {"gate": make(4, 64) * 60, "up": make(4, 64)}
    yield "halves of a tensor", dict(zip(("gate", "up"), make(3, 5, 192).chunk(2, dim=-1), strict=True))
    yield "odd halves", dict(zip(("gate", "up"), make(3, 2 * 2051).chunk(2, dim=-1), strict=True))
    yield "interleaved", dict(zip(("gate", "up"), make(6, 40, 2).unbind(-1), strict=True))
    yield "transposed", {"gate": make(33, 7).t(), "up": make(7, 33)}
    yield "broadcast", {"gate": make(5, 24), "up": make(5, 1).expand(5, 24)}
    yield "shuffled dimensions", {"gate": make(2, 3, 2, 3, 8).permute(3, 2, 1, 0, 4), "up": make(3, 2, 3, 2, 8)}
    yield "empty", pair(0, 16)


_SHARED: dict[str, Any] = {
    "check": _check,
    "outputs": {"out": like("gate")},
    "samples": _samples,
    "workload": lambda make, rows, width=4096: {"gate": make(rows, width), "up": make(rows, width)},
    "tolerance": _TOLERANCE,
    "sharding": Sharding(["gate", "up"], slice(None)),
}


@define_op("llm.swiglu", backward=swiglu_backward, **_SHARED)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The activation is computed in fp32 (fp64 for fp64) and rounded before the product."""
    return F.silu(widen(gate)).to(gate.dtype) * up


@define_op("llm.geglu", backward=geglu_backward, **_SHARED)
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`, rounded as in `swiglu`."""
    return F.gelu(widen(gate), approximate="tanh").to(gate.dtype) * up
