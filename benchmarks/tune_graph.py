"""python -m benchmarks.tune_graph [GRAPH ...]: times the reduction at nodes over candidate tiles, to set their rules.

Each line gives the milliseconds of today's rule and of the best (chunk, rows, step, depth, block).
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

from torch import Tensor

import opdock
from benchmarks.graph import Case
from benchmarks.graph_data import DENSE, LARGE, SMALL, time_ms
from opdock.ops import graph
from opdock.runtime.base import caches
from opdock.simt.graph import tiling

_CHUNKS = (64, 256)


def _tiles(blocks: tuple[int, ...]) -> Iterator[tiling.Tile]:
    """Those that give each thread of one warp a vector of four."""
    for rows, step, depth, block in itertools.product((1, 2, 4, 8, 16), (1, 2, 4, 8), (4, 8), blocks):
        if rows * step * block == 32 * 4:
            yield tiling.Tile(rows, 1, step, depth, block, 1)


def _time(function: Callable[[], Tensor], device: str, chunk: int = 0, tile: tiling.Tile | None = None) -> float:
    rules = {"chunk_for": lambda *_: chunk, "node_tile": lambda *_: tile}
    with mock.patch.dict(vars(tiling), rules) if tile else contextlib.nullcontext():
        caches.invalidate()
        return time_ms({"step": lambda: [function()]}, device)["step"]


def sweep(case: Case, most: int | None = None) -> Iterator[str]:
    x, logits = case.random(case.size.nodes, 128), case.random(case.size.edges, 4)
    ops: dict[str, tuple[Callable[[], Tensor], tuple[int, ...]]] = {
        "spmm": (partial(case.sums, x), (32, 64, 128)),
        "edge_softmax": (partial(graph.edge_softmax, case.graph, logits), (4,)),
        "segment_reduce": (partial(graph.segment_reduce, case.graph.in_degrees(), logits), (4,)),
    }
    for name, (function, blocks) in ops.items():
        rule, candidates = (
            _time(function, case.device),
            itertools.islice(itertools.product(_CHUNKS, _tiles(blocks)), most),
        )
        times = sorted(
            (_time(function, case.device, c, t), (c, t.rows, t.step, t.depth, t.block)) for c, t in candidates
        )
        yield f"{name}, {case.name}: rule {rule:.3f}; " + ", ".join(f"{tile} {time:.3f}" for time, tile in times[:5])


def main(sweep: Callable[[Case], Iterator[str]], module: str, about: str | None, *, shuffled: bool = False) -> None:
    sizes = {size.name: size for size in (SMALL, DENSE, LARGE)}
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    parser.add_argument("graphs", nargs="*", help=", ".join(sizes))
    names = parser.parse_args().graphs or list(sizes)
    if unknown := set(names) - set(sizes):
        parser.error(f"no graph is named {', '.join(sorted(unknown))}")
    opdock.set_default(strict=True)
    for name in names:
        for line in sweep(Case(sizes[name], "cuda", shuffled=shuffled)):
            print(line, flush=True)


if __name__ == "__main__":
    main(sweep, "benchmarks.tune_graph", __doc__)
