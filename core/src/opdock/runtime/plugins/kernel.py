"""What a plugin supplies for one op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opdock.runtime.schema.call import Call

Chip = Mapping[str, Any]


@dataclass(frozen=True)
class Refusal:
    """A plan's answer when its kernel cannot run a call."""

    reason: str


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op. docs/reference/ops.md lists each op's arguments and results.

    `plan(call, chip)` is pure, and returns launch parameters of any type or a Refusal.
    `forward(plan, *arguments)` returns a tuple of the op's outputs, then its residuals.
    `backward(plan, *output_gradients, *saved)` returns a tuple of input gradients. Without it, the reference's runs.
    It gets the saved tensors that its parameters name, in any order.
    `checks_indices` says that these check every index before they use it, so that core need not: on an accelerator by a
    device-side assertion, and on the CPU by raising IndexError.
    """

    plan: Callable[[Call, Chip], Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    checks_indices: bool = False

    @staticmethod
    def from_function(
        function: Callable[..., Any], *, plan: Callable[[Call, Chip], Any] | None = None, backward: bool = True
    ) -> "Kernel":
        """A kernel from an `autograd.Function`, an op in `torch.ops` or any function that autograd can differentiate.

        `function` takes the op's arguments by position and returns its outputs, which its residuals may follow.
        `plan` may return a Refusal. With `backward=False` the function is never differentiated, and the reference's
        backward runs.
        """
        return FunctionKernel(plan or _accept, function, function if backward else None)


class FunctionKernel(Kernel):
    """Its `forward` is an existing function, which wrapped.py fits to the op when the kernel is registered."""


def _accept(call: Call, chip: Chip) -> None:
    return None
