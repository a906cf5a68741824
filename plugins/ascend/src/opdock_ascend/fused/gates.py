"""The gated activation between an expert's two products, and its gradient."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class Gate:
    """The usual gate is npu_swiglu. The others are computed in fp32."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float

    @property
    def is_fused(self) -> bool:
        return self.activation == "silu" and not self.interleaved

    def value(self, hidden: Tensor) -> Tensor:
        if self.is_fused:
            out: Tensor = torch.ops.npu.npu_swiglu(hidden, -1)
            return out
        gate, up = self._clamped(*self._halves(hidden))
        return (gate * torch.sigmoid(self._argument(gate)) * up).to(hidden.dtype)

    def gradient(self, grad: Tensor, hidden: Tensor) -> Tensor:
        """`grad` is fp32, and the result has the dtype of `hidden`."""
        if self.is_fused:
            out: Tensor = torch.ops.npu.npu_swiglu_backward(grad.to(hidden.dtype), hidden, -1)
            return out
        raw_gate, raw_up = self._halves(hidden)
        gate, up = self._clamped(raw_gate, raw_up)
        argument = self._argument(gate)
        sigmoid = torch.sigmoid(argument)
        grad_gate = grad * up * sigmoid * (1 + gate * torch.sigmoid(-argument) * self._slope(gate))
        grad_up = grad * gate * sigmoid
        if self.activation == "gpt_oss":
            grad_gate = torch.where(raw_gate <= self.limit, grad_gate, 0)
            grad_up = torch.where(raw_up.abs() <= self.limit, grad_up, 0)
        return torch.stack([grad_gate, grad_up], 2 if self.interleaved else 1).flatten(1).to(hidden.dtype)

    def _halves(self, hidden: Tensor) -> tuple[Tensor, ...]:
        wide = hidden.float()
        return (wide[:, ::2], wide[:, 1::2]) if self.interleaved else tuple(wide.chunk(2, 1))

    def _clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.activation == "gpt_oss":
            return gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit) + 1
        return gate, up

    def _argument(self, gate: Tensor) -> Tensor:
        """Each activation is `gate * sigmoid(argument)`."""
        if self.activation == "gelu_tanh":
            return _GELU_SCALE * gate * (1 + _GELU_CUBIC * gate * gate)
        return self.alpha * gate if self.activation == "gpt_oss" else gate

    def _slope(self, gate: Tensor) -> Tensor | float:
        """The argument's derivative."""
        if self.activation == "gelu_tanh":
            return _GELU_SCALE * (1 + 3 * _GELU_CUBIC * gate * gate)
        return self.alpha if self.activation == "gpt_oss" else 1.0
