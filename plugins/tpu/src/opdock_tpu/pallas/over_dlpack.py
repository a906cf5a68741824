"""Runs a program on the CPU, in Pallas' TPU interpreter, with its checks of bounds and races on.

It shows values and faults, and is far too slow for anything else. This is the plugin's only use of private JAX APIs.
"""

import functools
import threading
from typing import Any

import jax
import torch
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu
from torch import Tensor

from opdock_tpu.pallas import usual_settings
from opdock_tpu.plans import Program

_lock = threading.Lock()  # the interpreter has one state for the process
_logs: dict[int, Any] = {}  # a race raises nothing, and each kernel of a program starts a new log of them


def _keep_log(token: Any, *point: Any) -> Any:
    _logs[id(interpreter.races)] = interpreter.races
    return token


# A copy happens only when it is waited for, and fresh memory holds NaN. There is one core, as on a v5e or a v6e: for
# two, the interpreter compiles each kernel again on every call.
CHECKS = pltpu.InterpretParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    uninitialized_memory="nan",
    dma_execution_mode="on_wait",
    grid_point_recorder=_keep_log,
)


def launch(program: Program, tensors: list[Tensor]) -> list[Tensor]:
    arrays = [jax.dlpack.from_dlpack(_narrowed(tensor.cpu()).resolve_neg().contiguous()) for tensor in tensors]
    with _lock, usual_settings(), pltpu.force_tpu_interpret_mode(CHECKS):
        try:
            jitted = _jitted(program, tuple(map(jax.typeof, arrays)))
            results = jax.block_until_ready(jitted(*arrays))  # the arrays share their tensors' memory
            jax.effects_barrier()
            raced = any(log.races_found for log in _logs.values())
        finally:
            _logs.clear()
            pltpu.reset_tpu_interpret_mode_state()
    if raced:
        raise RuntimeError(f"Pallas' interpreter found a race in {program.function.__name__}, and has printed it")
    return [torch.utils.dlpack.from_dlpack(result).to(tensors[0].device, copy=True) for result in results]


@functools.lru_cache(maxsize=16)
def _jitted(program: Program, types: tuple[Any, ...]) -> Any:
    """A new function for each shape, as JAX keeps compiled code for as long as its function lives.

    That code takes hundreds of memory mappings, and a process that runs out of those crashes.
    """
    return jax.jit(lambda *arrays: program(*arrays), compiler_options=_quick_to_compile())


@functools.cache
def _quick_to_compile() -> dict[str, Any]:
    """Compiling takes most of the time, and these cut it to a quarter. XLA's options come and go between releases."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options)()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def _narrowed(tensor: Tensor) -> Tensor:
    """JAX would cut 64 bits to 32 without a word."""
    if tensor.dtype == torch.float64:
        raise TypeError("a tensor for a TPU kernel has dtype torch.float64; expected float32 or bfloat16")
    if tensor.dtype != torch.int64:
        return tensor
    if (lost := tensor != tensor.int()).any():
        raise OverflowError(f"a tensor for a TPU kernel holds {int(tensor[lost][0])}; expected values that fit int32")
    return tensor.int()
