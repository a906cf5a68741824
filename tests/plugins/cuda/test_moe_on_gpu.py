"""The MoE kernels on a real device: graphs, sizes that keep every core busy, and huge tensors."""

import pytest
import torch
from torch._dynamo.utils import counters

import opdock
from opdock.ops import moe
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.verify.accuracy import mismatch
from support import index_oracles, loss_oracles, moe_oracles
from support.backends import runs_gluon
from support.cases import as_tuple, function_of, layer, samples, with_grad

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_backend")]


def forward_and_backward(op, arguments, grads=None):
    outputs = as_tuple(function_of(op)(**arguments))
    leaves = [value for value in arguments.values() if torch.is_tensor(value) and value.requires_grad]
    roots = [output for output in outputs if output.requires_grad]
    gradients = torch.autograd.grad(roots, leaves, grads or [root.detach() for root in roots]) if leaves else ()
    return [tensor.detach() for tensor in (*outputs, *gradients)]


@pytest.mark.parametrize("op", sorted(moe_oracles.ORACLES | index_oracles.ORACLES | loss_oracles.ORACLES))
def test_replays_in_a_cuda_graph_with_other_indices(op):
    def drawn(seed):
        sample = with_grad(op, next(iter(samples(op, torch.bfloat16, "cuda", seed).values())))
        return sample | ({"bins": sample["bins"] - 2 * seed} if op == "moe.grouped_mm" else {})  # its sizes are fixed

    arguments, stream, graph = drawn(0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward_and_backward(op, arguments)
    with torch.cuda.graph(graph, stream=stream):
        captured = forward_and_backward(op, arguments)
    for seed in (1, 2):
        fresh = drawn(seed)
        for name, value in arguments.items():
            if torch.is_tensor(value):
                value.data.copy_(fresh[name])
        graph.replay()
        torch.testing.assert_close(captured, forward_and_backward(op, fresh), rtol=0, atol=0)


def test_experts_compiles_into_cuda_graphs(fresh_compiler):
    compiled = torch.compile(moe.experts, fullgraph=True, mode="reduce-overhead")
    skips = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        arguments = layer("cuda", torch.bfloat16, 26, 32, 64, experts=3, top_k=2)
        leaves = [tensor for tensor in arguments.values() if tensor.requires_grad]
        found = [gradient.clone() for gradient in torch.autograd.grad(compiled(**arguments).sum(), leaves)]
        assert all(map(torch.equal, found, torch.autograd.grad(moe.experts(**arguments).sum(), leaves)))
    assert counters["inductor"]["cudagraph_skips"] == skips


def assert_matches_fp64_every_time(op, arguments):
    """Against the reference in fp64, which the other tests hold to the oracle. A race would change the bits."""
    grads = [torch.randn_like(function_of(op)(**arguments))]
    found = forward_and_backward(op, arguments, grads)
    for _ in range(10):
        assert all(map(torch.equal, found, forward_and_backward(op, arguments, grads)))
    wide = {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in arguments.items()}
    with opdock.use("reference"):
        exact = forward_and_backward(op, wide, [grads[0].double()])
    for position, (ours, theirs) in enumerate(zip(found, exact, strict=True)):
        for matrix, right in zip(ours, theirs, strict=True) if ours.ndim == 3 else [(ours, theirs)]:
            assert mismatch(matrix, right.cpu(), ours.dtype, CATALOGUE[op].tolerance) is None, position


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.bfloat16, (3000, 512, 384, 16, 4), {}),
        (torch.float16, (3000, 520, 328, 7, 2), {"interleaved": True, "activation": "gelu_tanh"}),
        (torch.bfloat16, (2000, 320, 320, 5, 2), {"interleaved": True, "activation": "gpt_oss", "limit": 1e3}),
        (torch.bfloat16, (9000, 64, 64, 1024, 4), {}),
        (torch.bfloat16, (16, 512, 384, 32, 4), {}),
        (torch.bfloat16, (1000, 250, 100, 4, 2), {}),
        (torch.float16, (1000, 251, 101, 4, 2), {"interleaved": True}),
        (torch.float32, (1000, 256, 128, 4, 2), {}),
    ],
    ids=["aligned", "ragged tiles", "gpt-oss", "1024 experts", "decode", "odd", "odd pairs", "fp32"],
)
def test_experts_with_more_tiles_than_cores(dtype, sizes, options):
    arguments = layer("cuda", dtype, *sizes, biases=bool(options))
    arguments["expert_ids"] = (torch.rand(sizes[0], sizes[4], device="cuda") ** 2 * (sizes[3] + 1)).long()
    if options.get("activation") == "gpt_oss":
        arguments |= {
            name: arguments[name].detach().mT.contiguous().mT.requires_grad_() for name in ("gate_up", "down")
        }
    assert_matches_fp64_every_time("moe.experts", arguments | options)


