"""The graphs made from PyG's `edge_index`: shared by every layer, and kept for as long as that tensor lives.

A tensor's version misses writes through `.data`, NumPy or a raw kernel, and an inference tensor has none. So each use
compares the ids with a private copy, and the tensor's identity only says which copy to try. On an accelerator the host
waits for that answer once in a model's forward. While the version then stays the same, the device asserts it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops.floats import working_dtype
from opdock.ops.graph import structure
from opdock.ops.graph.ids import are_below, check_ranges
from opdock.ops.graph.stream_cache import StreamCached, is_keepable, is_readable
from opdock.ops.graph.structure import Graph
from opdock.ops.indices import owners_of
from opdock.runtime.base import environment, torch_private
from opdock.runtime.execution import assertions

_EDITED = "`edge_index` was written during the model's forward without torch's knowledge, as through `.data`"


class Edges(NamedTuple):
    """Two rows of ids, in one of PyG's forms."""

    ids: tuple[Tensor, ...]  # [2, edges]; or [edges], for both rows; or the first row's offsets, and the second row
    owner: Any  # the graph is kept while this lives
    sorted_row: int | None = None  # a claim, which is checked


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

    def __init__(self, ids: tuple[Tensor, ...], sorted_row: int | None = None) -> None:
        self._kind, self._ids, self._sorted_row = _kind(ids), StreamCached(*ids), sorted_row
        self._is_index = len(ids) == ids[0].ndim == 1
        self._graphs: dict[Layout, Graph] = {}
        self._checked: set[Layout] = set()
        self._norms: dict[tuple[Layout, torch.dtype], StreamCached] = {}
        self._positions: StreamCached | None = None

    def matches(self, ids: tuple[Tensor, ...]) -> bool:
        return self._kind == _kind(ids) and all(map(torch.equal, self._ids.get(), ids))

    def assert_matches(self, ids: tuple[Tensor, ...]) -> None:
        for own, given in zip(self._ids.get(), ids, strict=True):
            assertions.assert_all(own == given, _EDITED)

    def has_served(self, ids: tuple[Tensor, ...], layout: Layout) -> bool:
        """Whether its ids were good for a call like this one, so that trying them can raise nothing."""
        return layout in self._checked and self._kind == _kind(ids)

    def unchecked(self, layout: Layout, trains: bool) -> Graph:
        """On an accelerator it may hold bad ids, for which the ops give NaN."""
        if (graph := self._graphs.get(layout)) is None:
            ends, sizes = self._ends(layout), (layout.num_src, layout.num_dst)
            if not is_readable(ends):
                graph = Graph(ends[0], ends[1], sizes)
                self._checked.add(layout)
            else:
                if are_good := layout.loops or ends.is_cpu:  # it has waited already, or never waits
                    self._check(layout, ends)
                end = self._sorted_end(layout, ends)
                sorts = trains and end is None and not self._is_index  # an index has no sources to send gradients to
                graph = structure.from_pairs(ends, sizes, are_good=are_good, sorts=sorts)
                if end is not None:
                    structure.take_order(graph, end)
            self._graphs[layout] = graph
        return graph

    def check(self, layout: Layout) -> None:
        if layout not in self._checked:
            self._check(layout, self._ends(layout))

    def derive(self, layout: Layout, norm: torch.dtype | None, positions: bool, trains: bool) -> Derived:
        graph = self.unchecked(layout, trains)
        self.check(layout)
        if norm is not None and (layout, norm) not in self._norms:
            self._norms[layout, norm] = StreamCached(_norm(graph, norm))
        weights = None if norm is None else self._norms[layout, norm].get()[0]
        if not positions:
            return Derived(graph, weights)
        if self._positions is None:
            is_loop = torch.eq(*self._rows())
            self._positions = StreamCached((~is_loop).nonzero()[:, 0], is_loop.nonzero()[:, 0])
        return Derived(graph, weights, *self._positions.get())

    def _check(self, layout: Layout, ends: Tensor) -> None:
        if self._is_index:
            check_ranges("aggregation", ("index", ends[1], layout.num_dst))
        elif layout.num_src != layout.num_dst or not are_below(ends, layout.num_dst):
            with _naming_nodes(layout):
                check_ranges("Graph", ("src", ends[0], layout.num_src), ("dst", ends[1], layout.num_dst))
        self._checked.add(layout)

    def _sorted_end(self, layout: Layout, ends: Tensor) -> int | None:
        if self._sorted_row is None or layout.loops or not is_keepable(ends):
            return None
        keys = ends[end := self._sorted_row ^ layout.flipped]
        return end if (keys[1:] >= keys[:-1]).all() else None

    def _rows(self) -> Tensor:
        first, *rest = self._ids.get()
        if not rest:
            return first.expand(2, -1) if self._is_index else first
        return torch.stack([owners_of(first[1:], rest[0].shape[0]).to(rest[0].dtype), rest[0]])

    def _ends(self, layout: Layout) -> Tensor:
        """The sources, and below them the destinations."""
        ids = with_loops(self._rows(), layout.num_loops) if layout.loops else self._rows()
        return ids.flip(0) if layout.flipped and not self._is_index else ids


@dataclass
class _Entry:
    owner: weakref.ref[Any]
    snapshot: _Snapshot
    stamp: Any = None  # of the ids, when the host last saw that they matched


