"""The `torch.ops.npu` ops that the plugin calls, for the simulator, from torch_npu's and CANN's documentation.

Each rejects what those rule out, and leaves NaN where they promise nothing. They check the plugin's glue, not CANN.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock import streams

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ND = 2  # the format in which memory follows the strides
_Results = tuple[Tensor, ...]
_Queue = Callable[..., _Results]  # (function, its fresh results, its inputs) -> those results, filled in stream order

_library = torch.library.Library("npu", "FRAGMENT")


def install(simulator: Any) -> None:
    def queue(function: Callable[..., _Results], results: _Results, *inputs: Tensor) -> _Results:
        def fill(*tensors: Tensor) -> None:
            given = [t.float() if t.is_floating_point() else t for t in tensors[len(results) :]]
            for result, value in zip(tensors[: len(results)], function(*given), strict=True):
                result.copy_(value)

        simulator.native(fill)(streams.current(inputs[0].device).handle, *results, *inputs)
        return results

    for schema, function in _OPS.items():
        _library.impl(_library.define(schema), partial(function, queue), "PrivateUse1")


def _require(condition: bool, expected: str) -> None:
    if not condition:
        raise RuntimeError(f"torch_npu would reject this call: expected {expected}")


def _require_floats(*tensors: Tensor) -> None:
    _require(all(t.dtype == tensors[0].dtype and t.dtype in _DTYPES for t in tensors), "one of fp16, bf16 and fp32")
    _require(all(t.numel() > 0 and 1 <= t.ndim <= 8 for t in tensors), "1 to 8 dimensions, none of them empty")


def _fresh_norm(x: Tensor, gamma: Tensor) -> _Results:
    _require(x.ndim >= 2 and gamma.shape == x.shape[-1:], "rows, and a gamma as wide as they are")
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def _normalised(x: Tensor, gamma: Tensor, epsilon: float) -> _Results:
    rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def _rms_norm(queue: _Queue, x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> _Results:
    _require_floats(x, gamma)
    return queue(partial(_normalised, epsilon=epsilon), _fresh_norm(x, gamma), x, gamma)


def _add_rms_norm(queue: _Queue, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> _Results:
    _require_floats(x1, x2, gamma)
    _require(x1.shape == x2.shape, "two tensors of one shape")
    dtype = x1.dtype

    def values(x1: Tensor, x2: Tensor, gamma: Tensor) -> _Results:
        total = (x1 + x2).to(dtype).float()
        return *_normalised(total, gamma, epsilon), total

    return queue(values, (*_fresh_norm(x1, gamma), x1.new_empty(x1.shape)), x1, x2, gamma)


def _rms_norm_backward(queue: _Queue, dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> _Results:
    _require_floats(dy, x, gamma)
    dx, saved = _fresh_norm(x, gamma)
    _require((dy.shape, rstd.shape, rstd.dtype) == (x.shape, saved.shape, saved.dtype), "forward's shapes")

    def values(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> _Results:
        unit, scaled = x * rstd, dy * gamma
        return (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd, (dy * unit).sum_to_size(gamma.shape)

    return queue(values, (dx, rstd.new_empty(gamma.shape)), dy, x, gamma, rstd)


def _swiglu(queue: _Queue, x: Tensor, dim: int = -1) -> Tensor:
    _require_floats(x)
    _require(x.shape[dim] % 2 == 0, "two halves")

    def values(x: Tensor) -> _Results:
        first, second = x.chunk(2, dim)
        return (F.silu(first) * second,)

    return queue(values, (x.new_empty(x.chunk(2, dim)[0].shape),), x)[0]


def _swiglu_backward(queue: _Queue, grad: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    _require_floats(grad, x)
    _require(x.shape[dim] % 2 == 0 and grad.shape == x.chunk(2, dim)[0].shape, "forward's shapes")

    def values(grad: Tensor, x: Tensor) -> _Results:
        first, second = x.chunk(2, dim)
        return (torch.cat([torch.ops.aten.silu_backward(grad * second, first), grad * F.silu(first)], dim),)

    return queue(values, (x.new_empty(x.shape),), grad, x)[0]


def _rotary_mul(queue: _Queue, x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    _require_floats(x, cos, sin)
    _require(x.ndim == cos.ndim == 4 and cos.shape == sin.shape and cos.shape[3] == x.shape[3], "4 dimensions")
    _require(x.shape[3] % 2 == 0 and x.shape[3] < 896, "an even D below 896")
    _require(mode in ("half", "interleave"), "the mode 'half' or 'interleave'")

    def fits(heads: int, tokens: int) -> bool:
        b, n, s = x.shape[0], x.shape[heads], x.shape[tokens]
        if (cos.shape[heads], cos.shape[tokens]) != (1, s):
            return False
        if mode == "interleave":
            return cos.shape[0] == 1 and b * n < 1000
        aligned = x.shape[3] // 2 * x.itemsize % 32 == 0
        return cos.shape[0] in (1, b) and max(b, n) < 1000 and (heads == 2 or (aligned and b * n <= 8 * s))

    _require(fits(heads=1, tokens=2) or fits(heads=2, tokens=1), "BNSD or BSND within its limits (error 561002)")

    def values(x: Tensor, cos: Tensor, sin: Tensor) -> _Results:
        axis = -2 if mode == "half" else -1
        first, second = x.unflatten(-1, (2, -1) if mode == "half" else (-1, 2)).unbind(axis)
        return (x * cos + torch.stack([-second, first], axis).flatten(-2) * sin,)

    return queue(values, (x.new_empty(x.shape),), x, cos, sin)[0]


def _grouped_matmul(
    queue: _Queue, xs: list[Tensor], weights: list[Tensor], *, group_list: Tensor, split_item: int, group_type: int
) -> list[Tensor]:
    (x,), (weight,), groups = xs, weights, len(group_list)
    _require_floats(x, weight)
    _require(split_item in (2, 3) and group_type in (0, 2), "one output, grouped by m or by k")
    _require(group_list.dtype == torch.int64 and group_list.ndim == 1 and groups <= 1024, "1024 int64 offsets at most")
    _require(x.ndim == 2 and x.shape[1] == weight.shape[-2], "matrices that can be multiplied")
    by_rows = group_type == 0
    if by_rows:
        _require(weight.shape[:-2] == (groups,), "a matrix for each group")
        _require(x.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous()), "x untransposed")
    else:
        _require(weight.ndim == 2 and x.mT.is_contiguous() and weight.is_contiguous(), "only x transposed")
    _require(max(x.shape[int(by_rows)], weight.shape[-1]) < 65536, "inner axes below 65536")

    def values(x: Tensor, weight: Tensor, group_list: Tensor) -> _Results:
        spans = list(pairwise([0, *group_list.tolist()]))
        _require(all(a <= b for a, b in spans), "offsets that never decrease")
        _require(spans[-1][1] == x.shape[1 - by_rows], "offsets that end at the last row")
        if by_rows:
            return (torch.cat([x[a:b] @ matrix for (a, b), matrix in zip(spans, weight, strict=True)]),)
        return (torch.stack([x[:, a:b] @ weight[a:b] + (0 if a < b else torch.nan) for a, b in spans]),)

    shape = (x.shape[0], weight.shape[-1])
    return list(queue(values, (x.new_empty(shape if by_rows else (groups, *shape)),), x, weight, group_list))


def _format_cast(queue: _Queue, x: Tensor, acl_format: int) -> Tensor:
    _require(acl_format == _ND, "the plain format, as the simulator has no other")
    return x


# Only the parameters that the plugin passes.
_OPS: dict[str, Callable[..., Any]] = {
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)": _rms_norm,
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)": (
        _add_rms_norm
    ),
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)": _rms_norm_backward,
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor": _swiglu,
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor": _swiglu_backward,
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor": _rotary_mul,
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor group_list, int split_item, int group_type)"
    " -> Tensor[]": _grouped_matmul,
    "get_npu_format(Tensor self) -> int": lambda queue, x: _ND,
    "npu_format_cast(Tensor self, int acl_format) -> Tensor": _format_cast,
}
