"""`CUDAExtension` and `BuildExtension`, against a stand-in for torch_musa's builder."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch.utils.cpp_extension

from opdock_musa import extension
from plugins.musa import builder as musa_builder

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
PROJECT = {
    "kernel.cu": '#include "cuda_fp16.h"\n#include <lib/status.h>\n#include "../common/near.def"\n'
    "#if defined(__CUDACC__) && defined(USE_MUSA) && !CUDA_VERSION\n"
    "int device() { return status() + near() + OWN + FROM_NVCC + cudaExtra; }\n#endif\n",
    "kernel.cpp": '#include <flag.h>\nint device();\n#if defined(USE_MUSA) && !defined(__CUDACC__)\nextern "C" '
    "int answer() { return device() + flag() + FROM_CXX; }\n#endif\n",
    "cuda_fp16.h": "#define OWN 100\n",
    "include/lib/status.h": "#include <cuda_runtime.h>\ninline int status() { return cudaErrorInvalidResourceHandle; }",
    "../common/near.def": "inline int near() { return 10 + cudaSuccess; }",
    "by flag/flag.h": '#include "cuda_runtime.h"\ninline int flag() { return 100000 + cudaSuccess; }',
    "unused.cu": "cudaInvented();",
}


@pytest.fixture
def musa(tmp_path, monkeypatch):
    musa_builder.install(monkeypatch, musa_builder.write_sdk(tmp_path / "sdk", "musa"))
    for name, text in PROJECT.items():
        (path := Path(os.path.normpath(tmp_path / "project" / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.chdir(tmp_path / "project")


def test_without_torch_musa_they_are_torchs_own():
    from opdock_musa.extension import BuildExtension, CUDAExtension

    assert CUDAExtension is torch.utils.cpp_extension.CUDAExtension
    assert BuildExtension is torch.utils.cpp_extension.BuildExtension
    assert not hasattr(extension, "CppExtension")


def test_a_cuda_build_of_torch_comes_before_a_stray_torch_musa(musa, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert extension.CUDAExtension is torch.utils.cpp_extension.CUDAExtension


def test_a_broken_torch_musa_is_named(musa, monkeypatch):
    monkeypatch.delattr(sys.modules["torch_musa.utils.musa_extension"], "BuildExtension")
    with pytest.raises(ImportError, match="torch_musa is installed, but"):
        from opdock_musa.extension import CUDAExtension  # noqa: F401


@needs_compiler
def test_on_musa_the_build_reads_ported_copies(musa, capsys):
    flags = {"cxx": ["-DFROM_CXX=10000", "-Iby flag"], "nvcc": ["-DFROM_NVCC=1000", "-gencode", "arch=compute_90"]}
    made = extension.CUDAExtension("k", ["kernel.cu", "kernel.cpp"], include_dirs=["include"], extra_compile_args=flags)
    builder = extension.BuildExtension.with_options(musa_mappings={"cudaExtra": "musaSuccess"})
    library = musa_builder.build(made, builder)
    assert ctypes.CDLL(os.path.abspath(library)).answer() == 111111
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "warning" in line)
    assert warning.startswith("kernel.cu:4: warning: CUDA_VERSION")
    assert {name: Path(name).read_text() for name in PROJECT} == PROJECT
    assert made.sources == ["kernel.cu", "kernel.cpp"]
    assert {path.name for path in Path().iterdir()} == {"build", *(name.split("/")[0] for name in PROJECT)} - {".."}

    # The first build's copy of a header that has moved must not hide the header.
    (copy,) = Path("build").rglob("kernel.cu.mu")
    os.utime(copy, (1, 1))
    Path("cuda_fp16.h").unlink()
    Path("include/cuda_fp16.h").write_text("#define OWN 200\n")
    os.utime(library, (1, 1))
    shutil.copy(musa_builder.build(made, builder), "second.so")
    assert ctypes.CDLL(os.path.abspath("second.so")).answer() == 111211
    assert copy.stat().st_mtime == 1


def test_flags_libraries_and_macros_are_translated(musa, capsys):
    nvcc = ["-O3", "-arch=sm_90", "--threads", "4", "-t4", "--use_fast_math", "-Xcompiler", "-fopenmp,-Wall"]
    nvcc += ["-U__CUDA_NO_HALF_OPERATORS__", "-DWITH_CUDA", "--fmad=false"]
    folders, macros = ["include"], [("USE_CUDA", None)]
    made = extension.CUDAExtension(
        "k",
        ["kernel.cu"],
        extra_compile_args=nvcc,
        include_dirs=folders,
        define_macros=macros,
        libraries=["cublas", "m"],
    )
    kept = [
        "-O3",
        "-fopenmp",
        "-Wall",
        "-U__MUSA_NO_HALF_OPERATORS__",
        "-DWITH_CUDA",
        "--fmad=false",
        "-DOFFLOAD_ARCH",
    ]
    assert made.extra_compile_args["mcc"] == kept
    assert "-arch=sm_90, --threads 4, -t4, --use_fast_math\n" in capsys.readouterr().err
    assert (made.libraries, made.define_macros) == (["mublas", "m"], [("USE_CUDA", None), ("USE_MUSA", None)])
    assert (folders, macros, len(nvcc)) == (["include"], [("USE_CUDA", None)], 11)


def test_a_name_in_the_argument_after_its_flag_is_translated(musa):
    nvcc, link = ["-D", "__CUDA_NO_HALF_OPERATORS__=1", "-I", "cublas"], ["-l", "cublas", "-lcudart"]
    made = extension.CUDAExtension("k", ["kernel.cu"], extra_compile_args={"nvcc": nvcc}, extra_link_args=link)
    assert made.extra_compile_args["mcc"][:4] == ["-D", "__MUSA_NO_HALF_OPERATORS__=1", "-I", "cublas"]
    assert made.extra_link_args == ["-l", "mublas", "-lmusart"]


@needs_compiler
def test_each_spelling_of_an_include_flag_is_followed_or_reported(musa, capsys):
    Path("k.cpp").write_text("#include <flag.h>\n#include <lib/status.h>\n")
    flags = ["-isystemby flag", "-idirafter", "include", "-include", "cuda_fp16.h", "-iquote../common"]
    musa_builder.build(extension.CUDAExtension("k", ["k.cpp"], extra_compile_args=flags), extension.BuildExtension)
    warned = [line.split(":")[0] for line in capsys.readouterr().err.splitlines() if "read unported" in line]
    assert warned == ["cuda_fp16.h", "../common"]


def test_flags_for_mcc_replace_those_for_nvcc(musa):
    made = extension.CUDAExtension("k", ["kernel.cu"], extra_compile_args={"nvcc": ["-O1"], "mcc": ["-O2"]})
    assert made.extra_compile_args == {"mcc": ["-O2", "-DOFFLOAD_ARCH"], "cxx": []}


@pytest.mark.parametrize(("source", "words"), [("absent.cu", "absent.cu"), ("large.cu", "8 MiB")])
def test_a_source_that_cannot_be_ported_stops_the_build_with_a_message(musa, source, words):
    with open("large.cu", "wb") as file:
        file.truncate(9 << 20)
    with pytest.raises(SystemExit, match=words):
        musa_builder.build(extension.CUDAExtension("k", [source]), extension.BuildExtension)
