"""llama4_rope and qwen2vl_mrope: rope, with tables in the forms that those models use."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import FLOATS, check_alike, check_floating, check_same_dtype
from opdock.ops.indices import check_shape
from opdock.ops.llm.rope import rotate
from opdock.plugin import Call, Tolerance, like
from opdock.runtime.define import define_op

Make = Callable[..., Tensor]
_AS_ROPE: dict[str, Any] = {
    "outputs": {"q_out": like("q", keep_order=True), "k_out": like("k", keep_order=True)},
    "differentiable": ["q", "k"],
    "gradients_keep_order": True,
    "differentiable_backward": True,
    "tolerance": Tolerance(half=1, full=4),
}


def _check_heads(call: Call, *dimensions: str) -> tuple[int, int, int]:
    """The batch, the tokens and the number of pairs."""
    check_floating(call, "q")
    check_same_dtype(call, "k", "q")
    check_shape(call, "q", *dimensions)
    sizes = dict(zip(dimensions, call["q"].shape, strict=True))
    check_shape(call, "k", *(name if name == "heads" else size for name, size in sizes.items()))
    if sizes["head_dim"] % 2:
        raise call.error("q", f"has the odd head_dim {sizes['head_dim']}", "an even one")
    return sizes["batch"], sizes["tokens"], sizes["head_dim"] // 2


def _check_llama4(call: Call) -> None:
    batch, tokens, pairs = _check_heads(call, "batch", "tokens", "heads", "head_dim")
    table = call["freqs_cis"]
    if table.dtype not in (torch.complex64, torch.complex128, *FLOATS):
        raise call.error("freqs_cis", f"has dtype {table.dtype}", "complex64, complex128 or a float type", TypeError)
    last = (tokens, pairs) if table.dtype.is_complex else (tokens, pairs, 2)
    if table.shape[-len(last) :] != last or table.shape[: -len(last)] not in ((), (1,), (batch,)):
        sizes = ", ".join(map(str, last))
        raise call.error(
            "freqs_cis", f"has shape {list(table.shape)}", f"[{sizes}] or [B, {sizes}], where B is 1 or {batch}"
        )


def _turn_llama4(q: Tensor, k: Tensor, freqs_cis: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    cos, sin = (torch.view_as_real(freqs_cis.resolve_conj()) if freqs_cis.is_complex() else freqs_cis).unbind(-1)
    q_out, k_out = (rotate(x.transpose(1, 2), cos, sign * sin, None, True).transpose(1, 2) for x in (q, k))
    return q_out, k_out


def _llama4_samples(make: Make) -> Iterator[tuple[str, dict[str, Any]]]:
    def heads(batch: int, tokens: int, q_heads: int, k_heads: int, dim: int) -> dict[str, Tensor]:
        return {"q": make(batch, tokens, q_heads, dim), "k": make(batch, tokens, k_heads, dim)}

    yield "a table for each entry", heads(2, 5, 4, 2, 64) | {"freqs_cis": make(2, 5, 32, dtype=torch.complex64)}
    yield "one table", heads(3, 2, 5, 1, 20) | {"freqs_cis": make(10, 2, dtype=torch.complex64).t()}
    yield "a real table", heads(2, 3, 2, 2, 16) | {"freqs_cis": make(2, 3, 8).movedim(0, -1)}
    yield "no tokens", heads(2, 0, 2, 1, 16) | {"freqs_cis": make(1, 0, 8, dtype=torch.complex64)}


def _llama4_workload(make: Make, rows: int, width: int = 128) -> dict[str, Any]:
    pairs = (width + 1) // 2
    q, k = (make(1, rows, heads, 2 * pairs) for heads in ((32, 8) if width == 128 else (2, 1)))
    return {"q": q, "k": k, "freqs_cis": make(rows, pairs, dtype=torch.complex64)}


@define_op(
    "llm.llama4_rope",
    check=_check_llama4,
    backward=lambda call, grad_q, grad_k, freqs_cis: _turn_llama4(grad_q, grad_k, freqs_cis.detach(), -1),
    saves=["freqs_cis"],
    samples=_llama4_samples,
    workload=_llama4_workload,
    **_AS_ROPE,
)
def llama4_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply features (2i, 2i + 1) of q and k, as a complex number, by column i of `freqs_cis`.

    q and k are [batch, tokens, heads, head_dim]. The table is [tokens, head_dim / 2], or has the batch or 1 in front.
    It is complex, or real with a last dimension of 2.
    """
    return _turn_llama4(q, k, freqs_cis, 1)


