"""The project's kernels on the simulator: the cuda plugin's in Triton's interpreter, and the references."""

import pytest

# What torch_npu or torch_musa lacks, or runs on the CPU.
VENDORS_LACK = ["segment_reduce", "index_reduce", "scatter_reduce", "cummax", "_grouped_mm", "sparse_sampled_addmm"]


@pytest.mark.opdock("cuda")
def test_cuda_kernels(opdock_case):
    opdock_case()


@pytest.mark.opdock("reference", case="*:bfloat16:*")
def test_references_need_only_what_vendors_have(simulator, opdock_case):
    simulator.configure(missing_ops=VENDORS_LACK, host_queue=True, default_stream_is_null=False)
    opdock_case()
