"""DGL itself, and a GCN and a GAT in its style that are written against whichever module they are given."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from opdock.integrations.dgl import import_dgl


def load():
    if find_spec("dgl") is None:
        pytest.skip("needs DGL 2.1, which has wheels for Python 3.12 at most; see docs/guides/dgl.md")
    os.environ.setdefault("DGLBACKEND", "pytorch")  # or DGL writes its choice under the home directory
    return import_dgl()


def ring_with_chords(nodes, chords):
    """Every node has an edge in and none has a loop. With enough chords, a pair repeats."""
    src = torch.cat([torch.arange(nodes), torch.randint(nodes, (chords,))])
    return src, (src + torch.cat([torch.ones(nodes, dtype=torch.int64), torch.randint(1, nodes, (chords,))])) % nodes


class GCNLayer(nn.Module):
    def __init__(self, library, inner, width):
        super().__init__()
        self.fn, self.linear = library.function, nn.Linear(inner, width)

    def forward(self, g, x):
        with g.local_scope():
            g.srcdata["h"] = x * g.out_degrees().clamp(min=1).to(x.dtype).rsqrt()[:, None]
            g.update_all(self.fn.copy_u("h", "m"), self.fn.sum("m", "h"))
            return self.linear(g.dstdata["h"] * g.in_degrees().clamp(min=1).to(x.dtype).rsqrt()[:, None])


class GATLayer(nn.Module):
    def __init__(self, library, inner, width, heads=2):
        super().__init__()
        self.fn, self.softmax = library.function, library.ops.edge_softmax
        self.linear, self.attention = nn.Linear(inner, heads * width), nn.Parameter(torch.randn(2, heads, width))

    def forward(self, g, x):
        with g.local_scope():
            z = self.linear(x).unflatten(1, self.attention.shape[1:])
            g.srcdata.update({"z": z, "left": (z * self.attention[0]).sum(2, keepdim=True)})
            g.dstdata["right"] = (z[: g.num_dst_nodes()] * self.attention[1]).sum(2, keepdim=True)
            g.apply_edges(self.fn.u_add_v("left", "right", "score"))
            g.edata["a"] = self.softmax(g, nn.functional.leaky_relu(g.edata.pop("score"), 0.2))
            g.update_all(self.fn.u_mul_e("z", "a", "m"), self.fn.sum("m", "z"))
            return g.dstdata["z"].mean(1)


def train(library, layer, g, steps):
    """Two layers learn `ndata["y"]` from `ndata["x"]`. Gives each step's loss, then the weights, on the CPU."""
    torch.manual_seed(1)
    x, y = g.ndata["x"], g.ndata["y"]
    layers = nn.ModuleList([layer(library, x.shape[1], 8), layer(library, 8, 3)]).to(x.device, x.dtype)
    optimizer, losses = torch.optim.SGD(layers.parameters(), lr=0.3), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(layers[1](g, layers[0](g, x).tanh()), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().cpu())
    return [torch.stack(losses), *(weight.detach().cpu() for weight in layers.parameters())]
