"""python -m benchmarks.tune [PATTERN] [--json FILE]: times the simt kernels over candidate tiles, to set their rules.

Each line compares the tile that today's rule picks with the best candidates, as a multiple of the memory floor.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import opdock_cuda
from benchmarks import timing
from opdock.plugin import CompileError
from opdock.runtime.schema.spec import CATALOGUE
from opdock.simt.common.launch import power_of_two
from opdock.simt.llm import glu, rms_norm, rope
from opdock_cuda import kernels

_ELEMENTS = 2**26  # in each large tensor: several times the L2 cache


@dataclass(frozen=True)
class Sweep:
    name: str
    op: str
    backward: bool
    inputs: Callable[[int], list[Tensor]]  # given about how many elements the first should have
    rule: tuple[Any, str]  # the function that picks the tile
    candidates: list[Any]


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _norm_inputs(count: int, width: int, dtype: torch.dtype, elements: int) -> list[Tensor]:
    return [*(_random(dtype, max(2, elements // width), width) for _ in range(count)), _random(dtype, width)]


def _glu_inputs(halves: bool, elements: int) -> list[Tensor]:
    rows = max(2, 2 * elements // 14336)
    return list(
        _random(torch.bfloat16, rows, 2 * 14336).chunk(2, -1) if halves else _random(torch.bfloat16, 2, rows, 14336)
    )


def _rope_inputs(q_heads: int, k_heads: int, dim: int, transposed: bool, elements: int) -> list[Tensor]:
    tokens = max(16, elements // (4 * q_heads * dim))
    q, k = (_random(torch.bfloat16, 4, tokens, heads, dim).transpose(1, 2) for heads in (q_heads, k_heads))
    return [*((q, k) if transposed else (q.contiguous(), k.contiguous())), *_random(torch.bfloat16, 2, tokens, dim)]


def _norm_tiles(width: int) -> list[tuple[int, int, int]]:
    blocks = [power_of_two(width)] if width <= 8192 else [b for b in (2048, 4096, 8192, 16384) if b < 2 * width]
    shapes = [
        (r, b) for b in blocks for r in (1, 2, 4, 8, 16, 32, 64) if 1024 <= r * b <= max(b, min(8192, 8 * b + 4096))
    ]
    return [(r, b, warps) for r, b in shapes for warps in (2, 4, 8, 16, 32) if 8 <= r * b // (32 * warps) <= 32]


def sweeps() -> Iterator[Sweep]:
    bf16, fp32 = torch.bfloat16, torch.float32
    shapes = [
        (1, width, bf16)
        for width in (128, 256, 512, 576, 1024, 2048, 2304, 3072, 4096, 4099, 5120, 8192, 16384, 131072)
    ]
    for count, width, dtype in [*shapes, (1, 4096, fp32), (2, 1024, bf16), (2, 4096, bf16), (2, 8192, bf16)]:
        op, inputs = "rms_norm" if count == 1 else "fused_add_rms_norm", partial(_norm_inputs, count, width, dtype)
        tiles = _norm_tiles(width)
        loops = list(itertools.product((1, 2, 3, 4), (1, 2, 3, 4, 8)))
        forward = [rms_norm.Tile(*tile) for tile in tiles]
        backward = [rms_norm.Tile(*tile, *loop) for tile in tiles for loop in loops]
        yield Sweep(f"{op} {width} {dtype} forward", op, False, inputs, (rms_norm, "forward_tile"), forward)
        yield Sweep(f"{op} {width} {dtype} backward", op, True, inputs, (rms_norm, "backward_tile"), backward)
    for (op, halves), is_backward in itertools.product(
        (("swiglu", False), ("geglu", False), ("swiglu", True)), (False, True)
    ):
        name = f"{op}{' halves' * halves} {'backward' if is_backward else 'forward'}"
        sizes = [glu.Tile(size, warps) for size in (512, 1024, 2048, 4096, 8192) for warps in (2, 4, 8, 16)]
        sizes = [tile for tile in sizes if 8 <= tile.elements // (32 * tile.warps) <= 32]
        yield Sweep(name, op, is_backward, partial(_glu_inputs, halves), (glu, "choose_tile"), sizes)
    for q, k, dim, transposed in (
        (32, 8, 128, True),
        (32, 8, 128, False),
        (9, 3, 64, True),
        (32, 32, 96, True),
        (28, 4, 128, True),
    ):
        turns = [rope.Tile(*tile) for tile in itertools.product((1, 2, 4, 8), (2, 4, 8, 16, 32), (1, 2, 4, 8))]
        turns = [t for t in turns if 8 <= t.tokens * t.heads * power_of_two(dim // 2) // (32 * t.warps) <= 16]
        name = f"rope {q}+{k} of {dim}{' transposed' * transposed}"
        yield Sweep(name, "rope", False, partial(_rope_inputs, q, k, dim, transposed), (rope, "choose_tile"), turns)


def _prepare(sweep: Sweep, tile: Any, inputs: list[Tensor]) -> tuple[timing.Step, int]:
    """The compiled step for one tile (None for today's rule), and the bytes that it must move."""
    spec = CATALOGUE[f"llm.{sweep.op}"]
    kernel, args = kernels.portable(kernels.launch_type())[spec.name], spec.clean(inputs)
    with mock.patch.object(*sweep.rule, lambda *_: tile) if tile else contextlib.nullcontext():
        plan = kernel.plan(
            spec.for_planning(spec.call(args, frozenset(spec.gradient_of))), opdock_cuda.opdock_chip(inputs[0].device)
        )
        step, read = partial(kernel.forward, plan, *args), inputs
        if sweep.backward and kernel.backward:
            results = step()
            read = [torch.randn_like(output) for output in results[: len(spec.output_names)]]
            read += [(*args, *results)[position] for position in spec.saved_positions]
            step = partial(kernel.backward, plan, *read)
        return step, sum(tensor.nbytes for tensor in (*read, *step()))


def _compile(job: tuple[int, int]) -> None:
    sweep = list(sweeps())[job[0]]
    with contextlib.suppress(CompileError):
        _prepare(sweep, sweep.candidates[job[1]], sweep.inputs(_ELEMENTS // 64))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="parts of sweeps' names")
    parser.add_argument("--json", type=Path, help="also write every candidate's figure to this file")
    options = parser.parse_args()
    chosen = {i: sweep for i, sweep in enumerate(sweeps()) if any(part in sweep.name for part in options.patterns)}
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:  # fills Triton's cache on disk
        pool.map(_compile, [(i, j) for i, sweep in chosen.items() for j in range(len(sweep.candidates))], chunksize=20)

    bytes_per_ms, everything = timing.copy_bytes_per_ms(), {}
    for sweep in chosen.values():
        inputs, ratios = sweep.inputs(_ELEMENTS), {}
        for tile in (None, *sweep.candidates):
            with contextlib.suppress(CompileError):  # such as a tile that needs too much shared memory
                step, moved = _prepare(sweep, tile, inputs)
                time = statistics.median(timing.device_times_ms(step, 15))
                ratios[str(tuple(tile)) if tile else "rule"] = round(time * bytes_per_ms / moved, 3)
        everything[sweep.name] = ratios
        best = sorted(ratios, key=ratios.__getitem__)[:3]
        print(
            f"{sweep.name}: rule {ratios['rule']}; " + ", ".join(f"{tile} {ratios[tile]}" for tile in best), flush=True
        )
        if options.json:
            options.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
