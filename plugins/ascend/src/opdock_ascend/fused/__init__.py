"""The kernels named `torch_npu`: its fused ops. Each plan holds its op's documented limits, which CANN punishes."""

from opdock.plugin import Kernel
from opdock_ascend.fused import experts, glu, grouped, norm, rotary


def kernels() -> dict[str, Kernel]:
    return {
        "llm.rms_norm": Kernel(norm.plan, norm.forward, norm.backward),
        "llm.fused_add_rms_norm": Kernel(norm.plan, norm.fused_forward, norm.fused_backward),
        "llm.swiglu": Kernel(glu.plan, glu.forward, glu.backward),
        "llm.rope": Kernel(rotary.plan, rotary.forward, rotary.backward),
        "moe.grouped_mm": Kernel(grouped.plan, grouped.forward, grouped.backward),
        "moe.experts": Kernel(experts.plan, experts.forward, experts.backward),
    }
