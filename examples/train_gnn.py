"""Trains small PyG models to classify the nodes of one graph, stock and on opdock, and prints the test accuracy."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, TransformerConv

import opdock

ATTENTION = {"gat": GATConv, "gatv2": GATv2Conv, "transformer": TransformerConv}
MODELS = ("gcn", *ATTENTION)


class Nodes(NamedTuple):
    x: Tensor
    y: Tensor
    edge_index: Tensor
    train_mask: Tensor
    val_mask: Tensor
    test_mask: Tensor


def read_npz(path: str | Path) -> Nodes:
    with np.load(path) as arrays:
        if missing := [name for name in Nodes._fields if name not in arrays]:
            raise ValueError(f"{path} lacks {', '.join(missing)}; expected the arrays {', '.join(Nodes._fields)}")
        x, y, edge_index, *masks = (torch.from_numpy(arrays[name]) for name in Nodes._fields)
    return Nodes(x.float(), y.long(), edge_index.long(), *(mask.bool() for mask in masks))


def read_cora(folder: Path) -> Nodes:
    """PyG downloads it into `folder` unless it is there."""
    data = Planetoid(str(folder), "Cora")[0]
    return Nodes(*(data[name] for name in Nodes._fields))


class Classifier(nn.Module):
    def __init__(self, name: str, features: int, classes: int) -> None:
        super().__init__()
        self.activation: nn.Module
        if name == "gcn":
            self.first, self.second = GCNConv(features, 16), GCNConv(16, classes)
            self.activation, self.dropout = nn.ReLU(), 0.5
        else:
            layer = ATTENTION[name]
            self.first, self.second = layer(features, 8, heads=8, dropout=0.6), layer(64, classes, dropout=0.6)
            self.activation, self.dropout = nn.ELU(), 0.6

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        hidden = self.activation(self.first(F.dropout(x, self.dropout, self.training), edge_index))
        logits: Tensor = self.second(F.dropout(hidden, self.dropout, self.training), edge_index)
        return logits


def train(name: str, data: Nodes, *, patched: bool, epochs: int = 200, seed: int = 0) -> float:
    """The test accuracy at the epoch with the lowest validation loss."""
    torch.manual_seed(seed)
    model = Classifier(name, data.x.shape[1], int(data.y.max()) + 1).to(data.x.device)
    if patched:
        opdock.integrations.pyg.patch(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    x = F.normalize(data.x, p=1)
    history: list[tuple[float, float]] = []
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x, data.edge_index)[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        with torch.inference_mode():
            logits = model.eval()(x, data.edge_index)
            loss = F.cross_entropy(logits[data.val_mask], data.y[data.val_mask])
            history.append((loss.item(), (logits.argmax(1) == data.y)[data.test_mask].double().mean().item()))
    return min(history)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("npz", nargs="?", type=Path, help=f"a file with the arrays {', '.join(Nodes._fields)}")
    source.add_argument("--planetoid", type=Path, metavar="FOLDER", help="use Cora, which PyG downloads into FOLDER")
    parser.add_argument("--model", choices=MODELS, help="by default, all")
    parser.add_argument("--run", choices=("stock", "patched"), help="by default, both")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    data = read_npz(options.npz) if options.npz else read_cora(options.planetoid)
    data = Nodes(*(tensor.to(options.device) for tensor in data))
    print(f"{data.x.shape[0]} nodes and {data.edge_index.shape[1]} edges on {options.device}")
    with opdock.record() as calls:
        for name in [options.model] if options.model else MODELS:
            for run in [options.run] if options.run else ("stock", "patched"):
                accuracy = train(name, data, patched=run == "patched", epochs=options.epochs, seed=options.seed)
                print(f"{name:11}  {run:7}  test accuracy {accuracy:.1%}")
    if options.run != "stock":
        print(f"\n{calls.summary()}")


if __name__ == "__main__":
    main()
