"""Ascend on the simulator: its runtime, the aten ops that it lacks, and stand-ins for torch_npu's fused ops."""

from typing import Any

# torch_npu has no kernel for these and copies through the CPU, or documents them as unsupported or inexact.
MISSING_OPS = (
    "_convert_indices_from_coo_to_csr",
    "_grouped_mm",
    "_segment_reduce_backward",
    "histc",
    "index_reduce",
    "index_reduce_",
    "scatter_reduce",
    "scatter_reduce_",
    "segment_reduce",
    "sparse_sampled_addmm",
)

_prepared = False


def prepare(simulator: Any) -> None:
    global _prepared
    from opdock_ascend import stand_ins

    simulator.configure(missing_ops=MISSING_OPS, host_queue=True, default_stream_is_null=False)
    if not _prepared:
        stand_ins.install(simulator)
    _prepared = True


def is_prepared() -> bool:
    return _prepared
