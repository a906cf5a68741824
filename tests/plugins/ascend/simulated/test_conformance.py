"""The project's kernels on the simulator: the cuda plugin's in Triton's interpreter, and the references."""

import pytest

# What torch_npu or torch_musa lacks, or runs on the CPU.
VENDORS_LACK = ["segment_reduce", "index_reduce", "scatter_reduce", "cummax", "_grouped_mm", "sparse_sampled_addmm"]
# The whole suite takes the interpreter most of an hour. Every run has each op's values and gradients, and in fp32
# most other checks but for their largest tensors.
SLOW = (
    r"(?<!linear_cross_entropy):float16:",
    r":(bfloat16|float16|int16):(sizes|strides|frozen|state|nonfinite|opcheck|device|stream):",
    r"(spmm|experts|grouped_mm|rope|norm):(bfloat16:(values|accumulation)|float32:(strides|state)):",
    r"(spmm|experts):float32:\w+:.*(hub|tiles)",
    r"(spmm|sddmm|segment_reduce|experts|grouped_mm|rope|norm|gated_mlp):bfloat16:.*(hub|tiles|ties|wide|many|long)",
    r"(fused_add_rms_norm|geglu):.*:(wide|many-rows)\]",  # rms_norm's and swiglu's kernels
    r"cross_entropy:bfloat16:.*:(sum-over-many-classes|widest)\]",  # as in fp32
    r":float32:(opcheck|stream:(?!late))",
    r":compile:|:frozen:.*widest|:sizes:.*(8192|\d{5})",
    r"moe\.(\w*gather|\w*scatter|grouped_mm|experts):float32:sizes",
    r"llm\.geglu:\w+:(sizes|strides|frozen|state|device|stream)",  # swiglu's kernel
    r"(gat|dot)_attention:|v2_attention:(?!float32:gradients:heads)",  # tests/ops runs these kernels
)


@pytest.mark.thorough(only="|".join(SLOW))
@pytest.mark.opdock("cuda")
def test_cuda_kernels(opdock_case):
    opdock_case()


@pytest.mark.thorough(
    only=":(sizes|opcheck|compile|state|strides|nonfinite|device|frozen|stream(?!:late)):|_attention:bfloat16:(?!gradients:edges)"
)
@pytest.mark.thorough(only=":(inputs|written|determinism|accumulation):")  # the same aten ops; tests/ops checks these
@pytest.mark.opdock("reference", case="*:bfloat16:*")
def test_references_need_only_what_vendors_have(simulator, opdock_case):
    simulator.configure(missing_ops=VENDORS_LACK, host_queue=True, default_stream_is_null=False)
    opdock_case()
