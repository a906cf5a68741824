"""`dgl.graph` and `dgl.create_block`, for opdock's own DGLGraph."""

from typing import Any

import torch
from torch import Tensor

from opdock.integrations.dgl.dgl_graph import DGLGraph
from opdock.ops.graph import Graph, ids
from opdock.runtime.schema.call import argument_error

Device = str | torch.device | None


def graph(
    data: Any, *, num_nodes: int | None = None, idtype: torch.dtype | None = None, device: Device = None
) -> DGLGraph:
    """From `(src, dst)`, as tensors, arrays or lists. By default the last node is the highest that an edge names."""
    src, dst = _ends("graph", "data", data, idtype, device)
    count = max(_needed(src), _needed(dst)) if num_nodes is None else ids.checked_count("graph", "num_nodes", num_nodes)
    return DGLGraph(Graph(src, dst, count))


def create_block(
    data_dict: Any,
    num_src_nodes: int | None = None,
    num_dst_nodes: int | None = None,
    idtype: torch.dtype | None = None,
    device: Device = None,
) -> DGLGraph:
    """From `(src, dst)`: a bipartite graph whose destinations are also its first sources, as a sampler makes."""
    src, dst = _ends("create_block", "data_dict", data_dict, idtype, device)
    sources, destinations = (
        _needed(end) if count is None else ids.checked_count("create_block", name, count)
        for end, name, count in ((src, "num_src_nodes", num_src_nodes), (dst, "num_dst_nodes", num_dst_nodes))
    )
    return DGLGraph(Graph(src, dst, (sources, destinations)), "block")


def _ends(where: str, name: str, data: Any, idtype: torch.dtype | None, device: Device) -> list[Tensor]:
    if not isinstance(data, (tuple, list)) or len(data) != 2 or isinstance(data[0], str):
        raise argument_error(where, name, f"is a {type(data).__name__} that is no pair of ids", "(src, dst)", TypeError)
    if idtype not in (None, *ids.ID_DTYPES):
        raise argument_error(where, "idtype", f"is {idtype!r}", "torch.int32 or torch.int64", TypeError)
    ends = [torch.as_tensor(end) for end in data]
    ends = [end.long() if end.is_floating_point() and not end.numel() else end for end in ends]  # from an empty list
    for position, end in enumerate(ends):
        ids.check_id_tensor(where, f"{name}[{position}]", end)
        if idtype == torch.int32:  # or a bad id could wrap round to a good one
            ids.check_ranges(where, (f"{name}[{position}]", end, torch.iinfo(idtype).max))
    return [end.to(device=device, dtype=idtype) for end in ends]


def _needed(end: Tensor) -> int:
    return max(int(end.max()) + 1, 0) if end.numel() else 0
