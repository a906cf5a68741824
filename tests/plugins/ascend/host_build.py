"""Builds what Triton-Ascend's adapter makes of a kernel for this machine's CPU, with MLIR 19's own tools.

A script for the compiler's environment: ascend_host_build.py LLVM_BIN FOLDER. For each variant on a line of its input,
it prints the path of a shared library.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from compiler import to_linalg, to_ttir

PASSES = [
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops=true",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand=include-bf16=true",
    "--finalize-memref-to-llvm=use-generic-functions=true",
    *(f"--convert-{dialect}-to-llvm" for dialect in ("math", "arith", "index", "func", "cf")),
    "--reconcile-unrealized-casts",
]
# The lowered code frees nothing. Each program gets its buffers from one pool, filled with NaN.
POOL = r"""
#include <stdlib.h>
#include <string.h>
static void **held;
void *_mlir_memref_to_llvm_alloc(size_t size) {
  void **block = memset(malloc(size + 64), 255, size + 64);
  *block = held;
  held = block;
  return (char *)block + 64;
}
void release(void) {
  for (void **block; (block = held); free(block)) held = *block;
}
"""


def build(variant, tools, folder):
    folder.mkdir()
    (folder / "a.mlir").write_text(re.sub(r".*annotation\.mark.*", "", to_linalg(*to_ttir(variant))))
    (folder / "pool.c").write_text(POOL)
    runtime = next((tools.parent / "lib").glob("libmlir_c_runner_utils.so*"))
    for command in (
        [tools / "mlir-opt", *PASSES, "a.mlir", "-o", "b.mlir"],
        [tools / "mlir-translate", "--mlir-to-llvmir", "b.mlir", "-o", "c.ll"],
        [tools / "llc", "-O1", "--filetype=obj", "--relocation-model=pic", "c.ll", "-o", "d.o"],
        ["cc", "-shared", "-fPIC", "d.o", "pool.c", runtime, "-lm", f"-Wl,-rpath,{runtime.parent}", "-o", "e.so"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return folder / "e.so"


if __name__ == "__main__":
    for number, line in enumerate(sys.stdin):
        print(build(json.loads(line), Path(sys.argv[1]), Path(sys.argv[2], str(number))), flush=True)
