"""rope, and llama4_rope and qwen2vl_mrope, whose tables are first put into its form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Kernel, TensorMeta
from opdock_cpu.library import allocate, run

Pair = tuple[Tensor | None, ...]


def plan(call: Call, chip: Chip) -> Call:
    return call


def _rotate(call: Call, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, is_backward: bool) -> Pair:
    is_llama4, rotary_dim = call.op == "llm.llama4_rope", call.args.get("rotary_dim")
    rotated = q.shape[3] if rotary_dim is None else rotary_dim
    interleaved = is_llama4 or call.args.get("interleaved", False)
    if interleaved and cos.shape[-1] < rotated:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    tokens, width = cos.shape[-2:]
    tables = cos.contiguous(), sin.contiguous(), tokens * width * (cos.numel() > tokens * width), width

    def turned(x: Tensor, meta: TensorMeta | None) -> Tensor | None:
        if meta is None:
            return None
        out: Tensor = allocate(meta)
        x = x if x.stride(3) == 1 else x.contiguous()
        y = out if out.stride(3) == 1 else out.new_empty(out.shape)
        read, written = (x.transpose(1, 2), y.transpose(1, 2)) if is_llama4 else (x, y)
        heads = read, *read.stride()[:3], written, *written.stride()[:3]
        run("rope", *heads, *tables, *read.shape, rotated, interleaved, is_backward)
        return out if y is out else out.copy_(y)

    q_meta, k_meta = call.gradients if is_backward else call.outputs
    return turned(q, q_meta), turned(k, k_meta)


def _llama4_tables(freqs_cis: Tensor) -> Sequence[Tensor]:
    pairs = torch.view_as_real(freqs_cis.resolve_conj()) if freqs_cis.is_complex() else freqs_cis
    return pairs.float().unbind(-1)


def _mrope_table(call: Call, tables: Tensor) -> Tensor:
    sections = call["mrope_section"] * (tables.shape[-1] // sum(call["mrope_section"]))
    return torch.cat([section[i % 3] for i, section in enumerate(tables.split(sections, -1))], -1)


def _mrope(call: Call, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, is_backward: bool) -> Any:
    return _rotate(call, q, k, _mrope_table(call, cos), _mrope_table(call, sin), is_backward=is_backward)


KERNELS = {
    "llm.rope": Kernel(
        plan,
        lambda call, q, k, cos, sin, rotary_dim, interleaved, per_feature: _rotate(
            call, q, k, cos, sin, is_backward=False
        ),
        lambda call, grad_q_out, grad_k_out, cos, sin: _rotate(
            call, grad_q_out, grad_k_out, cos, sin, is_backward=True
        ),
    ),
    "llm.llama4_rope": Kernel(
        plan,
        lambda call, q, k, freqs_cis: _rotate(call, q, k, *_llama4_tables(freqs_cis), is_backward=False),
        lambda call, grad_q_out, grad_k_out, freqs_cis: _rotate(
            call, grad_q_out, grad_k_out, *_llama4_tables(freqs_cis), is_backward=True
        ),
    ),
    "llm.qwen2vl_mrope": Kernel(
        plan,
        lambda call, q, k, cos, sin, mrope_section: _mrope(call, q, k, cos, sin, is_backward=False),
        lambda call, grad_q_out, grad_k_out, cos, sin: _mrope(call, grad_q_out, grad_k_out, cos, sin, is_backward=True),
    ),
}
