"""Kernels that are right on a GPU and in the interpreter, and wrong on an NPU. The compile check must catch each."""

import triton
import triton.language as tl


@triton.jit
def masked_gather(X, IDS, OUT, width, BLOCK: tl.constexpr):
    row, column = tl.arange(0, 8), tl.arange(0, BLOCK)[None, :]
    found = tl.load(X + tl.load(IDS + row)[:, None] * width + column, column < width, other=0.0)
    tl.store(OUT + row[:, None] * BLOCK + column, found)


@triton.jit
def load_masked_by_data(X, IDS, OUT, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    tl.store(OUT + column, tl.load(X + column, tl.load(IDS + column) < width, other=0.0))


@triton.jit
def store_masked_by_data(X, IDS, OUT, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    tl.store(OUT + column, tl.load(X + column), tl.load(IDS + column) < width)
