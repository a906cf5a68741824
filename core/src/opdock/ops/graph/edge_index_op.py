"""Finds a PyG layer's graph. In compiled code a custom op does so on each run, which spares that code the sort too.

Exported programs hold that op, so `import opdock` registers it, and its name and schema must never change.
"""

import torch
from torch import Tensor

from opdock.ops.graph import structure
from opdock.ops.graph.edge_index import Derived, Edges, Layout, derive
from opdock.runtime.base import torch_private


def find(edges: Edges, layout: Layout, *, norm: torch.dtype | None = None, positions: bool = False) -> Derived:
    """Compiled code takes only a [2, edges] tensor."""
    if not torch.compiler.is_compiling():
        return derive(edges, layout, norm, positions)
    (edge_index,) = edges.ids
    # The compiler merges equal calls, and then loses a size that depends on the data. It never merges two `empty`s.
    apart = torch.empty(0, device=edge_index.device) if layout.loops else None
    tensors = _op(edge_index, *layout, norm, positions, apart)
    kept, dropped = tensors[-2:] if positions else (None, None)
    return Derived(structure._unflatten(tensors[:5], "int64"), None if norm is None else tensors[5], kept, dropped)


def _tensors(
    edge_index: Tensor,
    num_src: int,
    num_dst: int,
    flipped: bool,
    loops: bool,
    norm: torch.dtype | None,
    positions: bool,
    apart: Tensor | None,
) -> list[Tensor]:
    """The graph's five tensors and then the rest. They are copies, as compiled code reuses an op's results' memory."""
    # It waits, as compiled kernels write their buffers without a change of version.
    layout = Layout(num_src, num_dst, flipped, loops)
    graph, *rest = derive(Edges((edge_index,), edge_index), layout, norm, positions, waits=True)
    found = [*structure._flatten(graph)[0], *rest]
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in found if tensor is not None]


def _fake_tensors(
    edge_index: Tensor,
    num_src: int,
    num_dst: int,
    flipped: bool,
    loops: bool,
    norm: torch.dtype | None,
    positions: bool,
    apart: Tensor | None,
) -> list[Tensor]:
    context = torch.library.get_ctx()
    # The count has a symbol of its own, and at least one edge, so that no size test depends on the data.
    count = context.new_dynamic_size(min=1) if loops else edge_index.shape[1]
    shapes = [(2, count), (3, count), (num_src + 1,), (3, count), (num_dst + 1,)]
    found = [edge_index.new_empty(shape, dtype=torch.int32) for shape in shapes]
    if norm is not None:
        found.append(edge_index.new_empty(count, dtype=norm))
    if positions:
        kept = count - torch.sym_min(num_src, num_dst)
        torch._check(kept >= 0)
        found += [edge_index.new_empty(size, dtype=torch.int64) for size in (kept, context.new_dynamic_size())]
    return found


# It waits for the device, so a CUDA graph must leave it out. Older releases of torch have no such tag.
_TAGS = [getattr(torch.Tag, tag) for tag in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, tag)]
# Not by `custom_op`, whose search for this file's source would be a tenth of `import opdock`.
_library = torch.library.Library("opdock_pyg", "FRAGMENT")
_library.define(torch.library.infer_schema(_tensors, mutates_args=(), op_name="graph"), tags=_TAGS)
# Where its sizes break a graph, Dynamo would go on to trace the op's own code.
_library.impl("graph", torch_private.outside_dynamo(_tensors), "CompositeExplicitAutograd")
torch_private.register_fake(_library, "graph", _fake_tensors)
_op = torch.ops.opdock_pyg.graph.default
