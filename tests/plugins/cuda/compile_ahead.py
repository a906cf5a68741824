"""Compiles the cuda plugin's kernels for a GPU that is not here, and prints one JSON line for each launch.

Run as a script, without TRITON_INTERPRET: compile_ahead.py FAMILY,... BACKEND ARCH WARP_SIZE SHARED_MEMORY TOKENS...
With VARIANTS=few, it compiles a kernel again only for another named choice, such as an activation.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from opdock import simt
from opdock.plugin import Refusal
from opdock.runtime.plugins.simt_ops import simt_ops
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import CATALOGUE
from opdock_cuda import kernels as cuda_kernels
from opdock_cuda import triton_compat

ONE_OF_EACH = "one variant of each kernel"  # of attention's nine, which take a second each
_choices = set()


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources(compiled):
    found = {"shared_bytes": compiled.metadata.shared}
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        spilled = int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1])
        return found | {"spilled_bytes": spilled, "wide_stores": bool(re.search("store_(dwordx4|b128)", text))}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        text = subprocess.check_output([tool, "--dump-resource-usage", cubin.name], text=True)
    registers, spilled = (int(re.search(rf"{field}:(\d+)", text)[1]) for field in ("REG", "STACK"))
    return found | {
        "registers": registers,
        "spilled_bytes": spilled,
        "wide_stores": bool(re.search(r"st.global(.cs)?.v4|cp.async.bulk.tensor.3d.global", compiled.asm["ptx"])),
    }


class CompileOnly(simt.Launch):
    case = ""

    def through_triton(self, tensors):
        if self.case.endswith(ONE_OF_EACH) and (self.constants.get("CHUNKS") or self.constants.get("SOFTMAX") is False):
            return
        choice = self.kernel.fn, *(value for value in self.constants.values() if isinstance(value, str))
        if choice in _choices and os.environ.get("VARIANTS") == "few":
            return
        _choices.add(choice)
        compiled = self.kernel.run(*tensors, *self.scalars, grid=self.grid, warmup=True, **self.keywords)
        names = self.kernel.arg_names
        in_order = names[len(tensors) + len(self.scalars) :] == list(self.constants)
        line = {"case": self.case, "launch": repr(self), "hash": compiled.hash, "arguments_in_order": in_order}
        line |= {"kernel": f"{self.kernel.fn.__module__}.{self.kernel.fn.__name__}", "triton": triton.__version__}
        print(json.dumps(line | resources(compiled)), flush=True)


class WithoutProducts(TorchFunctionMode):
    """Nothing reads the values of torch's products between the launches, and a head's take a CPU many seconds."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.mm, torch.addmm) and "out" in kwargs:
            return kwargs["out"]
        if function is torch.Tensor.matmul and args[1].ndim == 2:
            return args[0].new_empty(*args[0].shape[:-1], args[1].shape[1])
        return function(*args, **kwargs)


