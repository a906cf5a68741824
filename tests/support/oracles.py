"""Each op in fp64, written apart from its reference."""

import math

import torch

from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.verify.accuracy import mismatch
from support import graph_oracles, index_oracles, loss_oracles, moe_oracles


def rms_norm(x, weight=None, eps=1e-6, offset=0.0, casting="llama"):
    length = x.square().sum(-1)
    normed = x / (length[..., None] / max(x.shape[-1], 1) + eps).sqrt()
    return (normed if weight is None else normed * (offset + weight),)


def fused_add_rms_norm(x, residual, *, dtype, **rest):
    total = x + residual
    total = total + (total.to(dtype) - total).detach().nan_to_num()  # the op is defined on the rounded sum
    return *rms_norm(total, **rest), total


def _half_one_plus_tanh(z):
    return torch.exp(-torch.logaddexp(torch.zeros_like(z), -2 * z))  # (1 + tanh z) / 2, without its cancellation


def swiglu(gate, up):
    return (gate * _half_one_plus_tanh(gate / 2) * up,)


def geglu(gate, up):
    return (gate * _half_one_plus_tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)) * up,)


def gated_rms_norm(x, gate, weight, eps=1e-6, activation="silu", casting="llama"):
    opening = _half_one_plus_tanh(gate / 2)
    return (rms_norm(x, weight, eps)[0] * {"silu": gate * opening, "sigmoid": opening}[activation],)


def rope(q, k, cos, sin, rotary_dim=None, interleaved=False, per_feature=False):
    half = (q.shape[-1] if rotary_dim is None else rotary_dim) // 2
    pair = torch.arange(half)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
    columns = (real, imaginary) if per_feature else (pair, pair + half * (cos.shape[-1] > half))
    turn = torch.complex(cos, sin)
    turn = turn[:, None] if turn.ndim == 3 else turn

    def rotate(x):
        """Each feature is its own part of the pair's product with that feature's column."""
        number, out = torch.complex(x[..., real], x[..., imaginary]), x.clone()
        out[..., real] = (number * turn[..., columns[0]]).real
        out[..., imaginary] = (number * turn[..., columns[1]]).imag
        return out

    return rotate(q), rotate(k)


def qk_norm_rope(q, k, q_weight, k_weight, cos, sin, rotary_dim=None, **options):
    return rope(*rms_norm(q, q_weight, **options), *rms_norm(k, k_weight, **options), cos, sin, rotary_dim)


def gated_mlp(x, gate_weight, up_weight, down_weight, activation="silu"):
    gate, up = (torch.einsum("...i,oi->...o", x, weight) for weight in (gate_weight, up_weight))
    return (torch.einsum("...i,oi->...o", *{"silu": swiglu, "gelu_tanh": geglu}[activation](gate, up), down_weight),)


LLM = {
    f"llm.{oracle.__name__}": oracle for oracle in (rms_norm, fused_add_rms_norm, gated_rms_norm, swiglu, geglu, rope)
}
ORACLES = (
    LLM
    | {"llm.qk_norm_rope": qk_norm_rope, "llm.gated_mlp": gated_mlp}
    | loss_oracles.ORACLES
    | moe_oracles.ORACLES
    | index_oracles.ORACLES
    | graph_oracles.ON_FLOATS
    | graph_oracles.ON_INTEGERS
)


def widened(value):
    if not torch.is_tensor(value):
        return value
    wide = value.detach().cpu().to(torch.float64 if value.is_floating_point() else value.dtype)
    return wide.requires_grad_(value.requires_grad)


def floats_of(outputs):
    return [output for output in outputs if output.is_floating_point()]


def run_oracle(op, arguments, grads):
    """The outputs, and the gradient of each input that requires one, on the CPU."""
    wide = {name: widened(value) for name, value in arguments.items()}
    rounding = {"dtype": arguments["x"].dtype} if op == "llm.fused_add_rms_norm" else {}
    outputs = ORACLES[op](**wide, **rounding)
    inputs = {name: value for name, value in wide.items() if torch.is_tensor(value) and value.requires_grad}
    if not inputs:
        return outputs, {}
    loss = sum((output * grad.cpu().double()).sum() for output, grad in zip(floats_of(outputs), grads, strict=True))
    return outputs, dict(zip(inputs, torch.autograd.grad(loss, list(inputs.values())), strict=True))


def assert_within_tolerance(op, found, exact, data_dtype, what):
    problem = mismatch(found, exact, data_dtype, CATALOGUE[op].tolerance)
    assert problem is None, f"{op}: {what} {problem}"
