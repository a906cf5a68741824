"""The graph ops one node at a time, written apart from their references. They take fp64 CPU tensors and id lists."""

import math
import operator

import torch

BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "copy_lhs": lambda lhs, rhs: lhs,
    "copy_rhs": lambda lhs, rhs: rhs,
}


def _members(owners, size):
    members = [[] for _ in range(size)]
    for position, owner in enumerate(owners):
        members[owner].append(position)
    return members


def _picked(table, ids):
    """`table[ids]`, whose gradient is a pairwise sum. Indexing adds one by one, which costs even fp64 some digits."""
    members = _members(ids, len(table))
    copies = [table[row].expand(len(own), *table.shape[1:]) for row, own in enumerate(members)]
    return torch.cat(copies)[torch.tensor([p for own in members for p in own], dtype=torch.int64).argsort()]


def _combined(op, lhs, rhs):
    while lhs is not None and rhs is not None and lhs.ndim != rhs.ndim:
        lhs, rhs = (lhs.unsqueeze(1), rhs) if lhs.ndim < rhs.ndim else (lhs, rhs.unsqueeze(1))
    if op == "dot":
        return lhs * rhs if lhs.ndim == 1 else torch.einsum("...d,...d->...", lhs, rhs).unsqueeze(-1)
    return BINARY[op](lhs, rhs)


def _reduced(mail, reduce, ties):
    if not len(mail) or reduce == "sum":
        return mail.sum(0)
    if reduce == "mean":
        return mail.mean(0)
    if ties == "split":
        return mail.amax(0) if reduce == "max" else mail.amin(0)
    first = mail.detach().numpy().argmax(0) if reduce == "max" else mail.detach().numpy().argmin(0)
    return mail.gather(0, torch.as_tensor(first)[None])[0]


def reduce_at(owners, size, messages, reduce, ties="first"):
    rows = [_reduced(messages[own], reduce, ties) for own in _members(owners, size)]
    return torch.stack(rows) if rows else messages[:0]


def softmax_at(owners, size, logits):
    out = logits.clone()
    for own in _members(owners, size):
        out[own] = logits[own].softmax(0)
    return out


def spmm(src, dst, num_dst, op, reduce, x=None, w=None, ties="first"):
    return reduce_at(dst, num_dst, _combined(op, None if x is None else _picked(x, src), w), reduce, ties)


def sddmm(src, dst, op, lhs=None, rhs=None, lhs_target="u", rhs_target="v"):
    def rows(table, at):
        return table if table is None or at == "e" else _picked(table, src if at == "u" else dst)

    return _combined(op, rows(lhs, lhs_target), rows(rhs, rhs_target))


def _leaky(x, slope):
    return torch.where(x > 0, x, x * slope)


def _plus(rows, edge_data):
    return rows if edge_data is None else rows + edge_data


def _attended(dst, num_dst, scores, values, keep, dropout):
    """The result and the weights."""
    weights = softmax_at(dst, num_dst, scores)
    kept = weights if keep is None else weights * (keep.double() / (1 - dropout)).nan_to_num(0, 0)
    return reduce_at(dst, num_dst, kept[:, :, None] * values, "sum"), weights


def gat_attention(src, dst, src_score, dst_score, value, edge_score=None, negative_slope=0.2, keep=None, dropout=0):
    scores = _leaky(_plus(_picked(src_score, src) + _picked(dst_score, dst), edge_score), negative_slope)
    return _attended(dst, len(dst_score), scores, _picked(value, src), keep, dropout)


def gatv2_attention(src, dst, sent, received, att, edge=None, negative_slope=0.2, keep=None, dropout=0):
    hidden = _leaky(_plus(_picked(sent, src) + _picked(received, dst), edge), negative_slope)
    return _attended(dst, len(received), torch.einsum("ehd,hd->eh", hidden, att), _picked(sent, src), keep, dropout)


def dot_attention(src, dst, query, key, value, edge_key=None, edge_value=None, scale=None, keep=None, dropout=0):
    scores = torch.einsum("ehd,ehd->eh", _picked(query, dst), _plus(_picked(key, src), edge_key))
    scores = scores / math.sqrt(query.shape[2] or 1) if scale is None else scores * scale
    return _attended(dst, len(query), scores, _plus(_picked(value, src), edge_value), keep, dropout)


def _ends(table):
    """Each edge's other end and its owner, by edge id."""
    columns = sorted(table.T.tolist(), key=lambda column: column[2])
    return [column[1] for column in columns], [column[0] for column in columns]


def _owners(lengths):
    return [segment for segment, length in enumerate(lengths.tolist()) for _ in range(length)]


def _spmm(x, w, by_dst, dst_offsets, op, reduce, ties="first", **unused):
    return (spmm(*_ends(by_dst), len(dst_offsets) - 1, op, reduce, x, w, ties),)


def _sddmm(lhs, rhs, edges, op, lhs_target, rhs_target, **unused):
    return (sddmm(*edges.tolist(), op, lhs, rhs, lhs_target, rhs_target),)


def _edge_softmax(logits, edges, grouped, offsets, norm_by):
    return (softmax_at(edges[int(norm_by == "dst")].tolist(), len(offsets) - 1, logits),)


def _on_tensors(oracle, *names):
    def run(by_dst, dst_offsets, by_src, src_offsets, num_src, return_weights=False, **arguments):
        operands = [arguments.pop(name) for name in names]
        out, weights = oracle(*_ends(by_dst), *operands, **arguments)
        return (out, weights) if return_weights else (out,)

    return run


def _segment_reduce(lengths, values, reduce="sum", ties="first"):
    return (reduce_at(_owners(lengths), len(lengths), values, reduce, ties),)


def _segment_softmax(lengths, values):
    return (softmax_at(_owners(lengths), len(lengths), values),)


def _columns(triples, dtype):
    return torch.tensor(triples, dtype=dtype).view(-1, 3).unbind(1)


def _entries(row, col, data):
    return list(zip(row.tolist(), col.tolist(), range(len(row)) if data is None else data.tolist(), strict=True))


def in_edges(by_dst, dst_offsets, nodes, count=None):
    edges = list(enumerate(zip(*_ends(by_dst), strict=True)))
    return _columns([(u, v, e) for node in nodes.tolist() for e, (u, v) in edges if v == node], torch.int32)


def coo_row_nnz(row, rows, num_rows):
    return (torch.tensor([row.tolist().count(wanted) for wanted in rows.tolist()], dtype=row.dtype),)


def coo_slice_rows(row, col, data, rows, num_rows, count=None):
    listed = list(enumerate(rows.tolist()))
    return _columns([(new, c, d) for r, c, d in _entries(row, col, data) for new, old in listed if old == r], row.dtype)


def coo_sort(row, col, data, sort_column=False):
    return _columns(sorted(_entries(row, col, data), key=lambda entry: entry[: 1 + sort_column]), row.dtype)


ON_FLOATS = {f"graph.{f.__name__[1:]}": f for f in (_spmm, _sddmm, _edge_softmax, _segment_reduce, _segment_softmax)}
ON_FLOATS |= {
    "graph.gat_attention": _on_tensors(gat_attention, "src_score", "dst_score", "value", "edge_score"),
    "graph.gatv2_attention": _on_tensors(gatv2_attention, "src", "dst", "att", "edge"),
    "graph.dot_attention": _on_tensors(dot_attention, "query", "key", "value", "edge_key", "edge_value"),
}
ON_INTEGERS = {f"graph.{f.__name__}": f for f in (in_edges, coo_row_nnz, coo_slice_rows, coo_sort)}