def make(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def llm_cases(tokens):
    def heads(count, dim):
        return make(2, tokens, count, dim).transpose(1, 2)

    yield "llm.rms_norm", "4096", (make(tokens, 4096), make(4096))
    yield "llm.rms_norm", "heads", (heads(8, 128), make(128))
    yield "llm.rms_norm", "wide and odd", (make(tokens, 70001), make(70001))
    yield "llm.fused_add_rms_norm", "8192", (make(tokens, 8192), make(tokens, 8192), make(8192))
    yield (
        "llm.fused_add_rms_norm",
        "fp32",
        [make(*s, dtype=torch.float32) for s in ((tokens, 8192), (tokens, 8192), (8192,))],
    )
    yield "llm.gated_rms_norm", "heads", (make(32 * tokens, 128), make(32 * tokens, 128), make(128))
    yield "llm.gated_rms_norm", "widest", (make(tokens, 8192), make(tokens, 8192), make(8192), 1e-6, "sigmoid", "none")
    yield "llm.swiglu", "contiguous", (make(tokens, 14336), make(tokens, 14336))
    yield "llm.geglu", "halves", make(tokens, 2 * 1000).chunk(2, -1)
    yield "llm.rope", "llama", (heads(32, 128), heads(8, 128), make(1, tokens, 128), make(1, tokens, 128))
    yield "llm.rope", "half-width", (heads(32, 128), heads(8, 128), make(tokens, 64), make(tokens, 64), 128)
    yield "llm.rope", "partial", (heads(8, 96), heads(8, 96), make(tokens, 32), make(tokens, 32), 64, True)
    yield "llm.rope", "cohere", (heads(64, 128), heads(8, 128), *make(2, tokens, 128), None, True, True)


def moe_cases(tokens):
    ids, weights = make(tokens, 2, dtype=torch.int64), make(tokens, 2)
    indices, bins = make(2 * tokens, dtype=torch.int32), make(4, dtype=torch.int32)
    x, rows, gate_up, down = make(tokens, 512), make(2 * tokens, 512), make(4, 512, 512), make(4, 512, 256)
    yield "moe.experts", "plain", (x, gate_up, down, ids, weights)
    yield "moe.padded_scatter", "plain", (rows, indices, indices, weights.view(-1), bins, bins, 2)


def other_moe_cases(tokens):
    ids, indices, bins = make(tokens, 2, dtype=torch.int64), make(tokens, dtype=torch.int32), make(4, dtype=torch.int32)
    x, gate_up, down = make(tokens, 320), make(4, 320, 640).mT, make(4, 320, 320).mT
    yield (
        "moe.experts",
        "gpt-oss",
        (x, gate_up, down, ids, make(tokens, 2), "gpt_oss", make(4, 640), make(4, 320), True),
    )
    yield "moe.grouped_mm", "plain", (x, down, bins)
    yield "moe.binned_gather", "plain", (x, indices, bins, 8, 1)
    yield "moe.sort", "plain", (indices, 7)
    yield "moe.histogram", "plain", (indices, 4)
    yield "moe.inclusive_cumsum", "plain", (bins, 0)
    yield "moe.replicate", "plain", (make(1, 4), bins, tokens)
    yield "moe.topology", "plain", (bins, 128, 8, 6)


def rare_moe_cases(tokens):
    """The kernels that only some sizes and dtypes reach. Hopper leaves fp32 to the portable products."""
    keys, wide = make(2**20, dtype=torch.int32), partial(make, dtype=torch.float32)
    yield "moe.grouped_mm", "fp32", (wide(tokens, 256), wide(4, 256, 256), make(4, dtype=torch.int32))
    yield "moe.histogram", "many bins", (keys, 4096)
    yield "moe.inclusive_cumsum", "long", (keys, 0)
    yield "graph.segment_reduce", "many segments", (keys.long(), wide(tokens, 4), "sum")


def loss_cases(tokens):
    ids, options = torch.zeros(tokens, dtype=torch.int64), (-100, "mean", 0.1, 30.0, 1e-4, make(4099))
    q, k, tables = make(1, tokens, 32, 128), make(1, tokens, 8, 128), make(2, 3, 1, tokens, 128)
    yield "llm.cross_entropy", "plain", (make(tokens, 32000), ids)
    yield "llm.fused_linear_cross_entropy", "portable", (make(tokens, 8), make(4099, 8), ids, None, *options)
    yield "llm.fused_linear_log_probs", "portable", (make(tokens, 8), make(32000, 8), ids)
    yield "llm.tvd", "plain", (make(tokens, 32000), make(tokens, 32000), ids)
    heads = make(tokens, 8), make(4099, 8), make(tokens, 16), make(4099, 16), ids, make(4099), make(4099)
    for beta in (0.0, 1.0):
        yield "llm.fused_linear_distillation", f"beta {beta}", (*heads, beta, 2.0, 1.0, 30.0)
    yield "llm.fused_linear_distillation", "JSD", heads[:4]
    yield "llm.embedding", "plain", (ids, make(1000, 4096))
    yield "llm.llama4_rope", "plain", (q, k, make(tokens, 64, dtype=torch.complex64))
    yield "llm.qwen2vl_mrope", "plain", (q.transpose(1, 2), k.transpose(1, 2), *tables, (16, 24, 24))


def head_cases(tokens):
    """Those that Hopper has its own products for."""
    head = make(tokens, 1024), make(32001, 1024), torch.zeros(tokens, dtype=torch.int64), None
    yield "llm.fused_linear_cross_entropy", "plain", head
    yield "llm.fused_linear_log_probs", "plain", head


def layer_cases(tokens):
    """The ops that stand for several of a decoder layer's modules."""
    q, k = (make(2, tokens, count, 128).transpose(1, 2) for count in (16, 8))
    yield "llm.qk_norm_rope", "qwen3", (q, k, make(128), make(128), *make(2, 1, tokens, 128))
    yield "llm.gated_mlp", "plain", (make(tokens, 128), make(256, 128), make(256, 128), make(128, 256))


def other_head_cases(tokens):
    head = make(tokens, 2304), make(4099, 2304), torch.zeros(tokens, dtype=torch.int32), None
    yield "llm.fused_linear_cross_entropy", "capped", (*head, -100, "none", 0.0, 30.0, 1e-4, make(4099), 0.5)
    yield "llm.fused_linear_log_probs", "capped", (*head, 0.7, 0.5, 30.0)


def graph_tensors(nodes, edges):
    ids = partial(make, dtype=torch.int32)
    return ids(2, edges), (ids(3, edges), ids(nodes + 1), ids(3, edges), ids(nodes + 1), nodes)


def graph_cases(nodes):
    _, groupings = graph_tensors(nodes, 14 * nodes)
    yield "graph.spmm", "plain", (make(nodes, 128, dtype=torch.float32), None, *groupings, "copy_lhs", "sum")


def other_graph_cases(nodes):
    count = 14 * nodes
    (edges, groupings), lengths = graph_tensors(nodes, count), make(nodes, dtype=torch.int64)
    yield "graph.spmm", "heads", (make(nodes, 4, 64), make(count, 4, 1, dtype=torch.float32), *groupings, "mul", "mean")
    yield "graph.spmm", "odd", (make(nodes, 41), make(count), *groupings, "div", "min", "split")
    yield "graph.sddmm", "dot", (make(nodes, 128), make(nodes, 128), edges, *groupings, nodes, "dot")
    yield "graph.edge_softmax", "heads", (make(count, 4, dtype=torch.float32), edges, *groupings[:2])
    yield "graph.segment_reduce", "max", (lengths, make(count, 4), "max")
    rows, att = make(nodes, 4, 64, dtype=torch.float32), make(4, 64, dtype=torch.float32)
    yield "graph.gatv2_attention", ONE_OF_EACH, (rows, rows, att, None, None, *groupings)


def attention_cases(nodes):
    """The benchmarks' shape."""
    _, groupings = graph_tensors(nodes, 14 * nodes)
    rows, scores, att = (make(*shape, dtype=torch.float32) for shape in ((nodes, 4, 64), (nodes, 4), (4, 64)))
    yield "graph.gat_attention", "4 x 64", (rows, scores, scores, None, None, *groupings)
    yield "graph.gatv2_attention", "4 x 64", (rows, rows, att, None, None, *groupings)
    yield "graph.dot_attention", "4 x 64", (rows, rows, rows, None, None, None, *groupings)


def other_attention_cases(nodes):
    """With fewer edges than a chunk has, so that each case compiles one kernel for each walk."""
    count, wide = 60, partial(make, dtype=torch.float32)
    (_, groupings), keep = graph_tensors(nodes, count), make(count, 3, dtype=torch.bool)
    scores = wide(nodes, 8), wide(nodes, 8), wide(count, 8)
    yield "graph.gat_attention", "narrow", (make(nodes, 8, 8), *scores, None, *groupings)
    rows = make(nodes, 3, 41), make(nodes, 3, 41), make(nodes, 3, 24), make(count, 3, 41), make(count, 3, 24)
    yield "graph.dot_attention", "every option", (*rows, keep, *groupings, None, 0.5, True)
    for label, rows in (
        ("half", make(nodes, 4, 64)),
        ("one column", wide(nodes, 1, 1)),
        ("widest", wide(nodes, 2, 4096)),
    ):
        yield "graph.gatv2_attention", label, (rows, rows, wide(*rows.shape[1:]), None, None, *groupings)


BY_HAND = {
    "llm": llm_cases,
    "losses": loss_cases,
    "head": head_cases,
    "layer": layer_cases,
    "other-head": other_head_cases,
    "moe": moe_cases,
    "other-moe": other_moe_cases,
    "rare-moe": rare_moe_cases,
    "graph": graph_cases,
    "other-graph": other_graph_cases,
    "attention": attention_cases,
    "other-attention": other_attention_cases,
}


def remaining_cases(tokens):
    """Each op that has no case above, on its spec's workload or first sample."""
    covered, random = {op for cases in BY_HAND.values() for op, *_ in cases(tokens)}, samples.maker(torch.bfloat16)
    for spec in (CATALOGUE[op] for op in simt_ops() if op not in covered):
        keywords = spec.workload(random, tokens) if spec.workload else next(iter(spec.samples(random)))[1]
        yield spec.name, "from its spec", samples.in_order(spec, keywords)


FAMILIES = BY_HAND | {"remaining": remaining_cases}


def launch_all(cases, kernels, chip, gluon=None):
    for op, label, args in cases:
        CompileOnly.case = f"{op}, {label}"
        spec, kernel = CATALOGUE[op], kernels[op]
        args = spec.clean(args)
        given = {name for name, value in zip(spec.names, args, strict=True) if value is not None}
        call = spec.call(args, frozenset(spec.gradient_of.keys() & given))
        if op in (gluon or {}) and call.dtype.itemsize == 2 and "portable" not in label:
            kernel = gluon[op]
        plan = kernel.plan(spec.for_planning(call), chip)
        with WithoutProducts():
            results = kernel.forward(plan, *args)
            saved = [(*args, *results)[position] for position in spec.saved_positions]
            if kernel.backward:
                kernel.backward(plan, *[results[position] for position in spec.graded(call)], *saved)


def main(families, backend, arch, warp_size, shared_memory, *token_counts):
    triton.runtime.driver.set_active(
        AbsentDriver(GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size)))
    )
    chip = {"warp_size": int(warp_size), "cores": 132, "shared_memory": int(shared_memory)}
    chip["architecture"] = f"sm_{arch}" if backend == "cuda" else arch
    kernels = cuda_kernels.portable(CompileOnly)
    gluon = cuda_kernels.gluon(CompileOnly) if arch == "90" and triton_compat.HAS_GLUON else None
    assert not isinstance(gluon, Refusal), gluon
    for tokens in map(int, token_counts):
        for family in families.split(","):
            launch_all(FAMILIES[family](tokens), kernels, chip, gluon)


if __name__ == "__main__":
    main(*sys.argv[1:])
