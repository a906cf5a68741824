"""Runs a program on a TPU. torch-tpu lowers it with `jax.export`, and compiles it into the graph of torch's ops."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from opdock.plugin import CompileError
from opdock_tpu.pallas import usual_settings
from opdock_tpu.plans import Program

# One torch op serves every program. It takes only tensors and plain values, so a number stands for the program.
_lock = threading.Lock()
_numbers: dict[Program, int] = {}
_programs: list[Program] = []


def launch(program: Program, tensors: list[Tensor]) -> list[Tensor]:
    with _lock:
        op = _op()
        if (number := _numbers.setdefault(program, len(_programs))) == len(_programs):
            _programs.append(program)
    try:
        with on_chip(program.plan.device_kind):
            return list(op(number, [tensor.contiguous() for tensor in tensors]))
    except Exception:
        # A failure to lower and a fault of the device can have the same type. Only the former recurs here.
        try:
            lower(program, tensors)
        except Exception as error:
            raise CompileError(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}") from error
        raise


def lower(program: Program, tensors: Sequence[Tensor]) -> Any:
    """The step that torch-tpu takes before it compiles. It needs no TPU and no libtpu."""
    with on_chip(program.plan.device_kind):
        return jax.export.export(jax.jit(program), platforms=["tpu"])(*shapes_of(tensors))


def shapes_of(tensors: Sequence[Tensor], **options: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct(t.shape, str(t.dtype).removeprefix("torch."), **options) for t in tensors]


@contextlib.contextmanager
def on_chip(device_kind: str) -> Iterator[None]:
    """Tells Pallas the chip, which it would otherwise ask a back end for."""
    device = jax.sharding.AbstractDevice(device_kind=device_kind, num_cores=1, platform="tpu")
    with usual_settings(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


def _run(number: int, arrays: list[jax.Array]) -> list[jax.Array]:
    return _programs[number](*arrays)


@functools.cache
def _op() -> Any:
    return torch.tpu.pallas.jax_op("opdock_tpu::run", _run)  # type: ignore[attr-defined]
