"""Watches the aten ops of a library's own op, and refuses one that is random or writes to a tensor it did not make.

Backward may run an op's function again, and compilers merge, reorder and drop its calls. Both need a pure function.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.schema import nested

_Result = TypeVar("_Result")

# For each op, by id, the tensors from outside it that it read while they required no gradient.
frozen: defaultdict[str, weakref.WeakValueDictionary[int, Tensor]] = defaultdict(weakref.WeakValueDictionary)


class ImpureOpError(RuntimeError):
    """An op's results are not a function of its arguments alone, or it has another effect."""


def random_error(who: str, how: str) -> ImpureOpError:
    return ImpureOpError(
        f"{who} is random or keeps state: {how}. Backward and torch.compile need the same results from the same "
        "arguments; draw the random values outside the op, and pass them in, or declare a `seed` and make them with "
        "`opdock.plugin.uniform`"
    )


def write_error(who: str, target: str) -> ImpureOpError:
    return ImpureOpError(
        f"{who} writes to {target}. Autograd and torch.compile would not see that; return the new value, and assign "
        "it outside the op"
    )


def run_watched(who: str, function: Callable[[], _Result], given: Mapping[str, Any]) -> _Result:
    """`function()`, stopped before its first draw or write. Gradients may flow from its results only to `given`."""
    with _Watch(who, given):
        results = function()
    if _reaches_another_leaf(list(_tensors([results])), list(_tensors(list(given.values())))):
        raise ImpureOpError(
            f"{who} uses a tensor that requires a gradient but is not an argument, so it would get none; "
            "pass it in, or detach it"
        )
    return results


def _reaches_another_leaf(results: Sequence[Tensor], given: Sequence[Tensor]) -> bool:
    def nodes(tensors: Sequence[Tensor]) -> list[Any]:
        return [t.grad_fn or torch.autograd.graph.get_gradient_edge(t).node for t in tensors if t.requires_grad]

    waiting, seen = nodes(results), {None, *nodes(given)}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


class _Watch(torch_private.DispatchMode):
    supports_higher_order_operators = True  # such as `torch.cond`, which have no schema and check their own bodies

    def __init__(self, who: str, given: Mapping[str, Any]) -> None:
        super().__init__()
        self._who = who
        self._given = dict(nested.named(Tensor, given.items()))
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._given_memory = {tensor.untyped_storage() for tensor in self._given.values()}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would give up, for good, on a compiled function that the op calls."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if hasattr(func, "_schema") and _may_have_effects(func):
            self._check_effects(func, args, kwargs)
        # `torch.tensor` builds its result out of sight, and shows it to modes through `lift_fresh`.
        read = () if func is torch.ops.aten.lift_fresh.default else _tensors([*args, *kwargs.values()])
        old = set()
        for tensor in read:
            old.add(storage := tensor.untyped_storage())
            if storage not in self._given_memory and storage not in self._made and not tensor.requires_grad:
                frozen[self._who][id(tensor)] = tensor
        results = func(*args, **kwargs)
        for tensor in _tensors([results]):
            if (storage := tensor.untyped_storage()) not in old:
                self._made.add(storage)
        return results

    def _check_effects(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        parameters = func._schema.arguments
        values = {p.name: p.default_value for p in parameters}
        values |= dict(zip(values, args, strict=False)) | dict(kwargs)
        if _draws(func, values):
            raise random_error(self._who, f"it calls {func}")
        written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        if values.get("training"):  # batch norm's schema does not declare these
            written += ["running_mean", "running_var"]
        for tensor in _tensors([values.get(name) for name in written]):
            self._check_write(func, tensor)

    def _check_write(self, func: Any, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if torch.Tag.inplace_view in func.tags:  # such as `unsqueeze_`, which leaves other views of the memory alone
            names = [name for name, given in self._given.items() if given is tensor]
        else:
            names = [name for name, given in self._given.items() if given.untyped_storage() is storage]
            if not names and storage not in self._made:
                raise write_error(self._who, f"a tensor from outside the op, with {func}")
        if names:
            raise write_error(self._who, f"`{names[0]}`, with {func}")


@functools.cache
def _may_have_effects(func: Any) -> bool:
    takes_training = any(parameter.name == "training" for parameter in func._schema.arguments)
    return takes_training or func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags


def _draws(func: Any, values: Mapping[str, Any]) -> bool:
    """Whether it takes numbers from the global generator. One that the op seeds for itself repeats."""
    if torch.Tag.nondeterministic_seeded not in func.tags or values.get("generator") is not None:
        return False
    switches = ["train", "training", "dropout", "dropout_p", *["p"] * ("dropout" in func.name())]
    return all(values.get(name) != 0 for name in switches)


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and value.layout is torch.strided:
            yield value
