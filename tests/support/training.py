"""A few steps of SGD on a device, held to the same steps on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F

from opdock import integrations

STEPS = 3


def trained(model, loss_of, device):
    """The losses of SGD, and how far it moved each parameter."""
    start, losses = copy.deepcopy(model.state_dict()), []
    model = model.to(device)
    for _ in range(STEPS):
        losses.append(loss := loss_of(model, device))
        with torch.no_grad():
            parameters = list(model.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter -= 0.1 * gradient
    moves = {name: parameter.detach().cpu() - start[name] for name, parameter in model.named_parameters()}
    return [loss.item() for loss in losses], moves


def assert_trained_alike(found, expected):
    (losses, moves), (expected_losses, expected_moves) = found, expected
    assert losses == pytest.approx(expected_losses, rel=1e-5) and losses[-1] < losses[0]
    for name, move in expected_moves.items():
        assert (moves[name] - move).norm() < 1e-3 * move.norm(), name


def transformer(family="Llama"):
    """A stock model, its patched copy, and `loss_of(model, device)`."""
    from support.language_models import some_ids, stock_and_patched

    models = stock_and_patched(family, fused_loss=True, num_hidden_layers=1)
    return *models, lambda model, device: model(some_ids(device), labels=some_ids(device)).loss


def gcn():
    GCN = pytest.importorskip("torch_geometric.nn").GCN

    stock, x, edges, labels = GCN(8, 16, 2, 3), torch.randn(12, 8), torch.randint(12, (2, 40)), torch.randint(3, (12,))
    patched = copy.deepcopy(stock)
    integrations.pyg.patch(patched)
    return stock, patched, lambda model, on: F.cross_entropy(model(x.to(on), edges.to(on)), labels.to(on))
