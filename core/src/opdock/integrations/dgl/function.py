"""The built-in message and reduce functions of `dgl.function`.

Each only describes a step. Their fields have DGL's names, so that a graph here also takes DGL's own.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

__all__ = ["copy_e", "copy_u"]

ALL = "__ALL__"  # the value of dgl.ALL


@dataclass(frozen=True)
class CopyMessage:
    name: str
    in_field: str
    out_field: str


@dataclass(frozen=True)
class BinaryMessage:
    name: str
    lhs_field: str
    rhs_field: str
    out_field: str


@dataclass(frozen=True)
class Reducer:
    name: str
    msg_field: str
    out_field: str


def copy_u(u: str, out: str) -> CopyMessage:
    """The message `out` is the source's feature `u`."""
    return CopyMessage("copy_u", u, out)


def copy_e(e: str, out: str) -> CopyMessage:
    """The message `out` is the edge's feature `e`."""
    return CopyMessage("copy_e", e, out)


def publish(namespace: dict[str, Any], name: str, doc: str, function: Callable[..., Any]) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    namespace[name] = function
    namespace["__all__"].append(name)


def _publish_message(op: str, lhs: str, rhs: str) -> None:
    name, doc = (
        f"{lhs}_{op}_{rhs}",
        f"The message `out` on edge e from u to v is {op} of a feature of {lhs} and of {rhs}.",
    )
    publish(globals(), name, doc, lambda lhs_field, rhs_field, out: BinaryMessage(name, lhs_field, rhs_field, out))


def _publish_reducer(name: str) -> None:
    doc = f"The feature `out` of a node is the {name} of its messages `msg`."
    publish(globals(), name, doc, lambda msg, out: Reducer(name, msg, out))


for _op, _targets in itertools.product(("add", "sub", "mul", "div", "dot"), itertools.permutations("uve", 2)):
    _publish_message(_op, *_targets)
for _reduce in ("sum", "mean", "max", "min"):
    _publish_reducer(_reduce)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
