"""What each kind of module offers to `patch`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from opdock.integrations.transformers.stock_code import Assumptions
from opdock.integrations.transformers.verdicts import Verdict, Verdicts

FallBack = Callable[[str], None]  # to be called with the reason, before part of a module runs its own code
OTHER_ARGUMENTS = "it is called with other arguments than it was matched for"


@dataclass(frozen=True)
class Replacement:
    """For the modules of one class for which the same assumptions hold."""

    # Makes the forward. That returns a string, which is the reason, for a call that the stock forward must serve.
    build: Callable[[FallBack], Callable[..., Any]]
    # For one module as it stands now: the op, and why all its calls would keep their own code, or an empty string.
    inspect: Callable[[Any], tuple[str, str]]
    part: str = ""  # the path within the module that `include` and `exclude` go by
    # From the module and a call's arguments: whether the op is meant for that call. If not, nothing is reported.
    applies: Callable[[Any, tuple[Any, ...], dict[str, Any]], bool] | None = None
    form: Any = None  # what it computes, for a parent that fuses it with its neighbours
    fusions: tuple[str, ...] = ()  # the ops with which it may do so for its own children


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    ops: tuple[str, ...]  # the usual one first
    match: Callable[[Any, Any, Assumptions], Replacement]  # from a module and its class; or it raises NoMatch
    looks_like: Callable[[nn.Module], bool]  # by names. This only decides whether the report lists what did not match
    is_optional: bool = False  # it may keep its own code under `strict`
    is_inlined: bool = False  # in a compiled step with few tokens, its own code runs, for the compiler to fuse

    @cached_property
    def _verdicts(self) -> Verdicts:
        return Verdicts(self.match)

    def verdict_on(self, module: nn.Module) -> Verdict:
        return self._verdicts.all[self._verdicts.position_of(module)]
