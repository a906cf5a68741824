"""Stands in for torch_musa's extension builder and for the SDK's headers, with g++ as mcc and the host as the GPU."""

import subprocess
import sys
import types

import setuptools
from setuptools.command.build_ext import build_ext

# @ is `cuda` or `musa`. Neither header has a name of the other's, so a name that is not ported does not compile.
RUNTIME = """
#pragma once
#include <cstddef>
#include <cstdint>
#include <utility>
#define __global__
struct dim3 { unsigned x; dim3(unsigned x = 1) : x(x) {} };
inline dim3 blockIdx, blockDim, threadIdx;
typedef struct Stream_st {}* @Stream_t;
enum @Error_t { @Success, @ErrorInvalidResourceHandle };
inline Stream_st current_stream;
inline int32_t aoti_torch_get_current_@_stream(int32_t, void** stream) { *stream = &current_stream; return 0; }

template <class... Args, size_t... I>
void run_thread(void (*kernel)(Args...), void** args, std::index_sequence<I...>) { kernel(*(Args*)args[I]...); }

template <class... Args>
@Error_t @LaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** args, size_t, @Stream_t stream) {
  if (stream != &current_stream) return @ErrorInvalidResourceHandle;
  blockDim = block;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x)
      run_thread(kernel, args, std::index_sequence_for<Args...>());
  return @Success;
}
"""


def write_sdk(folder, vendor):
    folder.mkdir()
    (folder / f"{vendor}_runtime.h").write_text(RUNTIME.replace("@", vendor))
    return folder


class BuildExtension(build_ext):
    """Like torch_musa 2.7.1's, it knows .mu and not .cu, and takes the flags of each compiler from a dict."""

    @classmethod
    def with_options(cls, **options):
        return type("WithOptions", (cls,), {"__init__": lambda self, dist: cls.__init__(self, dist, **options)})

    def build_extensions(self):
        def compile_one(target, source, suffix, common, flags, _):
            own = ["-xc++", "-D__MUSACC__", *flags["mcc"]] if suffix == ".mu" else flags["cxx"]
            subprocess.run(["g++", "-std=c++17", "-fPIC", *common, *own, source, "-o", target], check=True)

        self.compiler.src_extensions = [*self.compiler.src_extensions, ".mu"]
        self.compiler._compile = compile_one
        super().build_extensions()


def install(monkeypatch, sdk):
    def extension(name, sources, **kwargs):
        kwargs.setdefault("include_dirs", []).append(str(sdk))
        kwargs["extra_compile_args"].setdefault("cxx", [])
        kwargs["extra_compile_args"]["mcc"].append("-DOFFLOAD_ARCH")
        return setuptools.Extension(name, sources, language="c++", **kwargs)

    for name in ("torch_musa", "torch_musa.utils", "torch_musa.utils.musa_extension"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.MUSAExtension, module.BuildExtension = extension, BuildExtension
    for name in ("cuda", "hip"):
        monkeypatch.setattr(f"torch.version.{name}", None)


def build(extension, builder):
    """Runs `setup.py build_ext` in the current folder, and returns the library's path."""
    distribution = setuptools.Distribution({"ext_modules": [extension], "cmdclass": {"build_ext": builder}})
    distribution.run_command("build_ext")
    return distribution.get_command_obj("build_ext").get_outputs()[0]
