"""The conformance suite on a GPU: the cuda kernels pass it, and its stream checks catch planted faults."""

import shutil

import pytest

from support import faults
from support.pages import check_cpp_example

pytestmark = pytest.mark.gpu


@pytest.mark.opdock("cuda")
def test_cuda_kernels(opdock_case):
    opdock_case()


@pytest.mark.parametrize(("fault", "case", "message"), faults.STREAM_FAULTS)
def test_a_stream_fault_is_caught(scratch_registry, fault, case, message):
    (failure,) = faults.failures(fault(), "cuda", case)
    assert message in failure.message


def test_that_kernel_passes_without_a_fault(scratch_registry):
    assert list(faults.failures(faults.gated(), "cuda", "stream:*")) == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_contracts_cpp_example(scratch_registry, tmp_path):
    assert {"values", "stream"} <= check_cpp_example(["nvcc", "-arch=native", "-Xcompiler=-fPIC"], tmp_path, "cuda")
