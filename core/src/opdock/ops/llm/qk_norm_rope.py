"""qk_norm_rope: an RMS norm of each head of q and k, and their rotation, in one pass."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import check_floating, widen
from opdock.ops.indices import check_shape
from opdock.ops.llm.rms_norm import Casting, check_scalars, normalise, wide_gradients
from opdock.ops.llm.rope import check_rotation, rotate
from opdock.plugin import Call, Tolerance, like
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    rotated, width = check_rotation(call), call["cos"].shape[-1]
    if width != rotated:
        expected = f"{rotated}, one column for each rotated feature. To rotate fewer, pass their number as `rotary_dim`"
        raise call.error("cos", f"has width {width}", expected)
    check_floating(call, "q_weight", "k_weight")
    check_shape(call, "q_weight", call["q"].shape[-1])
    check_shape(call, "k_weight", call["q"].shape[-1])
    check_scalars(call)


def _backward(
    call: Call, grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    def through(grad: Tensor, x: Tensor, weight: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
        turned_back = rotate(widen(grad), cos, sin, call["rotary_dim"], False, transposed=True)
        of_x, of_weight = wide_gradients(call, turned_back, x, weight, None, name)
        return of_x.to(x.dtype), of_weight

    of_q, of_k = through(grad_q, q, q_weight, "q_weight"), through(grad_k, k, k_weight, "k_weight")
    return of_q[0], of_k[0], of_q[1], of_k[1]


def _heads(make: Callable[..., Tensor], batch: int, counts: tuple[int, int], tokens: int, head_dim: int) -> Any:
    q, k = (make(batch, tokens, count, head_dim).transpose(1, 2) for count in counts)
    return {"q": q, "k": k, "q_weight": 1 + make(head_dim) / 4, "k_weight": 1 + make(head_dim) / 4}


def _tables(make: Callable[..., Tensor], *shape: int, **options: Any) -> dict[str, Tensor]:
    """Every column differs, so a kernel that reads only half of a table fails."""
    return {"cos": make(*shape, **options).tanh(), "sin": make(*shape, **options).tanh()}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    wide = {"q_weight": make(96, dtype=torch.float32).tanh(), "k_weight": make(96, dtype=torch.float32).tanh()}
    gemma = {"offset": 1.0, "casting": "gemma", "eps": 0.1}
    yield "plain", _heads(make, 2, (4, 2), 7, 64) | _tables(make, 2, 7, 64)
    yield "gemma in fp32", _heads(make, 2, (9, 3), 3, 96) | wide | _tables(make, 3, 96, dtype=torch.float32) | gemma
    partial = {"rotary_dim": 10, "casting": "none"}
    yield "partial and odd", _heads(make, 3, (3, 1), 2, 37) | _tables(make, 3, 1, 2, 10) | partial
    yield "many tokens", _heads(make, 1, (20, 2), 70, 32) | _tables(make, 1, 70, 32)
    strided = {"q": make(2, 2, 8, 3).mT, "k": make(1, 1, 3, 8).expand(2, 2, 3, 8), "q_weight": make(16).tanh()[::2]}
    yield "strided", _heads(make, 2, (2, 2), 3, 8) | _tables(make, 3, 8) | strided | {"cos": make(8, 3).tanh().T}
    yield "no tokens", _heads(make, 2, (2, 1), 0, 16) | _tables(make, 0, 16)


def _workload(make: Callable[..., Tensor], rows: int, width: int = 128) -> Any:
    rotated = width - width % 2
    heads = _heads(make, 1, (16, 8) if width == 128 else (2, 1), rows, width)
    return heads | _tables(make, rows, rotated) | {"rotary_dim": rotated}


@define_op(
    "llm.qk_norm_rope",
    check=_check,
    outputs={"q_out": like("q", keep_order=True), "k_out": like("k", keep_order=True)},
    backward=_backward,
    differentiable=["q", "k", "q_weight", "k_weight"],
    own_inputs={"q_out": ["q", "q_weight"], "k_out": ["k", "k_weight"]},
    gradients_keep_order=True,
    samples=_samples,
    workload=_workload,
    tolerance=Tolerance(half=3, full=20),  # rms_norm's and rope's together
)
def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting: Casting = "llama",
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`rope(rms_norm(q, q_weight, ...), rms_norm(k, k_weight, ...), cos, sin)`, rounded as those are.

    q and k are [batch, heads, tokens, head_dim]. The pairs are halves, and the tables have a column for each feature.
    """
    q, k = (normalise(None, x, weight, eps, offset, casting)[0] for x, weight in ((q, q_weight), (k, k_weight)))
    return rotate(q, cos, sin, rotary_dim, False), rotate(k, cos, sin, rotary_dim, False)