@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_mm_with_more_tiles_than_cores(transposed):
    bins = torch.tensor([0, 1, 63, 64, 65, 0, 127, 128, 129, 9000, 300], device="cuda").cumsum(0)
    x, weight = (torch.randn(shape, device="cuda").bfloat16() for shape in ((10_000, 520), (11, 520, 776)))
    weight = weight.mT.contiguous().mT if transposed else weight
    assert_matches_fp64_every_time(
        "moe.grouped_mm", with_grad("moe.grouped_mm", {"x": x, "weight": weight, "bins": bins})
    )


@pytest.mark.parametrize("scale", [1e-25, 1e30])
def test_fp32_products_keep_their_precision_at_any_scale(scale):
    x, weight, bins = torch.randn(700, 520) * scale, torch.randn(2, 520, 200), torch.tensor([300, 700])
    found = moe.grouped_mm(x.cuda(), weight.cuda(), bins.cuda()).cpu().double() / scale
    exact = torch.cat([x[:300].double() @ weight[0].double(), x[300:].double() @ weight[1].double()]) / scale
    assert mismatch(found.float(), exact, torch.float32, CATALOGUE["moe.grouped_mm"].tolerance) is None


def test_the_plan_chooses_hoppers_products_by_shape():
    if not runs_gluon():
        pytest.skip("needs an H100 or H200, and Triton 3.6 or later")
    shapes = (16, 64, 64), (512, 60, 64), (512, 64, 60), (512, 64, 64)
    found = [opdock.explain(moe.experts, **layer("cuda", torch.bfloat16, *shape, 8, 2)) for shape in shapes]
    assert [decision.kernel for decision in found] == ["triton"] * 3 + ["gluon"]
    assert ["HopperStep" in repr(decision.plan) for decision in found] == [False] * 3 + [True]


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("hidden", [4096, 4100], ids=["aligned", "odd"])
def test_buffers_of_more_than_two_to_the_31_elements(hidden):
    """Only the last token is not zero, and only it chooses the second expert, so its row comes last."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36e9:
        pytest.skip("needs 36 GB of free device memory")
    small = layer("cuda", torch.bfloat16, 1, hidden, 64, experts=2, top_k=1) | {
        "expert_ids": torch.ones(1, 1).long().cuda()
    }
    big = dict(small)
    for name in ("x", "expert_ids", "weights"):
        big[name] = torch.nn.functional.pad(small[name].detach(), (0, 0, 2**19, 0))
    found = forward_and_backward("moe.experts", with_grad("moe.experts", big))
    for ours, expected in zip(found, forward_and_backward("moe.experts", small), strict=True):
        assert ours.ndim == 3 or not ours[:-1].any()
        assert (ours[-len(expected) :] - expected).float().norm() < 0.02 * expected.float().norm()

    del found, ours
    indices, bin_ids, _, bins = moe.route(big["expert_ids"], 2)
    rows = moe.gather(big["x"], indices, bin_ids, bins, 1)
    assert torch.equal(rows, big["x"])
    assert torch.equal(moe.scatter(rows, indices, bin_ids, None, bins, 1), big["x"])
    del big, rows
    torch.cuda.empty_cache()
