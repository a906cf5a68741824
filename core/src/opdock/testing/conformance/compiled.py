"""The checks that run a kernel under torch's own tools: opcheck and the compiler."""

import importlib.util
import types
from typing import Any
from unittest import SkipTest

import torch

from opdock.runtime.dispatch import traced
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import TensorMeta
from opdock.runtime.schema.samples import Placed
from opdock.runtime.selection.policy import Policy
from opdock.testing.conformance.target import Target, Variants, as_leaves, require_close

_KNOWN_TO_OPCHECK = ("cpu", "cuda")  # its test of autograd's registration rejects other devices


def opcheck(target: Target) -> Variants:
    def run() -> None:
        if importlib.util.find_spec("numpy") is None:
            raise SkipTest("torch.library.opcheck needs numpy")
        spec, checker = target.spec, target.checker(target.ordinary())
        trains = [name in checker.call.needs_grad for name in spec.names]
        placed = Placed(checker.sample, target.device).values
        args = as_leaves(spec, placed, checker.call.needs_grad).values()
        metas = nested.only(TensorMeta, (*checker.call.args.values(), *checker.call.outputs))
        has_fp8 = any(meta.dtype.is_floating_point and meta.dtype.itemsize == 1 for meta in metas)
        tests = ["test_faketensor"] + ["test_schema"] * (not has_fp8)  # it compares values, with ops that fp8 lacks
        tests += ["test_autograd_registration"] * (target.device.type in _KNOWN_TO_OPCHECK)
        # It compares two runs, and adds every output to the first in place. `compile` covers the others.
        first = checker.call.outputs[0]
        can_add = not has_fp8 and not (any(trains) and first and not first.dtype.is_floating_point)
        tests += ["test_aot_dispatch_dynamic"] * (target.entry.deterministic and can_add)
        op = traced.step(spec.name, "forward")
        needs = sum(train << position for position, train in enumerate(trains))
        policy = Policy(target.backend, strict=True).encode()
        torch.library.opcheck(op, (policy, needs, *args), test_utils=tests)

    yield "library-op", run


def compile(target: Target) -> Variants:
    def run() -> None:
        op = FUNCTIONS[target.spec.name]

        def call(**arguments: Any) -> Any:
            return op(**arguments)

        # Dynamo limits the graphs of a code object, so each case has its own.
        fresh = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
        # The op is opaque to every back end, and this one runs on any device.
        compiled = torch.compile(fresh, fullgraph=True, dynamic=False, backend="aot_eager")
        checker = target.checker(target.ordinary())
        args, grads = (Placed(values, target.device).values for values in (checker.sample, checker.grads))
        require_close(checker, target.call(checker, args, grads, compiled), checker.exact())

    yield "fullgraph", run
