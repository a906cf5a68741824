"""A stable-ABI extension written for CUDA serves simulated musa tensors once it is ported, and not before."""

import os
import shutil
import subprocess

import pytest
import torch
from torch.utils import cpp_extension

from opdock_musa import extension
from plugins.musa import builder

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"),
    pytest.mark.skipif(torch.__version__ < "2.10", reason="needs the stable ABI of torch 2.10"),
]
SOURCE = """
#include <cuda_runtime.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

__global__ void axpy_kernel(const float* x, const float* y, float a, float* out, int64_t count) {
  int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < count) out[i] = a * x[i] + y[i];
}

Tensor axpy(Tensor x, Tensor y, double alpha) {
  STD_TORCH_CHECK(x.is_cuda() && y.device().is_cuda(), "axpy needs CUDA tensors");
  Tensor out = torch::stable::empty_like(x);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  void *xs = x.data_ptr(), *ys = y.data_ptr(), *outs = out.data_ptr();
  float a = alpha;
  int64_t count = x.numel();
  void* args[] = {&xs, &ys, &a, &outs, &count};
  cudaError_t status = cudaLaunchKernel(axpy_kernel, (count + 255) / 256, 256, args, 0, (cudaStream_t)stream);
  STD_TORCH_CHECK(status == cudaSuccess, "cudaLaunchKernel failed");
  return out;
}

STABLE_TORCH_LIBRARY(NAME, m) { m.def("axpy(Tensor x, Tensor y, float alpha) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(
    NAME,  // the key is on the next line
    CUDA,
    m) {
  m.impl("axpy", TORCH_BOX(&axpy));
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: (tmp_path / "axpy.cu").write_text(SOURCE.replace("NAME", name))


def test_ported_it_gives_the_right_values(source, tmp_path, monkeypatch, capsys):
    source("ported")
    builder.install(monkeypatch, builder.write_sdk(tmp_path / "sdk", "musa"))
    made = extension.CUDAExtension(
        "axpy",
        ["axpy.cu"],
        include_dirs=cpp_extension.include_paths(),
        library_dirs=cpp_extension.library_paths(),
        libraries=["torch_cpu"],
    )
    torch.ops.load_library(os.path.abspath(builder.build(made, extension.BuildExtension)))
    assert "warning" not in capsys.readouterr().err

    x, y = torch.randn(2, 7, 101)
    out = torch.ops.ported.axpy(x.to("musa"), y.to("musa"), 2.5)
    assert out.device.type == "musa"
    torch.testing.assert_close(out.cpu(), (2.5 * x.double() + y.double()).float())
    with pytest.raises(RuntimeError, match="axpy needs CUDA tensors"):  # the check is ported, and its message is not
        torch.ops.ported.axpy(x.to("musa"), y, 2.5)


def test_unported_it_finds_no_kernel(source, tmp_path):
    source("unported")
    folders = [builder.write_sdk(tmp_path / "sdk", "cuda"), *cpp_extension.include_paths()]
    flags = [*(f"-I{folder}" for folder in folders), *(f"-L{folder}" for folder in cpp_extension.library_paths())]
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-xc++", "axpy.cu", *flags, "-ltorch_cpu", "-o", "axpy.so"]
    subprocess.run(command, check=True)
    torch.ops.load_library(tmp_path / "axpy.so")
    assert torch._C._dispatch_has_kernel_for_dispatch_key("unported::axpy", "CUDA")
    x = torch.ones(3, device="musa")
    with pytest.raises(NotImplementedError, match=r"unported::axpy.* from the 'musa' backend"):
        torch.ops.unported.axpy(x, x, 2.5)
