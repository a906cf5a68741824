"""Checks the ids and counts that users hand to the graph functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops.graph.stream_cache import is_readable
from opdock.ops.indices import INT32_MAX
from opdock.runtime.schema.call import argument_error
from opdock.runtime.schema.signature import is_int

ID_DTYPES = (torch.int32, torch.int64)
Ids = Tensor | int | Sequence[int]


def checked_count(where: str, name: str, value: Any) -> int:
    if not is_int(value):
        raise argument_error(where, name, f"has type {type(value).__name__}", "an int", TypeError)
    if isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if not 0 <= value < INT32_MAX:
        raise argument_error(where, name, f"is {value}", f"0 to {INT32_MAX - 1}", ValueError)
    return value if isinstance(value, int) else int(value)


def check_id_tensor(where: str, name: str, value: Any, ndim: int = 1) -> None:
    if not isinstance(value, Tensor):
        raise argument_error(where, name, f"has type {type(value).__name__}", "a tensor", TypeError)
    if value.layout is not torch.strided:
        raise argument_error(where, name, f"has layout {value.layout}", "a dense tensor", TypeError)
    if value.dtype not in ID_DTYPES:
        raise argument_error(where, name, f"has dtype {value.dtype}", "int32 or int64", TypeError)
    if value.ndim != ndim:
        raise argument_error(where, name, f"has shape {list(value.shape)}", f"{ndim} dimension(s)", ValueError)


def are_below(ids: Tensor, limit: int) -> bool:
    """And none is negative. It waits for the device once."""
    if not ids.numel():
        return True
    least, most = torch.stack(torch.aminmax(ids)).tolist()
    return bool(least >= 0 and most < limit)


def check_ranges(where: str, *named: tuple[str, Tensor, int]) -> None:
    """Raise IndexError unless all ids lie below their limits. It waits for the device once, and not while tracing."""
    if not is_readable(named[0][1]) or not named[0][1].numel():
        return
    bounds = torch.stack([bound for _, ids, _ in named for bound in torch.aminmax(ids)]).tolist()
    for (name, ids, limit), least, most in zip(named, bounds[::2], bounds[1::2], strict=True):
        if least < 0 or most >= limit:
            position = int(((ids < 0) | (ids >= limit)).nonzero()[0])
            expected = f"ids from 0 to {limit - 1}" if limit else "no ids, as there is nothing to name"
            raise argument_error(
                where, name, f"holds {int(ids[position])} at position {position}", expected, IndexError
            )


def as_ids(where: str, name: str, value: Ids, device: torch.device) -> Tensor:
    """One id, or a list or a tensor of them, as a 1-D tensor."""
    if isinstance(value, Tensor):
        ids = value[None] if value.ndim == 0 else value
        check_id_tensor(where, name, ids)
        if ids.device != device:
            raise argument_error(where, name, f"is on {ids.device}", str(device), ValueError)
        return ids
    values = list(value) if isinstance(value, (list, tuple, range)) else [value]
    if not all(is_int(item) for item in values):
        expected = "an int, a list of ints or a tensor"
        raise argument_error(where, name, f"is a {type(value).__name__} that is not ints", expected, TypeError)
    return torch.tensor(values, dtype=torch.int64, device=device)
