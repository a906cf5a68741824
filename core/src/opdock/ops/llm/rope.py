"""rope: rotary position embedding."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import check_alike, check_floating, check_same_dtype, widen
from opdock.plugin import Call, Sharding, Tolerance, like
from opdock.runtime.define import define_op


def check_rotation(call: Call) -> int:
    """Returns the number of rotated features. The tables' width is left to the caller."""
    check_floating(call, "q", "cos")
    check_same_dtype(call, "k", "q")
    q, k, cos, rotary_dim = call["q"], call["k"], call["cos"], call["rotary_dim"]
    if q.ndim != 4:
        raise call.error("q", f"has shape {list(q.shape)}", "[batch, heads, tokens, head_dim]")
    batch, _, tokens, head_dim = q.shape
    if k.ndim != 4 or (k.shape[0], *k.shape[2:]) != (batch, tokens, head_dim):
        raise call.error("k", f"has shape {list(k.shape)}", f"[{batch}, heads, {tokens}, {head_dim}], to match `q`")
    leading = cos.shape[:-2]
    if cos.ndim < 2 or cos.shape[-2] != tokens or leading not in ((), (1,), (batch,), (1, 1), (batch, 1)):
        expected = f"[{tokens}, width], [B, {tokens}, width] or [B, 1, {tokens}, width], where B is 1 or {batch}"
        raise call.error("cos", f"has shape {list(cos.shape)}", expected)
    check_alike(call, "sin", "cos")
    if rotary_dim is None:
        if head_dim % 2:
            raise call.error("q", f"has the odd head_dim {head_dim}", "an even one, or an even `rotary_dim`")
    elif rotary_dim % 2 or not 0 <= rotary_dim <= head_dim:
        raise call.error("rotary_dim", f"is {rotary_dim}", f"an even number from 0 to the head_dim, {head_dim}")
    rotated: int = head_dim if rotary_dim is None else rotary_dim
    return rotated


def _check(call: Call) -> None:
    """A shape does not show which pair a column belongs to, so only widths with one meaning pass."""
    rotated, width = check_rotation(call), call["cos"].shape[-1]
    half, interleaved, explicit = rotated // 2, call["interleaved"], call["rotary_dim"] is not None
    if rotated == 0 or (width == rotated and (call["per_feature"] or not interleaved)):
        return
    if call["per_feature"]:
        raise call.error("cos", f"has width {width}", f"{rotated}, the rotated features, as `per_feature` is True")
    if explicit and width == half:
        return
    found = f"has width {width}, which is ambiguous for {rotated} {'interleaved ' if interleaved else ''}features"
    per_pair = f"one column for each pair (width {half}) with `rotary_dim={rotated}`"
    expected = per_pair if interleaved else f"one column for each feature (width {rotated}), or {per_pair}"
    if width > half and (interleaved or width > rotated):
        expected += (
            ". Slice both tables: `[..., ::2]` if each column comes twice in a row (c0, c0, c1, c1, ...), or "
            f"`[..., :{half}]` if the halves repeat (c0, c1, ..., c0, c1, ...) or the later columns are unused"
        )
    if interleaved and width == rotated:
        expected += ". Or pass `per_feature=True` if column j belongs to feature j"
    if width < rotated:
        expected += ". To rotate fewer features, pass their number as `rotary_dim`"
    raise call.error("cos", found, expected)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, interleaved: bool, *, transposed: bool = False
) -> Tensor:
    """The tables have a column for each pair, or one for each feature. `transposed` makes this its own backward."""
    rotated = x.shape[-1] if rotary_dim is None else rotary_dim
    half, wide = rotated // 2, widen(x.narrow(-1, 0, rotated))
    cos, sin = ((t.unsqueeze(1) if t.ndim == 3 else t).to(wide.dtype) for t in (cos, sin))
    (cos_first, cos_second), (sin_first, sin_second) = (
        (t[..., 0:rotated:2], t[..., 1:rotated:2])
        if interleaved and t.shape[-1] > half
        else (t[..., :half], t[..., t.shape[-1] - half :])
        for t in (cos, sin)
    )
    if transposed:
        sin_first, sin_second = -sin_second, -sin_first
    first, second = (wide[..., 0::2], wide[..., 1::2]) if interleaved else (wide[..., :half], wide[..., half:])
    turned = first * cos_first - second * sin_first, second * cos_second + first * sin_second
    out = (torch.stack(turned, dim=-1).reshape(wide.shape) if interleaved else torch.cat(turned, dim=-1)).to(x.dtype)
    return out if rotated == x.shape[-1] else torch.cat((out, x[..., rotated:]), dim=-1)


