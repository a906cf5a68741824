"""The Triton-Ascend kernels. Importing this package imports no Triton; `kernels` does.

`device` has the code for the vector cores. Each other module plans an op's tiles and launches them.
"""

from collections.abc import Callable
from typing import Any

from opdock.plugin import Call, Chip, Kernel


def kernels() -> dict[str, Kernel]:
    """The kernel of each op, by the op's name."""
    from opdock_ascend.kernels import distance, embedding, entropy, glu, linear_entropy, norm, permute, rotary
    from opdock_ascend.kernels.graph import aggregate, edgewise, softmax
    from opdock_ascend.kernels.launch import refusal

    def kernel(plan: Callable[[Call, Chip], Any], forward: Callable[..., Any], backward: Callable[..., Any]) -> Kernel:
        return Kernel(lambda call, chip: refusal(call, chip) or plan(call, chip), forward, backward)

    return {
        "llm.rms_norm": kernel(norm.plan, norm.rms_norm, norm.rms_norm_backward),
        "llm.fused_add_rms_norm": kernel(norm.plan, norm.fused_add_rms_norm, norm.fused_add_rms_norm_backward),
        "llm.swiglu": kernel(glu.plan, glu.forward, glu.backward),
        "llm.geglu": kernel(glu.plan, glu.forward, glu.backward),
        "llm.rope": kernel(rotary.plan, rotary.rope, rotary.rope_backward),
        "llm.llama4_rope": kernel(rotary.plan, rotary.llama4_rope, rotary.llama4_rope_backward),
        "llm.qwen2vl_mrope": kernel(rotary.plan, rotary.qwen2vl_mrope, rotary.qwen2vl_mrope_backward),
        "llm.embedding": kernel(embedding.plan, embedding.forward, embedding.backward),
        "llm.tvd": kernel(distance.plan, distance.forward, distance.backward),
        "llm.cross_entropy": kernel(entropy.plan, entropy.forward, entropy.backward),
        "llm.fused_linear_cross_entropy": kernel(linear_entropy.plan, linear_entropy.forward, linear_entropy.backward),
        "moe.gather": kernel(permute.plan, permute.gather, permute.gather_backward),
        "moe.padded_gather": kernel(permute.plan, permute.padded_gather, permute.padded_gather_backward),
        "moe.binned_gather": kernel(permute.plan, permute.binned_gather, permute.binned_gather_backward),
        "moe.scatter": kernel(permute.plan, permute.scatter, permute.scatter_backward),
        "moe.padded_scatter": kernel(permute.plan, permute.padded_scatter, permute.padded_scatter_backward),
        "moe.binned_scatter": kernel(permute.plan, permute.binned_scatter, permute.binned_scatter_backward),
        "graph.spmm": kernel(aggregate.plan, aggregate.spmm, aggregate.spmm_backward),
        "graph.segment_reduce": kernel(aggregate.plan, aggregate.segment_reduce, aggregate.segment_reduce_backward),
        "graph.sddmm": kernel(edgewise.plan, edgewise.forward, edgewise.backward),
        "graph.edge_softmax": kernel(softmax.plan, softmax.edge_softmax, softmax.edge_softmax_backward),
        "graph.segment_softmax": kernel(softmax.plan, softmax.segment_softmax, softmax.segment_softmax_backward),
    }
