"""Tables of the dtypes that each argument may have. An op has one, and so has a kernel."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opdock.runtime.schema import nested
from opdock.runtime.schema.call import TensorMeta, dtype_name

DtypeTable = Mapping[str, tuple[torch.dtype, ...]]  # by the name of a tensor, a list of them or a dtype parameter


def dtypes_in(name: str, value: Any) -> Iterator[tuple[str, torch.dtype]]:
    """Each dtype of one of a Call's arguments, under a name such as `x` or `xs[2]`."""
    if isinstance(value, torch.dtype):
        yield name, value
    yield from ((label, meta.dtype) for label, meta in nested.named(TensorMeta, [(name, value)]))


def first_outside(table: DtypeTable, args: Mapping[str, Any]) -> tuple[str, torch.dtype, str] | None:
    """The first argument that the table does not allow: its name, its dtype, and what is allowed in words."""
    for name, allowed in table.items():
        for label, dtype in dtypes_in(name, args[name]):
            if dtype not in allowed:
                return label, dtype, _in_words(allowed)
    return None


def _in_words(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = map(dtype_name, dtypes)
    return f"{', '.join(others)} or {last}" if others else last