def _check_mrope(call: Call) -> None:
    batch, tokens, pairs = _check_heads(call, "batch", "heads", "tokens", "head_dim")
    check_floating(call, "cos")
    shape, sections = call["cos"].shape, call["mrope_section"]
    if len(shape) != 4 or (shape[0], shape[2]) != (3, tokens) or shape[1] not in (1, batch):
        raise call.error("cos", f"has shape {list(shape)}", f"[3, B, {tokens}, width], where B is 1 or {batch}")
    if shape[3] not in (pairs, 2 * pairs):
        expected = f"one column for each feature (width {2 * pairs}), or one for each pair (width {pairs})"
        raise call.error("cos", f"has width {shape[3]}, which is ambiguous for {2 * pairs} features", expected)
    check_alike(call, "sin", "cos")
    if len(sections) != 3 or any(size < 0 for size in sections) or sum(sections) != pairs:
        raise call.error("mrope_section", f"is {list(sections)}", f"3 sizes that add up to {pairs}, half the head_dim")


def _turn_mrope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: tuple[int, ...], *, transposed: bool = False
) -> tuple[Tensor, Tensor]:
    pairs = sum(sections)
    halves = (0, pairs) if cos.shape[-1] > pairs else (0,)

    def mixed(tables: Tensor) -> Tensor:
        pieces = [tables[i].narrow(-1, start + sum(sections[:i]), sections[i]) for start in halves for i in range(3)]
        return torch.cat(pieces, -1)

    options = mixed(cos), mixed(sin), None, False
    return rotate(q, *options, transposed=transposed), rotate(k, *options, transposed=transposed)


def _mrope_backward(call: Call, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _turn_mrope(grad_q, grad_k, cos.detach(), sin.detach(), call["mrope_section"], transposed=True)


def _mrope(make: Make, heads: tuple[int, int], table: tuple[int, ...], batch: int, *sections: int) -> dict[str, Any]:
    q, k = (make(batch, table[1], count, 2 * sum(sections)).transpose(1, 2) for count in heads)
    return {"q": q, "k": k, "cos": make(3, *table), "sin": make(3, *table), "mrope_section": sections}


def _mrope_samples(make: Make) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "three sections", _mrope(make, (4, 2), (2, 5, 64), 2, 8, 12, 12)
    yield "one half-width table", _mrope(make, (3, 1), (1, 2, 10), 3, 3, 0, 7)
    yield "no tokens", _mrope(make, (2, 1), (2, 0, 8), 2, 2, 1, 1)


def _mrope_workload(make: Make, rows: int, width: int = 128) -> dict[str, Any]:
    pairs, heads = (width + 1) // 2, (32, 8) if width == 128 else (2, 1)
    return _mrope(make, heads, (1, rows, 2 * pairs), 1, pairs - 2 * (3 * pairs // 8), *[3 * pairs // 8] * 2)


@define_op(
    "llm.qwen2vl_mrope",
    check=_check_mrope,
    backward=_mrope_backward,
    saves=["cos", "sin"],
    samples=_mrope_samples,
    workload=_mrope_workload,
    **_AS_ROPE,
)
def qwen2vl_mrope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """rope of the whole head, with [3, batch or 1, tokens, width] tables for time, height and width.

    `mrope_section` is how many pairs take their column from each of the three, in that order. The width is
    head_dim / 2, or head_dim for a column for each feature; then each half of a table has the three sections.
    """
    return _turn_mrope(q, k, cos, sin, mrope_section)
