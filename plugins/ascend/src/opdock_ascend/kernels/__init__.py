"""The Triton-Ascend kernels. Importing this package imports no Triton; `kernels` does.

`device` has the code for the vector cores. Each other module plans an op's tiles and launches them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opdock.plugin import Call, Chip, Kernel


def kernels() -> dict[str, Kernel]:
    """The kernel of each op, by the op's name."""
    from opdock_ascend.kernels import (
        cross_entropy,
        embedding,
        fused_linear_cross_entropy,
        fused_linear_distillation,
        fused_linear_log_probs,
        gated_rms_norm,
        gather_scatter,
        glu,
        rms_norm,
        rope,
        tvd,
    )
    from opdock_ascend.kernels.graph import attention, edge_softmax, sddmm, spmm
    from opdock_ascend.kernels.launch import refusal
    from opdock_ascend.kernels.layouts import in_plain_format

    def on_plain(step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def run(*args: Any) -> Any:
            return step(*[in_plain_format(value) if isinstance(value, Tensor) else value for value in args])

        return run

    def kernel(plan: Callable[[Call, Chip], Any], forward: Callable[..., Any], backward: Callable[..., Any]) -> Kernel:
        return Kernel(lambda call, chip: refusal(call, chip) or plan(call, chip), on_plain(forward), on_plain(backward))

    return {
        "llm.rms_norm": kernel(rms_norm.plan, rms_norm.rms_norm, rms_norm.rms_norm_backward),
        "llm.fused_add_rms_norm": kernel(
            rms_norm.plan, rms_norm.fused_add_rms_norm, rms_norm.fused_add_rms_norm_backward
        ),
        "llm.gated_rms_norm": kernel(gated_rms_norm.plan, gated_rms_norm.forward, gated_rms_norm.backward),
        "llm.swiglu": kernel(glu.plan, glu.forward, glu.backward),
        "llm.geglu": kernel(glu.plan, glu.forward, glu.backward),
        "llm.rope": kernel(rope.plan, rope.rope, rope.rope_backward),
        "llm.llama4_rope": kernel(rope.plan, rope.llama4_rope, rope.llama4_rope_backward),
        "llm.qwen2vl_mrope": kernel(rope.plan, rope.qwen2vl_mrope, rope.qwen2vl_mrope_backward),
        "llm.embedding": kernel(embedding.plan, embedding.forward, embedding.backward),
        "llm.tvd": kernel(tvd.plan, tvd.forward, tvd.backward),
        "llm.cross_entropy": kernel(cross_entropy.plan, cross_entropy.forward, cross_entropy.backward),
        "llm.fused_linear_cross_entropy": kernel(
            fused_linear_cross_entropy.plan, fused_linear_cross_entropy.forward, fused_linear_cross_entropy.backward
        ),
        "llm.fused_linear_log_probs": kernel(
            fused_linear_log_probs.plan, fused_linear_log_probs.forward, fused_linear_log_probs.backward
        ),
        "llm.fused_linear_distillation": kernel(
            fused_linear_distillation.plan, fused_linear_distillation.forward, fused_linear_distillation.backward
        ),
        "moe.gather": kernel(gather_scatter.plan, gather_scatter.gather, gather_scatter.gather_backward),
        "moe.padded_gather": kernel(
            gather_scatter.plan, gather_scatter.padded_gather, gather_scatter.padded_gather_backward
        ),
        "moe.binned_gather": kernel(
            gather_scatter.plan, gather_scatter.binned_gather, gather_scatter.binned_gather_backward
        ),
        "moe.scatter": kernel(gather_scatter.plan, gather_scatter.scatter, gather_scatter.scatter_backward),
        "moe.padded_scatter": kernel(
            gather_scatter.plan, gather_scatter.padded_scatter, gather_scatter.padded_scatter_backward
        ),
        "moe.binned_scatter": kernel(
            gather_scatter.plan, gather_scatter.binned_scatter, gather_scatter.binned_scatter_backward
        ),
        "graph.spmm": kernel(spmm.plan, spmm.spmm, spmm.spmm_backward),
        "graph.segment_reduce": kernel(spmm.plan, spmm.segment_reduce, spmm.segment_reduce_backward),
        "graph.gat_attention": kernel(attention.plan, attention.gat_attention, attention.gat_attention_backward),
        "graph.dot_attention": kernel(attention.plan, attention.dot_attention, attention.dot_attention_backward),
        "graph.sddmm": kernel(sddmm.plan, sddmm.forward, sddmm.backward),
        "graph.edge_softmax": kernel(edge_softmax.plan, edge_softmax.edge_softmax, edge_softmax.edge_softmax_backward),
        "graph.segment_softmax": kernel(
            edge_softmax.plan, edge_softmax.segment_softmax, edge_softmax.segment_softmax_backward
        ),
    }
