"""The transformer ops' workloads, in bf16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Workload
from benchmarks.peers import LIGER_CUTE, Peers, optional
from opdock.ops import llm

EPS, CLASSES = 1e-6, 128256  # Llama 3's vocabulary
_SECTIONS = (16, 24, 24)
_BYTES = torch.bfloat16.itemsize


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def peers(
    plain: Callable[..., Any], liger: str, *liger_args: Any, aten: Any = None, module: str = "functional"
) -> Peers:
    """Eager PyTorch (its fused op, where it has one), torch.compile with static shapes, and Liger with its defaults."""
    found = {"aten": aten or plain, "compile": torch.compile(plain, dynamic=False, fullgraph=True)}
    name = f"liger_kernel.transformers.{module}:liger_{liger}"
    return found | optional("liger", name, lambda function, *inputs: function(*inputs, *liger_args))


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = widened(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * weight


def aten_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def after_add(norm: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def fused(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, weight), total

    return fused


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def plain_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def plain_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turn(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]

    return turn(q), turn(k)


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [random(*shape).requires_grad_() for shape in shapes]


def _rms_norm(rows: int, width: int, target: float | None = None) -> Workload:
    inputs = partial(_leaves, (rows, width), (width,))
    others = peers(plain_rms_norm, "rms_norm", EPS, aten=aten_rms_norm)
    if target:
        others |= optional("quack", "quack:rmsnorm", lambda f, *x: f(*x, eps=EPS))
        others |= optional("liger cute", f"{LIGER_CUTE}:LigerRMSNormFunction.apply", lambda f, *x: f(*x, EPS))
    least = 5 * rows * width * _BYTES
    return Workload(f"rms_norm {rows}x{width}", inputs, llm.rms_norm, plain_rms_norm, others, least, target)


def _fused_add_rms_norm(rows: int, width: int, target: float) -> Workload:
    inputs, plain = partial(_leaves, (rows, width), (rows, width), (width,)), after_add(plain_rms_norm)
    others = peers(plain, "fused_add_rms_norm", EPS, aten=after_add(aten_rms_norm))
    others |= optional("quack", "quack:rmsnorm", lambda f, x, r, w: f(x, w, residual=r, eps=EPS, prenorm=True))
    least = 8 * rows * width * _BYTES
    return Workload(f"fused_add_rms_norm {rows}x{width}", inputs, llm.fused_add_rms_norm, plain, others, least, target)


def plain_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (plain_rms_norm(x, weight) * F.silu(widened(gate))).to(x.dtype)


def _gated_rms_norm(rows: int, width: int) -> Workload:
    inputs, plain = partial(_leaves, (rows, width), (rows, width), (width,)), plain_gated_rms_norm
    others: Peers = {
        "aten": lambda x, gate, weight: aten_rms_norm(x, weight) * F.silu(gate),
        "compile": torch.compile(plain, dynamic=False, fullgraph=True),
    }
    least = 8 * rows * width * _BYTES
    return Workload(f"gated_rms_norm {rows}x{width}", inputs, llm.gated_rms_norm, plain, others, least, None)


def _glu(name: str, plain: Callable[..., Tensor], rows: int, width: int, target: float) -> Workload:
    inputs, least = partial(_leaves, (rows, width), (rows, width)), 8 * rows * width * _BYTES
    others = peers(plain, name)
    if name == "swiglu":
        others |= optional("liger cute", f"{LIGER_CUTE}:LigerSiLUMulFunction.apply")
    return Workload(f"{name} {rows}x{width}", inputs, getattr(llm, name), plain, others, least, target)


def _rope(batch: int, tokens: int, q_heads: int, k_heads: int, dim: int, target: float | None = None) -> Workload:
    def inputs() -> list[Tensor]:
        q, k = (random(batch, tokens, heads, dim).transpose(1, 2).requires_grad_() for heads in (q_heads, k_heads))
        angles = 3 * random(1, tokens, dim // 2).repeat(1, 1, 2)
        return [q, k, angles.cos(), angles.sin()]

    name, least = (
        f"rope {batch}x{tokens}, {q_heads}+{k_heads} heads of {dim}",
        4 * batch * tokens * (q_heads + k_heads) * dim * _BYTES,
    )
    others = peers(plain_rope, "rope")
    if target:
        others |= optional("liger cute", f"{LIGER_CUTE}:LigerRopeFunction.apply")
    return Workload(name, inputs, llm.rope, plain_rope, others, least, target)


def _plain_llama4_rope(q: Tensor, k: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """In real arithmetic, which torch.compile can fuse."""
    cos, sin = torch.view_as_real(table)[:, :, None].unbind(-1)

    def turn(x: Tensor) -> Tensor:
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2).to(x.dtype)

    return turn(q), turn(k)


def _plain_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def mixed(tables: Tensor) -> Tensor:
        return torch.cat([part[i % 3] for i, part in enumerate(tables.split(2 * _SECTIONS, -1))], -1)

    return plain_rope(q, k, mixed(cos), mixed(sin))


def _other_rotary_ops(batch: int, tokens: int, target: float) -> Iterator[Workload]:
    def heads() -> list[Tensor]:
        return [random(batch, tokens, count, 128) for count in (32, 8)]

    def llama4_inputs() -> list[Tensor]:
        return [*(x.requires_grad_() for x in heads()), (3j * random(1, tokens, 64).float()).exp()]

    def mrope_inputs() -> list[Tensor]:
        angles = 3 * random(3, batch, tokens, 64).repeat(1, 1, 1, 2)
        return [*(x.transpose(1, 2).requires_grad_() for x in heads()), angles.cos(), angles.sin()]

    size, least = f"{batch}x{tokens}, 32+8 heads of 128", 4 * batch * tokens * 40 * 128 * _BYTES
    others = peers(_plain_llama4_rope, "llama4_text_rotary_pos_emb", module="llama4_rope")
    yield Workload(f"llama4_rope {size}", llama4_inputs, llm.llama4_rope, _plain_llama4_rope, others, least, target)
    ours, others = partial(llm.qwen2vl_mrope, mrope_section=_SECTIONS), peers(_plain_mrope, "qwen2vl_mrope", _SECTIONS)
    yield Workload(f"qwen2vl_mrope {size}", mrope_inputs, ours, _plain_mrope, others, least, target)


def workloads() -> Iterator[Workload]:
    """The ops of a Llama's layer, which QuACK and Liger's CuTe kernels have too."""
    yield _rms_norm(16384, 4096, target=1.3)
    yield _fused_add_rms_norm(16384, 4096, target=1.2)
    yield _glu("swiglu", plain_swiglu, 16384, 14336, target=0.98)
    yield _rope(4, 4096, 32, 8, 128, target=1.3)


def family_workloads() -> Iterator[Workload]:
    yield _gated_rms_norm(524288, 128)  # Qwen3.5's linear attention


def more_workloads() -> Iterator[Workload]:
    yield _glu("geglu", plain_geglu, 16384, 14336, target=0.98)
    yield from _other_rotary_ops(4, 4096, target=1.2)
    # Other shapes, to show that the above are no lucky points.
    yield _rms_norm(524288, 128)
    yield _rms_norm(16384, 5120)
    yield _rms_norm(16384, 4099)
    yield _rms_norm(512, 131072)
    yield _rope(16, 4096, 9, 3, 64)
