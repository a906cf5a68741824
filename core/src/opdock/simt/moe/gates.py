"""An expert's gated activation and its derivatives, in fp32. Every form is `a * sigmoid(u(a)) * b`."""

from typing import NamedTuple

import triton
import triton.language as tl


class Gate(NamedTuple):
    """The options of `moe.experts`."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float

    @property
    def constants(self) -> dict[str, object]:
        """For a kernel, which passes the last three on to `gated`."""
        return {
            "INTERLEAVED": self.interleaved,
            "ACTIVATION": self.activation,
            "ALPHA": self.alpha,
            "LIMIT": self.limit,
        }


@triton.jit
def sigmoid(u: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-u))


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The value, and the gradients of `gate` and `up` if the value's is `grad`. The compiler drops what is unused."""
    a, b = gate, up
    if ACTIVATION == "gpt_oss":
        a = tl.where(gate > LIMIT, LIMIT, gate)  # unlike minimum, this keeps a NaN
        b = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0
        u = ALPHA * a
        slope = ALPHA
    elif ACTIVATION == "gelu_tanh":  # u = 2 * sqrt(2 / pi) * (a + 0.044715 * a^3)
        u = a * (1.5957691216057308 + 0.07135481627260025 * a * a)
        slope = 1.5957691216057308 + 0.21406444881780073 * a * a
    else:
        u = a
        slope = 1.0
    share = SIGMOID(u)
    activated = a * share
    grad_gate, grad_up = grad * b * (share + activated * (1.0 - share) * slope), grad * activated
    if ACTIVATION == "gpt_oss":
        grad_gate = tl.where(gate <= LIMIT, grad_gate, 0.0)
        grad_up = tl.where(tl.abs(up) <= LIMIT, grad_up, 0.0)
    return activated * b, grad_gate, grad_up
