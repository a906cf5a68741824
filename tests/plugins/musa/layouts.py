"""Lays the simt kernels out for a MUSA chip, and prints one JSON line for each launch.

MUSA's compiler is not here, but it shares with NVIDIA's the passes that spread a tile over threads and allot shared
memory. This runs those with the chip's warp size and no matrix unit, and stops before any code is made.

Run as a module, without TRITON_INTERPRET: plugins.musa.layouts CHIP FAMILY:TOKENS...
"""

import json
import os
import sys
import tempfile

import torch
import triton
from triton._C.libtriton import ir, passes
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from opdock import simt
from opdock_musa import profile
from plugins.cuda import compile_ahead
from plugins.cuda.compile_ahead import make
from plugins.musa import helpers

IS_3_2 = triton.__version__.startswith("3.2.")


def allot_shared_memory(module, metadata):
    manager = ir.pass_manager(module.context)
    passes.convert.add_scf_to_cf(manager)
    passes.ttgpuir.add_allocate_shared_memory(manager)
    manager.run(module, *(() if IS_3_2 else ("allot",)))
    prefix = "triton_gpu" if IS_3_2 else "ttg"
    metadata |= {"name": "", "shared": module.get_int_attr(f"{prefix}.shared")}
    metadata["lanes"] = module.get_int_attr(f"{prefix}.threads-per-warp")
    return b""


def retarget(warp_size):
    backend, convert = backends["nvidia"].compiler, passes.ttir.add_convert_to_ttgpuir
    add_stages = backend.add_stages

    def add_fewer_stages(self, stages, *args):
        add_stages(self, stages, *args)
        del stages["llir"], stages["ptx"]
        stages["cubin"] = allot_shared_memory

    backend.add_stages = add_fewer_stages
    # The passes take their matrix unit from the module, and sm_61 has none. The target's sm_80 has loads pipelined.
    passes.ttir.add_convert_to_ttgpuir = lambda pm, _, warps, lanes, ctas: convert(
        pm, "cuda:61", warps, warp_size, ctas
    )
    triton.runtime.driver.set_active(compile_ahead.AbsentDriver(GPUTarget("cuda", 80, warp_size)))


class LayOut(simt.Launch):
    def through_triton(self, tensors):
        compiled = self.kernel.run(*tensors, *self.scalars, grid=self.grid, warmup=True, **self.keywords)
        line = {"case": compile_ahead.CompileOnly.case, "launch": repr(self), "warps": self.warps}
        line |= {"lanes": compiled.metadata.lanes, "shared_bytes": compiled.metadata.shared}
        print(json.dumps(line | {"votes": "tt.histogram" in compiled.asm["ttir"]}), flush=True)


def extreme_cases(tokens):
    """What the other families lack: the widest rows, fp32 products, and the most bins."""
    ids, weights = make(tokens, 2, dtype=torch.int64), make(tokens, 2)
    x, gate_up, down = (make(*shape, dtype=torch.float32) for shape in ((tokens, 512), (4, 512, 512), (4, 512, 256)))
    yield "llm.rms_norm", "16384", (make(tokens, 16384), make(16384))
    yield "moe.experts", "fp32", (x, gate_up, down, ids, weights.float())
    yield "moe.route", "2048 experts", (ids, 2048)
    yield "moe.histogram", "1024 bins", (ids.view(-1), 1024)


def main(table, *families):
    chip = helpers.CHIPS[table] | {"native_bf16": True}  # the cases' bf16 stands for fp16 too
    retarget(chip["warp_size"])
    for family in families:
        name, tokens = family.split(":")
        cases = (compile_ahead.FAMILIES | {"extremes": extreme_cases})[name](int(tokens))
        compile_ahead.launch_all(cases, profile.kernels(LayOut), chip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # these kernels have no code, and must not be found by a real launch
        os.environ["TRITON_CACHE_DIR"] = cache
        main(*sys.argv[1:])
