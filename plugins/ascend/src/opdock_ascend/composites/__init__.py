"""The kernels named `torch`: index ops in plain PyTorch, kept to what torch_npu runs well.

They sort fp32 keys, as integers are sorted on the NPU's slow scalar CPU. They avoid `bincount`, which reads to the
host, `histc`, which can miscount, and `repeat_interleave`, whose output is limited to 2**22 elements.
"""

from opdock.plugin import Kernel
from opdock_ascend.composites import counting, neighbours, sorting, spreading


def kernels() -> dict[str, Kernel]:
    return {
        "moe.histogram": Kernel(counting.plan, counting.histogram),
        "moe.route": Kernel(counting.plan, counting.route),
        "moe.inclusive_cumsum": Kernel(lambda call, chip: None, counting.inclusive_cumsum),
        "moe.exclusive_cumsum": Kernel(lambda call, chip: None, counting.exclusive_cumsum),
        "moe.sort": Kernel(lambda call, chip: None, sorting.sort),
        "moe.replicate": Kernel(spreading.plan_replicate, spreading.replicate),
        "moe.topology": Kernel(spreading.plan_topology, spreading.topology),
        "graph.in_edges": Kernel(neighbours.plan, neighbours.in_edges),
    }
