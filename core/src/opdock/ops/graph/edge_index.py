"""The graphs made from PyG's `edge_index`: shared by every layer, and kept for as long as that tensor lives.

A tensor's version misses writes through `.data`, NumPy or a raw kernel, and an inference tensor has none. So each use
compares the ids with a private copy, and the tensor's identity only says which copy to try.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.ops.floats import working_dtype
from opdock.ops.graph import structure
from opdock.ops.graph.ids import check_ranges
from opdock.ops.graph.stream_cache import StreamCached, is_keepable, is_readable
from opdock.ops.graph.structure import Graph
from opdock.runtime.base import torch_private


class Layout(NamedTuple):
    """How a layer reads an `edge_index`."""

    num_src: int
    num_dst: int
    flipped: bool  # the second row holds the sources
    loops: bool  # the self-loops are dropped, and one for each node goes last

    @property
    def num_loops(self) -> int:
        return min(self.num_src, self.num_dst)


class Derived(NamedTuple):
    """A graph, and whichever of the rest was asked for."""

    graph: Graph
    norm: Tensor | None = None  # GCN's weights for edges that have none
    kept: Tensor | None = None  # the positions in `edge_index` of the edges that are not self-loops
    dropped: Tensor | None = None  # and of those that are


class _Snapshot:
    """The ids that an `edge_index` held at one time, and what has been made from them."""

    def __init__(self, ids: Tensor) -> None:
        self._kind, self._ids = _kind(ids), StreamCached(ids)
        self._graphs: dict[Layout, Graph] = {}
        self._checked: set[Layout] = set()
        self._norms: dict[tuple[Layout, torch.dtype], StreamCached] = {}
        self._positions: StreamCached | None = None

    def matches(self, edge_index: Tensor) -> bool:
        return self._kind == _kind(edge_index) and torch.equal(self._ids.get()[0], edge_index)

    def has_served(self, edge_index: Tensor, layout: Layout) -> bool:
        """Whether its ids were good for a call like this one, so that trying them can raise nothing."""
        return layout in self._checked and self._kind == _kind(edge_index)

    def unchecked(self, layout: Layout) -> Graph:
        """On an accelerator it may hold bad ids, for which the ops give NaN."""
        if (graph := self._graphs.get(layout)) is None:
            (src, dst), sizes = _ends(self._ids.get()[0], layout), (layout.num_src, layout.num_dst)
            # It has waited already, never waits, or cannot wait.
            at_once = layout.loops or src.device.type == "cpu" or not is_readable(src)
            with _naming_nodes(layout):
                graph = self._graphs[layout] = (Graph if at_once else structure.unchecked)(src, dst, sizes)
            if at_once:
                self._checked.add(layout)
        return graph

    def check(self, layout: Layout) -> None:
        if layout not in self._checked:
            src, dst = _ends(self._ids.get()[0], layout)
            with _naming_nodes(layout):
                check_ranges("Graph", ("src", src, layout.num_src), ("dst", dst, layout.num_dst))
            self._checked.add(layout)

    def derive(self, layout: Layout, norm: torch.dtype | None, positions: bool) -> Derived:
        graph = self.unchecked(layout)
        self.check(layout)
        if norm is not None and (layout, norm) not in self._norms:
            self._norms[layout, norm] = StreamCached(_norm(graph, norm))
        weights = None if norm is None else self._norms[layout, norm].get()[0]
        if not positions:
            return Derived(graph, weights)
        if self._positions is None:
            is_loop = torch.eq(*self._ids.get()[0])
            self._positions = StreamCached((~is_loop).nonzero()[:, 0], is_loop.nonzero()[:, 0])
        return Derived(graph, weights, *self._positions.get())


_Kind = tuple[torch.Size, torch.dtype, torch.device]
_by_tensor: dict[int, tuple[weakref.ref[Tensor], _Snapshot]] = {}
# Checkpointing and `cached=True` bring the same ids in another tensor.
_newest: weakref.WeakValueDictionary[_Kind, _Snapshot] = weakref.WeakValueDictionary()


def forget() -> None:
    """Free every graph. One that is needed again is sorted again."""
    _by_tensor.clear()


def derive(edge_index: Tensor, layout: Layout, norm: torch.dtype | None, positions: bool) -> Derived:
    if torch_private.dispatch_modes():
        # A mode must see the same ops whether or not the graph is new: selective checkpointing replays them in order.
        with torch_private.without_user_modes():
            found = _derive(edge_index, layout, norm, positions)
            found.graph.prepare()
        return found
    return _derive(edge_index, layout, norm, positions)


def _derive(edge_index: Tensor, layout: Layout, norm: torch.dtype | None, positions: bool) -> Derived:
    with torch_private.outside_inference():
        return _snapshot_of(edge_index).derive(layout, norm, positions)


def apply(ops: Callable[[Graph], Tensor], edge_index: Tensor, layout: Layout) -> Tensor:
    """`ops(graph)`, with the wait for the device put last, so that the host sorts and plans while the device works.

    So `ops` must have no side effect: its result is dropped if the ids turn out to be bad, or to have changed.
    """
    if torch_private.dispatch_modes():
        return ops(derive(edge_index, layout, None, False).graph)
    if snapshot := _likely_snapshot(edge_index, layout):
        result = ops(snapshot.unchecked(layout))
    if not (snapshot and snapshot.matches(edge_index)):
        snapshot = _snapshot_of(edge_index)
        result = ops(snapshot.unchecked(layout))
    snapshot.check(layout)
    return result


def _likely_snapshot(edge_index: Tensor, layout: Layout) -> _Snapshot | None:
    """None where nothing waits, and where a dropped result would upset checkpointing's count of saved tensors."""
    _, snapshot = _by_tensor.get(id(edge_index), (None, None))
    if snapshot is None or not snapshot.has_served(edge_index, layout) or edge_index.device.type == "cpu":
        return None
    return snapshot if is_keepable(edge_index) and not torch_private.may_hook_saved_tensors() else None


def _snapshot_of(edge_index: Tensor) -> _Snapshot:
    if not is_keepable(edge_index):
        return _Snapshot(edge_index)
    key, kind, held = id(edge_index), _kind(edge_index), _by_tensor
    _, own = held.get(key, (None, None))
    if own is not None and own.matches(edge_index):
        return own
    snapshot = _newest.get(kind)
    if snapshot is None or snapshot is own or not snapshot.matches(edge_index):
        with torch_private.outside_inference():
            snapshot = _newest[kind] = _Snapshot(edge_index.clone())
    held[key] = weakref.ref(edge_index, lambda _: held.pop(key, None)), snapshot
    return snapshot


def _kind(edge_index: Tensor) -> _Kind:
    return edge_index.shape, edge_index.dtype, edge_index.device


def _ends(ids: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    if layout.loops:
        loops = torch.arange(layout.num_loops, dtype=ids.dtype, device=ids.device)
        ids = torch.cat([ids[:, ids[0] != ids[1]], loops.expand(2, -1)], 1)
    return ids[int(layout.flipped)], ids[int(not layout.flipped)]


@contextlib.contextmanager
def _naming_nodes(layout: Layout) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        nodes = f"{layout.num_src} source and {layout.num_dst} destination nodes"
        raise IndexError(f"`edge_index` names a node that does not exist, as there are {nodes}. {error}") from None


def _norm(graph: Graph, dtype: torch.dtype) -> Tensor:
    degrees = graph.in_degrees()
    scales = degrees.to(working_dtype(dtype)).rsqrt().masked_fill_(degrees == 0, 0)
    src, dst = graph.edges()
    return (scales.index_select(0, src) * scales.index_select(0, dst)).to(dtype)
