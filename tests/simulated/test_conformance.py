"""The project's kernels on the simulator: the cuda plugin's in Triton's interpreter, and the references."""

import re

import pytest

# What torch_npu or torch_musa lacks, or runs on the CPU.
VENDORS_LACK = ["segment_reduce", "index_reduce", "scatter_reduce", "cummax", "_grouped_mm", "sparse_sampled_addmm"]
# These would take the interpreter half an hour, and add little to what bf16, fp32 and the smaller sizes show.
LEFT_TO_A_GPU = re.compile(
    r"moe\.(\w*gather|\w*scatter|grouped_mm|experts):(float16|float32:sizes|\w+:sizes:.*\d{5})"
    r"|graph\.\w+:(float16|bfloat16:(strides|nonfinite|sizes|frozen|state)|float32:sizes:.*(8192|\d{5}))"
    r"|llm\.(?!fused_linear)\w+:float16|llm\.rope:(float32:sizes:65537|\w+:frozen:.*widest)"
    r"|llm\.(\w+_m?rope|embedding|tvd|\w*cross_entropy):(\w*16:(strides|sizes)|float32:sizes:(65537|width-32768))"
)


@pytest.mark.opdock("cuda")
def test_cuda_kernels(opdock_case, request):
    if LEFT_TO_A_GPU.search(request.node.name):
        pytest.skip("slow in Triton's interpreter; tests/cuda and `opdock check --simulate` run it")
    opdock_case()


@pytest.mark.opdock("reference", case="*:bfloat16:*")
def test_references_need_only_what_vendors_have(simulator, opdock_case):
    simulator.configure(missing_ops=VENDORS_LACK, host_queue=True, default_stream_is_null=False)
    opdock_case()
