"""gated_mlp: a transformer's whole MLP, so that a kernel can put the gate into its matrix products."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_same_dtype, widen
from opdock.ops.indices import check_shape
from opdock.ops.llm.glu import geglu_backward, swiglu_backward
from opdock.ops.llm.matmuls import as_rows, check_input, check_layer, linear, rows_of, shaped
from opdock.plugin import Call, TensorMeta, Tolerance
from opdock.runtime.define import define_op

_BEFORE_GATE = ("x", "gate_weight", "up_weight")
GateBackward = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _check(call: Call) -> None:
    check_input(call)
    check_layer(call, "gate_weight")
    check_same_dtype(call, "up_weight", "x")
    check_shape(call, "up_weight", *call["gate_weight"].shape)
    check_same_dtype(call, "down_weight", "x")
    check_shape(call, "down_weight", "out_features", call["gate_weight"].shape[0])


def _kept_for(*names: str) -> Callable[[Call], TensorMeta | None]:
    return lambda call: None if call.needs_grad.isdisjoint(names) else rows_of(call, "gate_weight")


def _inner(x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = F.linear(x, gate_weight), F.linear(x, up_weight)
    activated = F.silu(widen(gate)) if activation == "silu" else F.gelu(widen(gate), approximate="tanh")
    return gate, up, activated.to(x.dtype) * up


def _forward(
    call: Call, x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: str
) -> tuple[Tensor | None, ...]:
    inner = _inner(x, gate_weight, up_weight, activation)
    kept = (None if meta is None else tensor for tensor, meta in zip(inner, call.residuals, strict=True))
    return linear(inner[2], down_weight), *kept


def gradients(
    wanted: frozenset[str], through_gate: GateBackward, grad_out: Tensor, x: Tensor, gate_weight: Tensor,
    up_weight: Tensor, down_weight: Tensor, gate: Any, up: Any, hidden: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """`through_gate(grad, down_weight, gate, up)` takes rows, and gives the gradients of the last two."""
    grad, of_x, of_gate, of_up = as_rows(grad_out), None, None, None
    if gate is not None:
        grad_gate, grad_up = through_gate(grad, down_weight, as_rows(gate), as_rows(up))
        if "x" in wanted:
            of_x = shaped((grad_gate @ gate_weight).addmm_(grad_up, up_weight), x)
        if "gate_weight" in wanted:
            of_gate = grad_gate.T @ as_rows(x)
        del grad_gate
        if "up_weight" in wanted:
            of_up = grad_up.T @ as_rows(x)
        del grad_up
    return of_x, of_gate, of_up, None if hidden is None else grad.T @ as_rows(hidden)


def _backward(call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
    def through_gate(grad: Tensor, down_weight: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        backward = swiglu_backward if call["activation"] == "silu" else geglu_backward
        return backward(call, grad @ down_weight, gate, up)

    return gradients(call.needs_grad, through_gate, *tensors)


def _mlp(make: Callable[..., Tensor], shape: tuple[int, ...], inner: int, out: int) -> dict[str, Any]:
    gate, up = (make(inner, shape[-1]) / max(shape[-1], 1) ** 0.5 for _ in range(2))
    return {"x": make(*shape), "gate_weight": gate, "up_weight": up, "down_weight": make(out, inner) / inner**0.5}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", _mlp(make, (2, 9, 64), 96, 64)
    yield "odd widths", _mlp(make, (7, 13), 21, 5) | {"activation": "gelu_tanh"}
    small = {"x": make(300, 328) / 2, "activation": "gelu_tanh"}  # so that sums of one sign still fit fp16
    yield "several tiles", _mlp(make, (300, 328), 328, 72) | small
    yield "one row", _mlp(make, (24,), 40, 24)
    strided = {"x": make(5, 3, 16).transpose(0, 1), "down_weight": make(24, 16).T / 5}
    yield "transposed", _mlp(make, (3, 5, 16), 24, 16) | strided
    yield "empty", _mlp(make, (0, 8), 16, 8)


@define_op(
    "llm.gated_mlp",
    check=_check,
    outputs={"out": lambda call: rows_of(call, "down_weight")},
    residuals={"gate": _kept_for(*_BEFORE_GATE), "up": _kept_for(*_BEFORE_GATE), "hidden": _kept_for("down_weight")},
    forward=_forward,
    backward=_backward,
    autocast=(*_BEFORE_GATE, "down_weight"),
    samples=_samples,
    workload=lambda make, rows, width=1024: _mlp(make, (rows, width), *[min(width, 64)] * 2),
    tolerance=Tolerance(half=4, full=256),  # two products in a row, with rounded operands
)
def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: Literal["silu", "gelu_tanh"] = "silu",
) -> Tensor:
    """`F.linear(swiglu(F.linear(x, gate_weight), F.linear(x, up_weight)), down_weight)`, or the same with `geglu`."""
    return F.linear(_inner(x, gate_weight, up_weight, activation)[2], down_weight)
