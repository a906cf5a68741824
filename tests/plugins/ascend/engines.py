"""Two ways to run the Ascend kernels on the simulator. In both, an access outside a kernel's tensors is a failure."""

import contextlib
import ctypes
import functools
import json
import mmap
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from opdock import streams
from opdock.runtime.schema.call import span
from plugins.ascend.sweep import COMPILER, chips, variant_of


def _extent(tensor):
    return tensor.data_ptr(), span(tensor.shape, tensor.stride()) * tensor.element_size()


@contextlib.contextmanager
def interpreted():
    """Triton's interpreter. A gather has no mask, and one that read too far would give right values all the same."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    extents, start = [], GridExecutor._init_args_hst

    def remember(executor, *args):
        found = start(executor, *args)
        extents[:] = {_extent(value) for value in found[0] if torch.is_tensor(value)}
        return found

    def checked(access, mask_at):
        def call(builder, pointers, *rest):
            live = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)]
            if live.size:
                low, high = int(live.min()), int(live.max())
                assert any(first <= low and high < first + size for first, size in extents), "outside its tensors"
            return access(builder, pointers, *rest)

        return call

    load, store = checked(InterpreterBuilder.create_masked_load, 0), checked(InterpreterBuilder.create_masked_store, 1)
    with (
        mock.patch.object(GridExecutor, "_init_args_hst", remember),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store),
    ):
        yield


class _Guarded:
    """A copy of some memory that ends where a page ends, before a page that may not be touched."""

    def __init__(self, address, size):
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory, self._home, self._before = (
            mmap.mmap(-1, pages + mmap.PAGESIZE),
            address,
            ctypes.string_at(address, size),
        )
        end = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) + pages
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        self.address = end - size
        ctypes.memmove(self.address, address, size)

    def write_back(self):
        if (after := ctypes.string_at(self.address, len(self._before))) != self._before:
            ctypes.memmove(self._home, after, len(after))


def _run_lowered(library, name, programs, *args):
    def memref(address):
        return [*map(ctypes.c_void_p, (address, address)), *map(ctypes.c_int64, (0, 0, 1))]

    copies = {extent: _Guarded(*extent) for extent in map(_extent, filter(torch.is_tensor, args))}
    values = memref(0) * 2  # a lock and a workspace, which no kernel uses
    for value in args:
        scalar = ctypes.c_float if type(value) is float else ctypes.c_int32
        values += memref(copies[_extent(value)].address) if torch.is_tensor(value) else [scalar(value)]
    for program in reversed(range(programs)):  # the interpreter goes the other way
        getattr(library, name)(*values, *map(ctypes.c_int32, (programs, 1, 1, program, 0, 0)))
        library.release()
    for copy in copies.values():
        copy.write_back()


@contextlib.contextmanager
def lowered(simulator, folder):
    """The code that Triton-Ascend's adapter makes, on the CPU. It shows what the adapter gets wrong."""
    from opdock_ascend.kernels.launch import Launch

    command = [COMPILER, Path(__file__).with_name("host_build.py"), os.environ["LLVM_BIN"], folder]
    environment = {name: value for name, value in os.environ.items() if name in ("PATH", "LD_LIBRARY_PATH")}

    @functools.cache
    def library(variant):
        print(json.dumps(variant._asdict() | {"soc": chips()["910b"]["soc"]}), file=builder.stdin, flush=True)
        path = builder.stdout.readline().strip()
        assert path, f"{variant} could not be built"
        return ctypes.CDLL(path)

    def launch(self, *args):
        variant = variant_of(self, args)
        built = library(variant)
        run = simulator.native(lambda *values: _run_lowered(built, variant.name, self.programs, *values))
        run(streams.current(args[0].device).handle, *args)

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as builder,
        mock.patch.object(Launch, "__call__", launch),
    ):
        yield
