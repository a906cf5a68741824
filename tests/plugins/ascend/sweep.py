"""Plans the Ascend kernels for many shapes, and records what they would launch. The tensors are on `meta`."""

import functools
import inspect
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from opdock.plugin import Refusal
from opdock.runtime.plugins import registry
from opdock.runtime.schema.samples import draw, elements, maker
from opdock.runtime.schema.spec import CATALOGUE
from opdock_ascend.kernels import kernels

COMPILER = Path(sys.prefix, "ascend-compiler/bin/python")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Rows and widths. A test shows that they reach every tile.
SHAPES = ((70000, 8), (1, 64), (65536, 96), (65537, 123), (7, 192), (300, 1000), (4096, 4096), (2, 32768))
_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "int8": "i8"}


class Variant(NamedTuple):
    """All that the compiler is told."""

    module: str
    name: str
    types: tuple
    constants: tuple
    multibuffer: bool = True

    @property
    def dtype(self):
        return next((kind for kind in self.types if kind in ("*fp16", "*bf16")), "*fp32")[1:]

    def __str__(self):
        return f"{self.name}[{self.dtype}, {', '.join(f'{name}={value}' for name, value in self.constants)}]"


def chips():
    return next(plugin for plugin in registry.installed if plugin.name == "ascend").manifest.chips


def faults(variants, soc):
    """What Huawei's compiler finds wrong, by variant."""
    jobs = json.dumps([variant._asdict() | {"soc": soc} for variant in variants])
    script = Path(__file__).with_name("compiler.py")
    done = subprocess.run([COMPILER, script], input=jobs, capture_output=True, text=True, env={})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    return {str(variant): tuple(fault) for variant, fault in zip(variants, found, strict=True) if fault}


def _type_of(value):
    if torch.is_tensor(value):
        return "*" + _TYPES[str(value.dtype).removeprefix("torch.")]
    assert type(value) is float or (type(value) is int and abs(value) < 2**31), value
    return "fp32" if type(value) is float else "i32"


def variant_of(launch, values):
    function, constants = launch.kernel.fn, tuple(launch.constants.items())
    return Variant(function.__module__, function.__name__, tuple(map(_type_of, values)), constants, launch.multibuffer)


def described(op, args, trains=True):
    spec = CATALOGUE[op]
    args = spec.clean(args)
    given = {name for name, value in zip(spec.names, args, strict=True) if value is not None}
    return spec.call(args, frozenset(spec.gradient_of.keys() & given if trains else ())), args


def launches(op, args, chip):
    """Each launch of a forward and a backward, and its variant."""
    from opdock_ascend.kernels.launch import Launch

    def record(launch, *values):
        found.append((launch, variant_of(launch, values)))

    spec, kernel, found = CATALOGUE[op], kernels()[op], []
    call, args = described(op, args)
    plan = kernel.plan(call, chip)
    assert not isinstance(plan, Refusal), plan
    with mock.patch.object(Launch, "__call__", record):
        results = kernel.forward(plan, *args[: len(inspect.signature(kernel.forward).parameters) - 1])
        saved = [(*args, *results)[position] for position in spec.saved_positions]
        grads = [out for out in results[: len(spec.output_names)] if out is None or out.is_floating_point()]
        kernel.backward(plan, *grads, *saved)
    return found


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def _norms(make, rows, width):
    yield "llm.rms_norm", (make(rows, width), make(width, dtype=torch.float32))
    yield "llm.fused_add_rms_norm", (make(rows, width), make(rows, width), None)
    if width <= 1024:
        yield "llm.gated_rms_norm", (make(rows, width), make(rows, width), make(width))


def _activations(make, rows, width):
    yield "llm.swiglu", (make(rows, width), make(rows, width))
    yield "llm.geglu", make(rows, 2 * width).chunk(2, -1)


