"""Runs Huawei's compiler on kernels, up to where the on-chip buffer (UB) is planned. It needs no NPU and no CANN.

A script for the compiler's own environment, which has no torch. It reads a JSON list of variants, and prints a JSON
list of what is wrong with each: a stage and a message, or null. Only the step after this one, to a binary, needs CANN.
"""

import importlib
import importlib.util
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import types
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.errors import TritonError

ROOT = Path(__file__).parents[3]
PROGRAMS = Path(importlib.util.find_spec("ascendnpuir").origin).parent / "bin"
# What triton-ascend itself passes for these chips.
FLAGS = ["auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile"]
MASKED = re.compile(r"tt\.load %[^\s,]+, %|tt\.store %[^\s,]+, %[^\s,]+, %")
ONE_ROW_GATHER = re.compile(r"tt\.load %[^\s,]+ : tensor<1x")
TILE = re.compile(r"tt\.(?:load|store) .*: (tensor<\d+x(\d+)x!tt\.ptr<[a-z]+(\d+)>>)")


def find_kernel(module, name):
    """The packages above the device code import torch, so they are stood in for."""
    for package in ("opdock_ascend", "opdock_ascend.kernels"):
        stub = sys.modules.setdefault(package, types.ModuleType(package))
        stub.__path__ = [str(ROOT.joinpath("plugins/ascend/src", *package.split(".")))]
    return getattr(importlib.import_module(module), name)


def to_ttir(variant):
    """The kernel as Triton's IR, and the compiler's options."""
    kernel = find_kernel(variant["module"], variant["name"])
    backend, context = ascend.AscendBackend(GPUTarget("npu", variant["soc"], 0)), ir.context()
    options = backend.parse_options({"multibuffer": variant["multibuffer"]})
    ir.load_dialects(context)
    names = [parameter.name for parameter in kernel.params if not parameter.is_constexpr]
    source = ASTSource(kernel, dict(zip(names, variant["types"], strict=True)), dict(variant["constants"]))
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    return str(ascend.make_ttir(module, {"hash": ""}, options)), options


def to_linalg(ttir, options):
    """What Triton-Ascend's adapter hands to Huawei's compiler."""
    metadata = dict(vars(options))
    return ascend._parse_linalg_metadata(ascend.ttir_to_linalg(ttir, metadata, options, named_ops=True), metadata)[0]


def plan_buffers(linalg, variant):
    """The planned module, or None, and the log. Without CANN the exit status is 1 either way."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [PROGRAMS / "bishengir-compile", "kernel.mlir", "-o", "kernel", f"--save-temps={folder}"]
        command += [f"--target={variant['soc']}", f"--enable-auto-multi-buffer={variant['multibuffer']}"]
        command += [f"--enable-{flag}=true" for flag in FLAGS]
        environment = os.environ | {"PATH": str(PROGRAMS)}  # a machine's own CANN has no say
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
        planned = Path(folder, "module.hivm.opt.mlir")
        return planned.read_text() if planned.exists() else None, done.stdout + done.stderr


def with_accesses_converted(ttir):
    """After the adapter's two passes that turn an access whose mask no DMA can follow into one of the whole tile.

    The second reads freed memory for some kernels, and then crashes in one run of a hundred. A small change to the
    kernel gets round that. Here freed memory is poisoned, so that it always crashes, and memory is limited, as it
    would take the poison for a size.
    """
    passes = ["--discrete-mask-access-conversion", "--triton-to-unstructure", "--mlir-disable-threading"]
    return subprocess.run(
        [ascend._get_triton_adapter_opt_path(), *passes],
        input=ttir.encode(),
        capture_output=True,
        check=True,
        timeout=60,
        env={"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    ).stdout.decode()


def misaligned_tile(ttir):
    """The compiler accepts a tile whose rows are not whole blocks of UB, but a device may fault on it."""
    return next((tile for tile, width, bits in TILE.findall(ttir) if int(width) * int(bits) % 256), None)


def fault(variant):
    try:
        ttir, options = to_ttir(variant)
        converted, linalg = with_accesses_converted(ttir), to_linalg(ttir, options)
    except TritonError as error:
        return "frontend", f"{error}\n{error.__cause__ or ''}"
    except subprocess.CalledProcessError as error:
        return "adapter", error.stderr.decode()
    if len(MASKED.findall(converted)) < len(MASKED.findall(ttir)):
        return "mask", "a masked load or store would touch its whole tile"
    if ONE_ROW_GATHER.search(ttir):
        return "one row", "a load with no mask of a tile with one row can lose a term of its address"
    if tile := misaligned_tile(ttir):
        return "alignment", f"the rows of {tile} are no multiple of 32 bytes"
    planned, log = plan_buffers(linalg, variant)
    if overflow := re.search(r"ub overflow, requires \d+ bits.*", log):
        return "overflow", overflow[0]
    if "Ub overflow detected" in log:  # it tried again without multibuffering, which older releases do not
        return "retry", log
    if planned is None:
        return "compiler", log
    return None


if __name__ == "__main__":
    sys.path[0] = str(ROOT / "tests")
    print(json.dumps([fault(variant) for variant in json.load(sys.stdin)]))