def _backward(call: Call, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    options = cos.detach(), sin.detach(), call["rotary_dim"], call["interleaved"]
    return rotate(grad_q, *options, transposed=True), rotate(grad_k, *options, transposed=True)


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def heads(batch: int, q_heads: int, k_heads: int, tokens: int, head_dim: int) -> dict[str, Tensor]:
        q, k = (make(batch, tokens, count, head_dim).transpose(1, 2) for count in (q_heads, k_heads))
        return {"q": q, "k": k}

    def tables(*shape: int, **options: Any) -> dict[str, Tensor]:
        """Every column differs, so a kernel that reads only half of a full-width table fails."""
        return {"cos": make(*shape, **options), "sin": make(*shape, **options)}

    yield "transposed heads", heads(2, 4, 2, 7, 64) | tables(2, 7, 64)
    yield "contiguous", {"q": make(2, 3, 5, 32), "k": make(2, 1, 5, 32)} | tables(1, 5, 32)
    yield "fp32 tables", heads(2, 9, 3, 3, 96) | tables(3, 96, dtype=torch.float32)
    yield "table with a head axis", heads(3, 2, 2, 2, 16) | tables(3, 1, 2, 16)
    yield "half-width table", heads(1, 2, 1, 6, 80) | tables(1, 6, 40) | {"rotary_dim": 80}
    yield "partial", heads(2, 3, 3, 4, 96) | tables(2, 4, 72) | {"rotary_dim": 72}
    yield "interleaved", heads(2, 4, 2, 5, 64) | tables(5, 32) | {"rotary_dim": 64, "interleaved": True}
    yield "odd width", heads(2, 3, 1, 3, 37) | tables(3, 5) | {"rotary_dim": 10, "interleaved": True}
    per_feature = {"interleaved": True, "per_feature": True}
    yield "interleaved per feature", heads(2, 4, 2, 5, 64) | tables(2, 5, 64) | per_feature
    yield "partial per feature", heads(2, 3, 1, 3, 37) | tables(3, 10) | {"rotary_dim": 10} | per_feature
    yield "long table per feature", heads(1, 2, 1, 2, 2060) | tables(2, 2060) | per_feature
    yield "halves per feature", heads(1, 2, 1, 3, 16) | tables(3, 16) | {"per_feature": True}
    yield "odd number of pairs", heads(2, 3, 1, 3, 37) | tables(3, 10) | {"rotary_dim": 10}
    yield "nothing rotated", heads(1, 2, 1, 3, 8) | tables(3, 4) | {"rotary_dim": 0}
    yield "one token", heads(3, 70, 5, 1, 128) | tables(3, 1, 128)
    yield "wide", heads(1, 2, 1, 2, 70002) | tables(2, 33001) | {"rotary_dim": 66002}
    yield "long full-width table", heads(1, 2, 1, 2, 2100) | tables(2, 2060) | {"rotary_dim": 2060}
    q, k, _ = make(2, 5, 8, 16).transpose(1, 2).split([4, 2, 2], dim=1)
    yield "slices of one projection", {"q": q, "k": k, "cos": make(16, 5).t(), "sin": make(5, 32)[:, ::2]}
    yield "strided features", {"q": make(2, 2, 8, 3).mT, "k": make(1, 1, 3, 8).expand(2, 2, 3, 8)} | tables(3, 8)
    yield "no tokens", heads(2, 2, 1, 0, 16) | tables(0, 16)
    yield "no key heads", heads(2, 2, 0, 3, 16) | tables(3, 16)


def _workload(make: Callable[..., Tensor], rows: int, width: int = 128) -> dict[str, Any]:
    q, k = (make(1, rows, heads, width).transpose(1, 2) for heads in ((32, 8) if width == 128 else (2, 1)))
    odd = {"rotary_dim": width - 1} if width % 2 else {}
    columns = max(1, width - width % 2)
    return {"q": q, "k": k, "cos": make(rows, columns), "sin": make(rows, columns), **odd}


@define_op(
    "llm.rope",
    check=_check,
    outputs={"q_out": like("q", keep_order=True), "k_out": like("k", keep_order=True)},
    backward=_backward,
    differentiable=["q", "k"],
    saves=["cos", "sin"],
    own_inputs={"q_out": ["q"], "k_out": ["k"]},
    gradients_keep_order=True,
    differentiable_backward=True,
    samples=_samples,
    workload=_workload,
    tolerance=Tolerance(half=1, full=4),  # two products and a sum, rounded once
    sharding=Sharding(["q", "k"], slice(1, 2)),
)
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    per_feature: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate the first `rotary_dim` features of q and k, both [batch, heads, tokens, head_dim]; the rest pass through.

    Pair i is features (i, i + rotary_dim/2), or (2i, 2i + 1) if `interleaved`. Tables of width rotary_dim/2 have a
    column for each pair, and need an explicit `rotary_dim`. Tables of width rotary_dim have one for each feature, as in
    `x * cos + rotate_half(x) * sin`, and if `interleaved` need `per_feature`, which requires that width. Any other
    width is ambiguous, and raises.

    The arithmetic is fp32 (fp64 for fp64). The outputs keep their inputs' dtype and dimension order in memory.
    """
    return rotate(q, cos, sin, rotary_dim, interleaved), rotate(k, cos, sin, rotary_dim, interleaved)