def _rotations(make, rows, width):
    dim = width + width % 2
    q, k, table = make(1, rows, 64, dim), make(1, rows, 2, dim), make(rows, dim)
    yield "llm.llama4_rope", (q, k, make(rows, dim // 2, dtype=torch.complex64))
    q, k, tables = q.transpose(1, 2), k.transpose(1, 2), make(3, 1, rows, dim)
    yield "llm.rope", (q, k, table, table)
    yield "llm.rope", (q, k, table[:, : dim // 2], table[:, : dim // 2], dim)
    yield "llm.qwen2vl_mrope", (q, k, tables, tables, (1, 1, dim // 2 - 2))


def _losses(make, rows, width):
    target, few = make(rows, dtype=torch.int64), min(rows, 8)
    yield "llm.cross_entropy", (make(rows, width), target)
    yield (
        "llm.fused_linear_cross_entropy",
        (make(few, 8), make(width, 8), target[:few], make(width), -100, "none", 0.1, 30),
    )
    yield "llm.fused_linear_log_probs", (make(few, 8), make(width, 8), target[:few])
    for beta in (0.0, 0.5):
        heads = make(few, 8), make(width, 8), make(few, 4), make(width, 4)
        yield "llm.fused_linear_distillation", (*heads, None, None, None, beta)
    yield "llm.tvd", (make(rows, width), make(rows, width), target)


def _permutations(make, rows, width):
    ids, bins, weights = make(2 * rows, dtype=torch.int64), make(8, dtype=torch.int32), make(2 * rows)
    yield "moe.gather", (make(rows, width), ids, ids, bins, 2)
    yield "moe.padded_gather", (make(rows, width), ids, ids, bins, bins, 2, 2 * rows + 1024)
    yield "moe.binned_gather", (make(rows, width), ids, bins, rows, 2)
    yield "moe.scatter", (make(2 * rows, width), ids, ids, weights, bins, 2)
    yield "moe.padded_scatter", (make(2 * rows + 1024, width), ids, ids, weights, bins, bins, 2)
    yield "moe.binned_scatter", (make(8, rows, width), ids, weights, bins, 2)


def _graphs(make, rows, width):
    count, ids = 14 * rows, functools.partial(make, dtype=torch.int32)
    groupings, x, values = (ids(3, count), ids(rows + 1)) * 2, make(rows, width), make(count, width)
    yield "graph.spmm", (x, make(count, dtype=torch.float32), *groupings, rows, "mul", "sum")
    yield "graph.spmm", (x, values, *groupings, rows, "div", "min", "split")
    yield "graph.sddmm", (x, x, ids(2, count), *groupings, rows, rows, "dot")
    yield "graph.edge_softmax", (values, ids(2, count), *groupings[:2])
    yield "graph.segment_reduce", (make(rows, dtype=torch.int64), values, "mean")
    yield "graph.segment_softmax", (make(rows, dtype=torch.int16), values)
    heads, scores = make(rows, 2, width), make(rows, 2)
    yield "graph.gat_attention", (heads, scores, scores, None, None, *groupings, rows)
    yield "graph.dot_attention", (heads, heads, heads, None, None, None, *groupings, rows)
    yield "llm.embedding", (make(rows, dtype=torch.int64), make(32000, width))


FAMILIES = (_norms, _activations, _rotations, _losses, _permutations, _graphs)


def calls(shapes=SHAPES, dtypes=DTYPES):
    for family, dtype, shape in itertools.product(FAMILIES, dtypes, shapes):
        yield from family(functools.partial(empty, dtype=dtype), *shape)


def samples(dtype):
    """The ops' own sample calls, but for the empty ones and the rows too wide for a gated norm."""
    for op in kernels():
        for _, args in draw(CATALOGUE[op], maker(dtype)):
            if all(elements(CATALOGUE[op], args)) and not (op == "llm.gated_rms_norm" and args[0].shape[-1] > 1024):
                yield op, [value.to("meta") if torch.is_tensor(value) else value for value in args]


@functools.cache
def sweep(chip):
    return [(op, *found) for op, args in calls() for found in launches(op, args, chips()[chip])]
