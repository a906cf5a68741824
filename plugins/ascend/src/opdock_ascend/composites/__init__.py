"""The kernels named `torch`: index ops in plain PyTorch, kept to what torch_npu runs well.

They sort fp32 keys, as integers are sorted on the NPU's slow scalar CPU. `searchsorted` runs there too, so they count
with `index_add` in int32. They avoid `bincount`, which reads to the host, `histc`, which can miscount, and
`repeat_interleave`, whose output is limited to 2**22 elements.
"""

from opdock.plugin import Kernel
from opdock_ascend.composites import histogram_cumsum, in_edges, replicate_topology, sort


def kernels() -> dict[str, Kernel]:
    return {
        "moe.histogram": Kernel(histogram_cumsum.plan_histogram, histogram_cumsum.histogram),
        "moe.route": Kernel(histogram_cumsum.plan_route, histogram_cumsum.route),
        "moe.inclusive_cumsum": Kernel(lambda call, chip: None, histogram_cumsum.inclusive_cumsum),
        "moe.exclusive_cumsum": Kernel(lambda call, chip: None, histogram_cumsum.exclusive_cumsum),
        "moe.sort": Kernel(lambda call, chip: None, sort.sort),
        "moe.replicate": Kernel(replicate_topology.plan_replicate, replicate_topology.replicate),
        "moe.topology": Kernel(replicate_topology.plan_topology, replicate_topology.topology),
        "graph.in_edges": Kernel(in_edges.plan, in_edges.in_edges),
    }
