"""Writes what a user of the installed opdock might store: `python tests/stored/write.py FOLDER`.

Each folder here is named for the commit that wrote it, and is never rewritten. `values.pt` holds each file's inputs,
and the results of plain PyTorch or of the stock model.
"""

import copy
import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch_geometric import nn as gnn

import opdock
from opdock.ops import graph, llm, moe

SRC, DST = torch.tensor([2, 0, 1, 0, 4, 3, 3]), torch.tensor([1, 1, 2, 2, 0, 3, 1])


class Llm(torch.nn.Module):
    def forward(self, ids, table, scale, cos, sin, teacher):
        x = llm.rms_norm(llm.embedding(ids, table), scale)
        q, k = llm.rope(x[None, None], x.flip(0)[None, None], cos, sin)
        x = llm.swiglu(q[0, 0], k[0, 0])
        logits = x @ table.T
        losses = llm.cross_entropy(logits, ids), llm.fused_linear_cross_entropy(x, table, ids, label_smoothing=0.1)
        return x, *losses, llm.tvd(logits.softmax(-1), teacher)

    def plain(self, ids, table, scale, cos, sin, teacher):
        x = F.rms_norm(table[ids], scale.shape, scale, 1e-6)
        q, k = (t * cos[0] + torch.cat([-t[:, 4:], t[:, :4]], 1) * sin[0] for t in (x, x.flip(0)))
        x = F.silu(q) * k
        logits = x @ table.T
        losses = F.cross_entropy(logits, ids), F.cross_entropy(logits, ids, label_smoothing=0.1)
        return x, *losses, (logits.softmax(-1) - teacher).abs().sum() / (2 * len(ids))

    def inputs(self):
        angles = torch.randn(1, 5, 4).repeat(1, 1, 2)
        floats = torch.randn(6, 8), torch.randn(8), angles.cos(), angles.sin(), torch.randn(5, 6).softmax(-1)
        return torch.tensor([3, 0, 5, 3, 1]), *floats


class Moe(torch.nn.Module):
    def forward(self, x, gate_up, down, choices, weights):
        indices, bin_ids, counts, bins = moe.route(choices, 3)
        rows = moe.grouped_mm(moe.gather(x, indices, bin_ids, bins, 2), down, bins)
        mixed = moe.scatter(rows, indices, bin_ids, weights.flatten(), bins, 2)
        return moe.experts(x, gate_up, down, choices, weights), mixed, counts

    def plain(self, x, gate_up, down, choices, weights):
        gate, up = torch.einsum("tkoi,ti->tko", gate_up[choices], x).chunk(2, -1)
        layer = torch.einsum("tk,tkoi,tki->to", weights, down[choices], F.silu(gate) * up)
        mixed = torch.einsum("tk,ti,tkio->to", weights, x, down[choices])
        return layer, mixed, choices.flatten().bincount(minlength=3).int()

    def inputs(self):
        choices = torch.tensor([[0, 2], [1, 0], [2, 1], [2, 0], [0, 1]])
        return torch.randn(5, 4), torch.randn(3, 8, 4), torch.randn(3, 4, 4), choices, torch.rand(5, 2)


class Attention(torch.nn.Module):
    def forward(self, g, x, lengths):
        out = graph.spmm(g, "mul", "sum", x, graph.edge_softmax(g, graph.sddmm(g, "dot", x, x)))
        return out, graph.segment_reduce(lengths, out, "mean")

    def plain(self, g, x, lengths):
        scores = torch.zeros(5, 5).index_put((DST, SRC), (x[SRC] * x[DST]).sum(1).exp())
        out = F.normalize(scores, p=1, dim=1) @ x
        return out, torch.stack([part.mean(0) for part in out.split(lengths.tolist())])

    def inputs(self):
        return graph.Graph(SRC, DST, 5), torch.randn(5, 3), torch.tensor([2, 3])


def export(path, model, args, kwargs=None, *, strict=False):
    program = torch.export.export(model, args, kwargs, strict=strict)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, path)


def patched(integration, stock):
    model = copy.deepcopy(stock)
    assert integration.patch(model).replaced
    return model


def write_graphs(folder):
    (folder / "graph.pickle").write_bytes(pickle.dumps(graph.Graph(SRC, DST, 5).prepare()))
    torch.save(graph.Graph(SRC.int(), DST.int(), (6, 4)), folder / "graph.pt")


def write_ops(folder):
    for name, model in {"llm": Llm(), "moe": Moe(), "graph": Attention()}.items():
        args = model.inputs()
        export(folder / f"{name}.pt2", model, args)
        yield name, (tuple(arg for arg in args if isinstance(arg, torch.Tensor)), model.plain(*args))


def write_pyg(folder):
    layers = gnn.GCNConv(3, 4), gnn.SAGEConv(4, 4), gnn.GATConv(4, 2, heads=2)
    stock = torch.nn.ModuleList(layers)
    model, args = patched(opdock.integrations.pyg, stock), (torch.randn(5, 3), torch.stack([SRC, DST]))
    torch.save(model, folder / "pyg.pt")

    class Chain(torch.nn.ModuleList):
        def forward(self, x, edge_index):
            for layer in self:
                x = layer(x, edge_index)
            return x

    export(folder / "pyg.pt2", Chain(model), args, strict=True)
    yield "pyg", (args, Chain(stock)(*args).detach())


def write_llama(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, initializer_range=0.5, **sizes)
    stock, ids = transformers.LlamaForCausalLM(config), torch.randint(16, (2, 5))
    model, options = patched(opdock.integrations.transformers, stock), {"labels": ids.clone(), "use_cache": False}
    torch.save(model, folder / "llama.pt")
    export(folder / "llama.pt2", model, (ids,), options)
    out = stock(ids, **options)
    out.loss.backward()
    gradients = {name: parameter.grad for name, parameter in stock.named_parameters()}
    yield "llama", (ids, {"loss": out.loss.detach(), "logits": out.logits.detach(), "gradients": gradients})


def write_objects(folder):
    """What a module may keep as an attribute: every op, a routing and a matrix."""
    families = {"llm": llm, "moe": moe, "graph": graph}
    named = {f"{key}.{name}": getattr(family, name) for key, family in families.items() for name in family.__all__}
    (folder / "objects.pickle").write_bytes(pickle.dumps((named, moe.route(DST, 4), graph.Coo(SRC, DST, 5, 4))))


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    folder.mkdir()
    write_graphs(folder)
    write_objects(folder)
    torch.save(dict([*write_ops(folder), *write_pyg(folder), *write_llama(folder)]), folder / "values.pt")
