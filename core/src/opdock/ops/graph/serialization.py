"""The state that a pickled graph holds, and the checks that it must pass to load."""

import traceback
from typing import Any

import torch
from torch import Tensor

from opdock.ops.graph import ids
from opdock.ops.graph.csr import DST, SRC
from opdock.ops.graph.stream_cache import StreamCached, is_readable
from opdock.runtime.base import torch_private
from opdock.runtime.schema.call import argument_error, dtype_name
from opdock.runtime.schema.signature import check_choice

_FORMAT = 1
_KEYS = ("format", "edges", "num_nodes", "id_dtype")  # sorted orders are never stored, so none can be stale
_WHERE = "loading a Graph"


def state_of(edges: Tensor, sizes: tuple[int, int], id_dtype: torch.dtype) -> dict[str, Any]:
    return {"format": _FORMAT, "edges": edges, "num_nodes": sizes, "id_dtype": dtype_name(id_dtype)}


def read_state(state: Any) -> tuple[StreamCached, tuple[int, int], torch.dtype]:
    """The edges, the counts of sources and destinations, and the ids' dtype."""
    if not isinstance(state, dict):
        raise TypeError(f"{_WHERE}: the pickle holds a {type(state).__name__}; expected a dict")
    if state.get("format") != _FORMAT:
        raise ValueError(f"{_WHERE}: the pickle has format {state.get('format')}; expected {_FORMAT}. Upgrade opdock")
    if state.keys() != set(_KEYS):
        raise ValueError(f"{_WHERE}: the pickle has the keys {list(state)}; expected {list(_KEYS)}")

    edges, pair = state["edges"], state["num_nodes"]
    ids.check_id_tensor(_WHERE, "edges", edges, 2)
    if edges.dtype != torch.int32:
        raise argument_error(_WHERE, "edges", f"has dtype {edges.dtype}", "int32", TypeError)
    if edges.shape[0] != 2:
        raise argument_error(_WHERE, "edges", f"has shape {list(edges.shape)}", "[2, edges]", ValueError)
    ids.checked_count(_WHERE, "num_edges", edges.shape[1])
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise argument_error(_WHERE, "num_nodes", f"is {pair!r}", "(num_src, num_dst)", ValueError)
    sizes = ids.checked_count(_WHERE, "num_nodes", pair[0]), ids.checked_count(_WHERE, "num_nodes", pair[1])
    check_choice(_WHERE, "id_dtype", state["id_dtype"], ("int32", "int64"))

    kept = _Unread(edges, sizes) if _tensors_are_filled_later() else StreamCached(_checked(edges, sizes))
    return kept, sizes, getattr(torch, state["id_dtype"])


def _checked(edges: Tensor, sizes: tuple[int, int]) -> Tensor:
    ids.check_ranges(_WHERE, ("src", edges[SRC], sizes[SRC]), ("dst", edges[DST], sizes[DST]))
    if not edges.is_inference():
        return edges
    with torch_private.outside_inference():
        return edges.clone()


def _tensors_are_filled_later() -> bool:
    """In the format that is not a zip file, `torch.load` builds every object first, over uninitialised memory."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


class _Unread(StreamCached):
    """Edges that are checked at their first use."""

    def __init__(self, edges: Tensor, sizes: tuple[int, int]) -> None:
        super().__init__(edges, just_made=False)
        self._limits: tuple[int, int] | None = sizes

    def get(self) -> tuple[Tensor, ...]:
        if self._limits is not None and is_readable(self._tensors[0]):
            super().__init__(_checked(self._tensors[0], self._limits))
            self._limits = None
        return super().get()
