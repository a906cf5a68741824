"""The kernels named `torch_npu`: its fused ops. Each plan holds its op's documented limits, which CANN punishes."""

from opdock.plugin import Kernel
from opdock_ascend.fused import experts, glu, grouped_mm, rms_norm, rope


def kernels() -> dict[str, Kernel]:
    return {
        "llm.rms_norm": Kernel(rms_norm.plan, rms_norm.forward, rms_norm.backward),
        "llm.fused_add_rms_norm": Kernel(rms_norm.plan, rms_norm.fused_forward, rms_norm.fused_backward),
        "llm.swiglu": Kernel(glu.plan, glu.forward, glu.backward),
        "llm.rope": Kernel(rope.plan, rope.forward, rope.backward),
        "moe.grouped_mm": Kernel(grouped_mm.plan, grouped_mm.forward, grouped_mm.backward),
        "moe.experts": Kernel(experts.plan, experts.forward, experts.backward),
    }
