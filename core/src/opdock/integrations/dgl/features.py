"""`ndata` and `edata`, and the rows of them that a user's function sees."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.schema.call import argument_error


class Features(MutableMapping[str, Tensor]):
    """Named tensors, each with a row for every node, or for every edge."""

    def __init__(self, name: str, rows: int, device: torch.device, tensors: Mapping[str, Tensor] | None = None) -> None:
        self.name, self.rows, self.device = name, rows, device
        self.tensors: dict[str, Tensor] = {}
        self.write(tensors or {})

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise KeyError(f"{self.name} has no {key!r}; it has {list(self.tensors)}")
        return self.tensors[key]

    def __setitem__(self, key: str, value: Tensor) -> None:
        self._check(key, value, self.rows)
        self.tensors[key] = value

    def __delitem__(self, key: str) -> None:
        del self.tensors[key]

    def __contains__(self, key: object) -> bool:
        return key in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return repr(self.tensors)

    def write(self, tensors: Mapping[str, Tensor], ids: Tensor | None = None) -> None:
        """All of `tensors` or none. With `ids` they hold only those rows, and a new feature's other rows are zero."""
        for key, value in tensors.items():
            self._check(key, value, self.rows if ids is None else ids.shape[0])
        self.tensors.update({key: t if ids is None else self._merged(key, t, ids) for key, t in tensors.items()})

    def at(self, ids: Tensor) -> "Features":
        """Those rows of each."""
        return Gathered(self, ids.shape[0], lambda tensor: tensor.index_select(0, ids))

    def _merged(self, key: str, value: Tensor, ids: Tensor) -> Tensor:
        whole = self[key] if key in self else value.new_zeros(self.rows, *value.shape[1:])
        if (whole.shape[1:], whole.dtype) != (value.shape[1:], value.dtype):
            found, expected = (f"rows of {list(t.shape[1:])} in {t.dtype}" for t in (value, whole))
            raise argument_error(self.name, key, f"gets {found}", f"{expected}, as it has", ValueError)
        return whole.index_copy(0, ids.long(), value)

    def _check(self, key: str, value: Any, rows: int) -> None:
        if not isinstance(value, Tensor):
            raise argument_error(self.name, key, f"has type {type(value).__name__}", "a tensor", TypeError)
        if value.ndim == 0 or value.shape[0] != rows:
            raise argument_error(self.name, key, f"has shape {list(value.shape)}", f"[{rows}, ...]", ValueError)
        if value.device != self.device:
            raise argument_error(self.name, key, f"is on {value.device}", f"{self.device}, as the graph is", ValueError)


class Gathered(Features):
    """Rows of other features. Each is gathered when it is first read, as a function reads few of them."""

    def __init__(self, whole: Features, rows: int, gather: Callable[[Tensor], Tensor]) -> None:
        super().__init__(whole.name, rows, whole.device)
        self.tensors, self._ungathered, self._gather = dict(whole), set(whole), gather

    def __getitem__(self, key: str) -> Tensor:
        tensor = super().__getitem__(key)
        if key in self._ungathered:
            self[key] = tensor = self._gather(tensor)
        return tensor

    def __setitem__(self, key: str, value: Tensor) -> None:
        super().__setitem__(key, value)
        self._ungathered.discard(key)

    def __repr__(self) -> str:
        return repr(dict(self))
