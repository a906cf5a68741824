"""Triton on the simulated devices: its interpreter, with each launch queued on the current stream."""

import dataclasses
import importlib.util
import os
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opdock.testing.simulator.driver import Driver
from opdock.testing.simulator.shortcuts import take_shortcuts


def interpret_triton(driver: Driver | None = None) -> None:
    """Do nothing if Triton is not installed. It reads TRITON_INTERPRET when imported, so this must come first."""
    if not all(map(importlib.util.find_spec, ("triton", "numpy"))):
        return
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    _round_bfloat16_to_nearest(interpreter)
    _multiply_bfloat16_as_floats(interpreter)
    _write_integers_at_their_width(interpreter)
    _keep_comparisons_boolean(interpreter)
    _pass_over_nan(interpreter)
    _allow_run_time_bounds(interpreter)
    _honour_debug(interpreter)
    take_shortcuts(interpreter)
    if driver:
        _launch_on_streams(interpreter.GridExecutor, driver)


def _round_bfloat16_to_nearest(interpreter: Any) -> None:
    """A device rounds fp32 to bf16, where the interpreter truncates. It also mishandles bf16's subnormals."""
    np, tl, original = interpreter.np, interpreter.tl, interpreter._convert_float

    def convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(np.array(data)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return np.asarray(data).view(np.uint16).astype(np.uint32) << 16
        return original(data, source, target, rounding)

    interpreter._convert_float = convert


def _multiply_bfloat16_as_floats(interpreter: Any) -> None:
    """The interpreter keeps bf16 as uint16, and its `tl.dot` would multiply those bit patterns."""
    tl, original = interpreter.tl, interpreter.InterpreterBuilder.create_dot

    def widen(operand: Any) -> Any:
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        bits = interpreter._convert_float(operand.data, tl.bfloat16, tl.float32, None)
        return interpreter.TensorHandle(bits.view(interpreter.np.float32), tl.float32)

    def dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return original(self, widen(a), widen(b), *rest)

    interpreter.InterpreterBuilder.create_dot = dot


def _write_integers_at_their_width(interpreter: Any) -> None:
    """NumPy counts and sums in int64. Triton 3.2 then writes 8 bytes for each int32, and so past a buffer's end."""
    builder = interpreter.InterpreterBuilder
    store, atomic = builder.create_masked_store, builder.create_atomic_rmw

    def narrow(value: Any, pointers: Any) -> Any:
        dtype = pointers.get_element_ty()
        if not dtype.is_int() or value.data.dtype.kind not in "iu":
            return value
        return interpreter.TensorHandle(value.data.astype(interpreter._get_np_dtype(dtype)), dtype)

    builder.create_masked_store = lambda self, to, value, *rest: store(self, to, narrow(value, to), *rest)
    builder.create_atomic_rmw = lambda self, op, to, value, *rest: atomic(self, op, to, narrow(value, to), *rest)


def _pass_over_nan(interpreter: Any) -> None:
    """On a GPU, `tl.maximum` and `tl.minimum` return their other operand for a NaN, and so can hide one."""
    np, builder = interpreter.np, interpreter.InterpreterBuilder
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)


def _keep_comparisons_boolean(interpreter: Any) -> None:
    """A comparison keeps its operands' type, so a scalar one is broadcast as integers. Triton 3.9 refuses that mask."""
    original = interpreter.InterpreterBuilder.binary_op

    def binary_op(self: Any, *args: Any) -> Any:
        result = original(self, *args)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = binary_op


def _allow_run_time_bounds(interpreter: Any) -> None:
    """The interpreter keeps a scalar in an array of one element, which NumPy 2.4 no longer turns into an int."""
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, *args: Any) -> None:
        original(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def _honour_debug(interpreter: Any) -> None:
    """The interpreter ignores a launch's `debug`, without which `tl.device_assert` does nothing."""
    builder, original = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        usual = builder.options
        builder.options = dataclasses.replace(usual, debug=True) if kwargs.get("debug") else usual
        try:
            original(self, *args, **kwargs)
        finally:
            builder.options = usual

    interpreter.GridExecutor.__call__ = launch


def _launch_on_streams(executor: Any, driver: Driver) -> None:
    """The interpreter's own way, a copy to the host and back, would wait for the stream and hide every race."""
    import numpy as np

    original = executor.__call__

    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        with np.errstate(all="ignore"):  # masked lanes overflow
            original(self, *args, **kwargs)

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        if any(map(driver.holds, tree_leaves((args, kwargs)))):
            handle = driver.handle(driver.backend.current_stream(driver.backend.current_device()))
            driver.launch(self.fn.__name__, partial(run, self), handle, args, kwargs)
        else:
            original(self, *args, **kwargs)

    executor.__call__ = launch
