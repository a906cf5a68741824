"""The MoE ops on floats, one assignment at a time, written apart from their references. Each returns a tuple."""

import math
from itertools import pairwise

import torch


def _places(indices, bins, starts=None, capacity=math.inf):
    """(assignment, buffer row) for each kept position. Without `starts`, an expert's rows begin where its bin does."""
    for expert, (start, stop) in enumerate(pairwise([0, *bins.tolist()])):
        for rank, assignment in enumerate(indices[start:stop].tolist()):
            if rank < capacity:
                yield assignment, (start if starts is None else starts[expert]) + rank


def _gather(x, places, rows, top_k):
    token_of = {row: assignment // top_k for assignment, row in places}
    padded = torch.cat([x, x.new_zeros(1, x.shape[1])])
    return padded[[token_of.get(row, x.shape[0]) for row in range(rows)]]


def _scatter(y, places, weights, count, top_k):
    assignments, rows = torch.tensor(list(places), dtype=torch.int64).reshape(-1, 2).unbind(1)
    terms = y[rows] if weights is None else y[rows] * weights[assignments, None]
    return (y.new_zeros(count // top_k, y.shape[1]).index_add(0, assignments // top_k, terms),)


def gather(x, indices, bin_ids, bins, top_k):
    return (_gather(x, _places(indices, bins), len(indices), top_k),)


def padded_gather(x, indices, bin_ids, bins, padded_bins, top_k, rows=None):
    starts = [0, *padded_bins.tolist()]
    return (_gather(x, _places(indices, bins, starts), starts[-1] if rows is None else rows, top_k),)


def _binned(indices, bins, capacity):
    return _places(indices, bins, [expert * capacity for expert in range(len(bins))], capacity)


def binned_gather(x, indices, bins, bin_size, top_k):
    buffer = _gather(x, _binned(indices, bins, bin_size), len(bins) * bin_size, top_k)
    return (buffer.view(len(bins), bin_size, x.shape[1]),)


def scatter(x, indices, bin_ids, weights, bins, top_k):
    return _scatter(x, _places(indices, bins), weights, len(indices), top_k)


def padded_scatter(x, indices, bin_ids, weights, bins, padded_bins, top_k):
    return _scatter(x, _places(indices, bins, [0, *padded_bins.tolist()]), weights, len(indices), top_k)


def binned_scatter(x, indices, weights, bins, top_k):
    return _scatter(x.flatten(0, 1), _binned(indices, bins, x.shape[1]), weights, len(indices), top_k)


def grouped_mm(x, weight, bins, bias=None):
    owners = [e for e, (start, stop) in enumerate(pairwise([0, *bins.tolist()])) for _ in range(start, stop)]
    out = torch.einsum("rp,rpq->rq", x[: len(owners)], weight[owners]) + (0 if bias is None else bias[owners])
    return (torch.cat([out, out.new_zeros(len(x) - len(owners), out.shape[1])]),)


def _logistic(z):
    return (1 + torch.tanh(z / 2)) / 2


def experts(x, gate_up, down, expert_ids, weights, activation="silu", gate_up_bias=None, down_bias=None, **options):
    token, choice = ((expert_ids >= 0) & (expert_ids < len(down))).nonzero(as_tuple=True)
    expert = expert_ids[token, choice].long()
    hidden = torch.einsum("ah,ajh->aj", x[token], gate_up[expert]) + (
        0 if gate_up_bias is None else gate_up_bias[expert]
    )
    inner = down.shape[2]
    gate, up = hidden.unflatten(1, (inner, 2)).unbind(2) if options.get("interleaved") else hidden.tensor_split(2, 1)
    if activation == "silu":
        gated = gate * _logistic(gate) * up
    elif activation == "gelu_tanh":
        gated = gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    else:
        limit = options.get("limit", 7.0)
        gate, up = torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, up.detach().sign() * limit, up)
        gated = gate * _logistic(options.get("alpha", 1.702) * gate) * (up + 1)
    y = torch.einsum("ai,ahi->ah", gated, down[expert]) + (0 if down_bias is None else down_bias[expert])
    return (x.new_zeros(x.shape).index_add(0, token, y * weights[token, choice, None]),)


def topk_softmax(logits, top_k, normalize=False, count=False):
    """An expert's rank is the number of those that beat it."""
    other, own, earlier = logits[..., None, :], logits[..., None], torch.ones(2 * logits.shape[-1:]).tril(-1).bool()
    ranks = ((other > own) | ((other == own) & earlier)).sum(-1)
    picks = (ranks[..., None, :] == torch.arange(top_k)[:, None]).double()
    weights = (picks * logits.exp()[..., None, :]).sum(-1)
    counts = [picks.flatten(0, -2).sum(0).int()] * count
    return weights / (weights if normalize else logits.exp()).sum(-1, keepdim=True), picks.argmax(-1), *counts


PERMUTATIONS = (gather, padded_gather, binned_gather, scatter, padded_scatter, binned_scatter)
ORACLES = {f"moe.{oracle.__name__}": oracle for oracle in (*PERMUTATIONS, grouped_mm, experts, topk_softmax)}
