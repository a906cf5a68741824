"""A call with good indices and one with bad ones, for each way in which an op can be given those.

As a script, it runs one on the GPU, where a failed assertion ends the process's use of it: PLUGIN MODE CASE.
"""

import sys
from typing import Any, NamedTuple

import torch

import opdock
from opdock.ops import graph, llm, moe


class Case(NamedTuple):
    call: Any  # (x, ids) -> a tensor
    shape: tuple[int, ...]  # of x
    good: list[int]
    bad: list[int]
    names: str  # a word of every message about it

    def arguments(self, device, *, bad):
        x = torch.arange(1.0, 1 + torch.Size(self.shape).numel()).view(self.shape) / 8
        return x.to(device), torch.tensor(self.bad if bad else self.good).to(device)


def _like(ids, *values):
    """Built on the device, so that a capture can hold it."""
    return torch.stack([ids.new_full((), value) for value in values])


def _ids(ids):
    return _like(ids, 1, 2, 5, 0, 3, 4)


def _bin_ids(ids):
    return _like(ids, 0, 0, 0, 2, 2, 3)


def _bins(ids):
    return _like(ids, 3, 3, 5, 6)


def _padded(ids):
    return _like(ids, 4, 4, 6, 8)


def _sum_into(x, dst):
    return graph.spmm(graph.Graph(torch.zeros_like(dst), dst, 3, validate=False), "copy_lhs", "sum", x)


def _sum_from(x, src):
    return graph.spmm(graph.Graph(src, torch.zeros_like(src), (3, 9), validate=False), "copy_lhs", "sum", x)


ORDER, BINS, BIN_IDS = [1, 2, 5, 0, 3, 4], [3, 3, 5, 6], [0, 0, 0, 2, 2, 3]
MANY = [0] * 4100  # more than one program of a kernel checks
OPS = {
    "id too large": Case(lambda x, ids: llm.embedding(ids, x), (3, 2), [0, 2], [0, 3], "`indices`"),
    "id that wraps in int32": Case(lambda x, ids: llm.embedding(ids, x), (3, 2), [0, 2], [2**32, 2], "`indices`"),
    "negative target": Case(llm.cross_entropy, (2, 3), [-100, 2], [-1, 2], "`target`"),
    "last of many targets": Case(
        lambda x, ids: llm.cross_entropy(x, ids, reduction="none"), (4101, 2), [*MANY, 1], [*MANY, 2], "`target`"
    ),
    "target of the fused loss": Case(
        lambda x, ids: llm.fused_linear_cross_entropy(x, x, ids, reduction="sum"), (2, 4), [1, 0], [1, 2], "`target`"
    ),
    "target of the log-probabilities": Case(
        lambda x, ids: llm.fused_linear_log_probs(x, x, ids).log_probs, (2, 4), [1, -100], [1, 2], "`target`"
    ),
    "gathered index": Case(
        lambda x, ids: moe.gather(x, ids, _bin_ids(ids), _bins(ids), 2), (3, 2), ORDER, [*ORDER[:5], 6], "`indices`"
    ),
    "repeated scatter index": Case(
        lambda x, ids: moe.scatter(x, ids, _bin_ids(ids), None, _bins(ids), 2),
        (6, 2), ORDER, [2, *ORDER[1:]], "`indices`",
    ),
    "gathered bins": Case(
        lambda x, ids: moe.binned_gather(x, _ids(ids), ids, 2, 2), (3, 2), BINS, [3, 2, 5, 6], "bins"
    ),
    "scattered bins": Case(
        lambda x, ids: moe.binned_scatter(x, _ids(ids), None, ids, 2), (4, 2, 2), BINS, [3, 3, 5, 7], "bins"
    ),
    "padded bins without room": Case(
        lambda x, ids: moe.padded_gather(x, _ids(ids), _bin_ids(ids), _bins(ids), ids, 2, rows=8),
        (3, 2), [4, 4, 6, 8], [2, 2, 4, 6], "bins",
    ),
    "an expert that the bins deny": Case(
        lambda x, ids: moe.padded_scatter(x, _ids(ids), ids, None, _bins(ids), _padded(ids), 2),
        (8, 2), BIN_IDS, [0, 0, 4, 2, 2, 3], "`bin_ids`",
    ),
    "replicated bins": Case(lambda x, ids: moe.replicate(x, ids, 4), (1, 2), [1, 4], [1, 5], "`bins`"),
    "topology": Case(lambda x, ids: x * moe.topology(ids, 2, 2, 1), (2,), [2, 4], [0, 2], "`padded_bins`"),
    "groups": Case(lambda x, ids: moe.grouped_mm(x[0], x, ids), (2, 16, 16), [4, 16], [9, 8], "`bins`"),
    "short lengths": Case(lambda x, ids: graph.segment_reduce(ids, x), (4, 2), [1, 3], [1, 2], "`lengths`"),
    "negative length": Case(lambda x, ids: graph.segment_softmax(ids, x), (4, 2), [3, 0, 1], [3, -1, 2], "`lengths`"),
}  # fmt: skip
GRAPHS = {
    "source": Case(_sum_from, (3, 2), [0, 2], [0, 3], "`src`"),
    "destination": Case(_sum_into, (3, 2), [0, 2], [-1, 2], "`dst`"),
}
CASES = OPS | GRAPHS


def main(plugin, mode, name):
    opdock.set_default(plugin, strict=True)
    case = CASES[name]
    call = torch.compile(case.call, fullgraph=True) if mode == "compiled" else case.call
    (x, ids), (_, bad) = case.arguments("cuda", bad=False), case.arguments("cuda", bad=True)
    call(x, ids)
    if mode == "captured":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            call(x, ids)
        captured.replay()
    torch.cuda.synchronize()
    print("good indices passed", flush=True)
    torch.cuda._sleep(200_000_000)  # so that the host is ahead
    torch.cuda.set_sync_debug_mode("error")
    ids.copy_(bad)
    captured.replay() if mode == "captured" else call(x, ids)
    torch.cuda.set_sync_debug_mode("default")
    print("the host did not wait", flush=True)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