class _Forward(threading.local):
    """The model's forward that this thread is in."""

    token: object | None = None
    asserted_on: tuple[torch.device, ...] = ()


_Kind = tuple[Any, ...]
_by_owner: dict[int, _Entry] = {}
# Checkpointing and `cached=True` bring the same ids in another tensor.
_newest: weakref.WeakValueDictionary[_Kind, _Snapshot] = weakref.WeakValueDictionary()
_forward = _Forward()


def forget() -> None:
    """Free every graph. One that is needed again is sorted again."""
    _by_owner.clear()


def begin_forward() -> None:
    _forward.token = object()


def end_forward() -> None:
    """A device that cannot assert is waited for here, so that no result outlives a failed comparison."""
    devices, _forward.token, _forward.asserted_on = _forward.asserted_on, None, ()
    for device in devices:
        assertions.raise_if_failed(device, wait=True)


def derive(edges: Edges, layout: Layout, norm: torch.dtype | None, positions: bool, *, waits: bool = False) -> Derived:
    """With `waits`, the host sees the comparison's answer even inside a model's forward."""
    if torch_private.dispatch_modes():
        # A mode must see the same ops whether or not the graph is new: selective checkpointing replays them in order.
        with torch_private.without_user_modes():
            found = _derive(edges, layout, norm, positions, waits)
            found.graph.prepare()
        return found
    return _derive(edges, layout, norm, positions, waits)


def _derive(edges: Edges, layout: Layout, norm: torch.dtype | None, positions: bool, waits: bool) -> Derived:
    trains = torch.is_grad_enabled()
    with torch_private.outside_inference():
        snapshot = (None if waits else _trusted_snapshot(edges)) or _snapshot_of(edges)
        return snapshot.derive(layout, norm, positions, trains)


def apply(ops: Callable[[Graph], Tensor], edges: Edges, layout: Layout) -> Tensor:
    """`ops(graph)`, with the wait for the device put last, so that the host sorts and plans while the device works.

    So `ops` must have no side effect: its result is dropped if the ids turn out to be bad, or to have changed.
    """
    if torch_private.dispatch_modes():
        return ops(derive(edges, layout, None, False).graph)
    trains = torch.is_grad_enabled()
    if trusted := _trusted_snapshot(edges):
        snapshot, result = trusted, ops(trusted.unchecked(layout, trains))
    else:
        likely = _likely_snapshot(edges, layout)
        if likely:
            result = ops(likely.unchecked(layout, trains))
        if (snapshot := _snapshot_of(edges)) is not likely:
            result = ops(snapshot.unchecked(layout, trains))
    snapshot.check(layout)
    return result


def with_loops(ids: Tensor, count: int) -> Tensor:
    """[2, edges] ids less their self-loops, and then one for each of the first nodes. It waits for the device."""
    loops = torch.arange(count, dtype=ids.dtype, device=ids.device)
    return torch.cat([ids[:, torch.ne(*ids.unbind())], loops.expand(2, -1)], 1)


def _stamp(ids: tuple[Tensor, ...]) -> Any:
    """Equal for ids that torch has not written within one forward. None where the host must compare them."""
    if _forward.token is None or ids[0].is_cpu or environment.DEBUG or not is_keepable(ids[0]):
        return None
    if any(tensor.is_inference() for tensor in ids):
        return None
    return _forward.token, _kind(ids), [(t.data_ptr(), t.stride(), torch_private.version(t)) for t in ids]


def _trusted_snapshot(edges: Edges) -> _Snapshot | None:
    entry = _by_owner.get(id(edges.owner))
    if entry is None or entry.stamp is None or entry.stamp != _stamp(edges.ids):
        return None
    entry.snapshot.assert_matches(edges.ids)
    if (device := edges.ids[0].device) not in _forward.asserted_on:
        _forward.asserted_on += (device,)
    return entry.snapshot


def _likely_snapshot(edges: Edges, layout: Layout) -> _Snapshot | None:
    """None where nothing waits, and where a dropped result would upset checkpointing's count of saved tensors."""
    entry, first = _by_owner.get(id(edges.owner)), edges.ids[0]
    if entry is None or first.is_cpu or not entry.snapshot.has_served(edges.ids, layout):
        return None
    return entry.snapshot if is_keepable(first) and not torch_private.may_hook_saved_tensors() else None


def _snapshot_of(edges: Edges) -> _Snapshot:
    ids, key, held = edges.ids, id(edges.owner), _by_owner
    if not is_keepable(ids[0]):
        return _Snapshot(ids)
    entry = held.get(key)
    if entry is None or not entry.snapshot.matches(ids):
        snapshot = _newest.get(kind := _kind(ids))
        if snapshot is None or (entry and snapshot is entry.snapshot) or not snapshot.matches(ids):
            with torch_private.outside_inference():
                snapshot = _newest[kind] = _Snapshot(tuple(tensor.clone() for tensor in ids), edges.sorted_row)
        entry = held[key] = _Entry(weakref.ref(edges.owner, lambda _: held.pop(key, None)), snapshot)
    entry.stamp = _stamp(ids)
    return entry.snapshot


def _kind(ids: tuple[Tensor, ...]) -> _Kind:
    return ids[0].shape, ids[0].dtype, ids[0].device, len(ids), ids[-1].shape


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
