"""Each op's plan, and the launch of its programs. A kernel is named for the strategy of the op's own access.

Nothing here imports JAX until it launches, so any machine can plan.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_tpu import steps
from opdock_tpu.kernels import embedding, gather_scatter, glu, rms_norm, spmm


def kernels() -> dict[str, dict[str, Kernel]]:
    def gathers(forward: steps.PlanGather, gradient: steps.PlanScatter = steps.segments) -> dict[str, Kernel]:
        return {
            "llm.embedding": _kernel(partial(embedding.plan, forward, gradient), embedding.forward, embedding.backward),
            "moe.gather": _kernel(
                partial(gather_scatter.plan_gather, forward, gradient),
                gather_scatter.gather,
                gather_scatter.gather_backward,
            ),
        }

    def scatter(forward: steps.PlanScatter) -> dict[str, Kernel]:
        plan = partial(gather_scatter.plan_scatter, forward)
        return {"moe.scatter": _kernel(plan, gather_scatter.scatter, gather_scatter.scatter_backward)}

    return {
        "one_hot": gathers(partial(steps.gather, read="one_hot"), steps.one_hot_add) | scatter(steps.one_hot_add),
        "one_hot_gather": gathers(partial(steps.gather, read="one_hot")),
        "row_dma": gathers(partial(steps.gather, read="row_dma")),
        "slab_dma": gathers(partial(steps.gather, read="slab_dma")),
        "sparse_core": gathers(steps.sparse_core_gather),
        "segments": {
            **scatter(steps.segments),
            "graph.segment_reduce": _kernel(
                spmm.plan_segment_reduce, spmm.segment_reduce, spmm.segment_reduce_backward
            ),
            "graph.spmm": _kernel(spmm.plan_spmm, spmm.spmm, spmm.spmm_backward),
        },
        "blocks": {
            "llm.rms_norm": _kernel(rms_norm.plan, rms_norm.forward, rms_norm.backward),
            "llm.swiglu": _kernel(glu.plan, glu.forward, glu.backward),
        },
    }


def _kernel(plan: Callable[[Call, Chip], Any], forward: Callable[..., Any], backward: Callable[..., Any]) -> Kernel:
    def plan_or_refuse(call: Call, chip: Chip) -> Any:
        try:
            return plan(call, chip)
        except steps.NoPlan as reason:
            return Refusal(str(reason))

    return Kernel(plan_or_refuse, forward, backward)
