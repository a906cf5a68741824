"""Compiles the rocm plugin's kernels for one of its chips, and prints one JSON line for each launch.

Run as a module, without TRITON_INTERPRET: plugins.rocm.compile_ahead CHIP FAMILY:TOKENS...
"""

import sys

import triton
from triton.backends.compiler import GPUTarget

from opdock.runtime.plugins import registry
from opdock_rocm.kernels import kernels
from plugins.cuda import compile_ahead

MANIFEST = next(plugin for plugin in registry.installed if plugin.name == "rocm").manifest


def main(table, *families):
    chip = MANIFEST.chips[table]
    target = GPUTarget("hip", chip["architecture"], chip["warp_size"])
    triton.runtime.driver.set_active(compile_ahead.AbsentDriver(target))
    for family in families:
        name, tokens = family.split(":")
        cases = compile_ahead.FAMILIES[name](int(tokens))
        compile_ahead.launch_all(cases, kernels(compile_ahead.CompileOnly), chip)


if __name__ == "__main__":
    main(*sys.argv[1:])
