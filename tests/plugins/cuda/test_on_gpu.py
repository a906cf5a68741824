"""What only a real device can show: graphs, streams and huge tensors."""

import subprocess
import sys

import pytest
import torch

import opdock
from opdock.ops import llm
from support.cases import OPS, as_tuple, check_call, function_of, samples, with_grad
from support.oracles import assert_within_tolerance, run_oracle

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_backend")]
DELAY = 200_000_000  # clock cycles, about 0.1 s


def sample(op, device="cuda"):
    return with_grad(op, next(iter(samples(op, torch.bfloat16, device).values())))


def forward_and_backward(op, arguments):
    outputs = as_tuple(function_of(op)(**arguments))
    leaves = [tensor for tensor in arguments.values() if tensor.requires_grad]
    return [t.detach() for t in (*outputs, *torch.autograd.grad(outputs, leaves, [o.detach() for o in outputs]))]


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "first call"])
@pytest.mark.parametrize("op", OPS)
def test_replays_in_a_cuda_graph(op, warm):
    arguments, stream, graph = sample(op), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward_and_backward(op, arguments)
    if not warm:
        opdock.runtime.base.caches.invalidate()
    with torch.cuda.graph(graph, stream=stream):
        captured = forward_and_backward(op, arguments)
    for _ in range(2):
        for tensor in arguments.values():
            tensor.data.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, forward_and_backward(op, arguments)))


def test_stream_wrappers_order_work():
    producer, consumer, x = opdock.streams.new("cuda"), opdock.streams.new("cuda:0"), torch.zeros(4, device="cuda")
    start, end = (opdock.streams.Event(enable_timing=True) for _ in range(2))
    before = opdock.streams.current("cuda")
    torch.cuda.synchronize()
    with producer:
        assert opdock.streams.current("cuda") == producer
        assert producer.handle == torch.cuda.current_stream().cuda_stream != before.handle
        start.record()
        torch.cuda._sleep(DELAY)
        x.fill_(3)
        end.record()
    consumer.wait_stream(producer)
    with consumer:
        opdock.streams.record_stream(x, consumer)
        doubled = x * 2
    consumer.synchronize()
    assert doubled.tolist() == [6] * 4
    assert end.query()
    assert start.elapsed_time(end) > 0
    assert opdock.streams.current("cuda") == before


def test_the_default_stream_wrapper_serves_an_accelerator(scratch_registry):
    x, stream = torch.zeros(4, device="cuda"), opdock.streams.new()
    stream.wait_stream(opdock.streams.current())
    with stream:
        assert torch.cuda.current_stream() != torch.cuda.default_stream()
        torch.cuda._sleep(DELAY)
        x.fill_(3)
    opdock.streams.current().wait_event(stream.record_event())
    assert x.tolist() == [3] * 4


def huge(op):
    """More than 2^31 elements, all zero but for the last token's, and the same call on that token alone."""
    rows = 2**19 + 1
    big_shape = (1, rows, 32, 128) if op == "llm.rope" else (rows, 4096)
    small, big = {}, {}
    for name, tensor in sample(op).items():
        if name == "weight":
            small[name] = big[name] = torch.randn(4096, device="cuda").bfloat16()
            continue
        shape = (rows, 128) if name in ("cos", "sin") else big_shape
        big[name] = tensor.new_zeros(shape).transpose(1, 2) if name in ("q", "k") else tensor.new_zeros(shape)
        small[name] = big[name][..., -1:, :].normal_().clone()
    return with_grad(op, big), with_grad(op, small)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.xdist_group("huge")
def test_more_than_two_to_the_31_elements(op):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36e9:
        pytest.skip("needs 36 GB of free device memory")
    big, small = huge(op)
    found = forward_and_backward(op, big)
    count = len(as_tuple(function_of(op)(**small)))
    outputs, gradients = run_oracle(op, small, [tensor[..., -1:, :] for tensor in found[:count]])
    for tensor, exact in zip(found, (*outputs, *gradients.values()), strict=True):
        if tensor.ndim > 1:
            assert tensor.numel() > 2**31
            assert not tensor[..., :-1, :].any()
        assert_within_tolerance(op, tensor[..., -1:, :] if tensor.ndim > 1 else tensor, exact, torch.bfloat16, "last")
    del big, found, tensor
    torch.cuda.empty_cache()


@pytest.mark.parametrize("width", [128, 576, 1024, 2304, 4096, 5120, 8192, 16384])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", ["llm.rms_norm", "llm.fused_add_rms_norm"])
def test_norms_with_enough_rows_to_fill_the_pipeline(op, dtype, width):
    shapes = {"x": (5_000_000 // width, width), "residual": (5_000_000 // width, width), "weight": (width,)}
    arguments = {name: torch.randn(shapes[name], device="cuda", dtype=dtype) for name in sample(op)}
    check_call(op, with_grad(op, arguments))


def test_compiles_into_cuda_graphs(fresh_compiler):
    def block(x, weight):
        normed, total = llm.fused_add_rms_norm(x, x.sin(), weight)
        return llm.swiglu(normed, total).square().mean()

    compiled, weight = torch.compile(block, fullgraph=True, mode="reduce-overhead"), torch.randn(64, device="cuda")
    for _ in range(4):
        x = torch.randn(9, 64, device="cuda", requires_grad=True)
        found, expected = (torch.autograd.grad(f(x, weight), x)[0].clone() for f in (compiled, block))
        torch.testing.assert_close(found, expected)


def test_fp64_falls_back_with_one_warning(logged_warnings):
    opdock.set_default()
    for rows in (2, 3):
        llm.geglu(*torch.randn(2, rows, 5, device="cuda", dtype=torch.float64))
    assert logged_warnings() == [
        "llm.geglu on cuda falls back to reference: cuda/triton: takes float32, float16, bfloat16, not float64"
    ]


def test_cuda_survives_a_fork_after_the_probe():
    script = """
import os, torch, opdock
assert opdock.supports("llm.rope", "cuda") and not torch.cuda.is_initialized()
if (child := os.fork()) == 0:
    x = torch.tensor([[3.0, 4.0]], device="cuda")
    with opdock.use("cuda", strict=True):
        os._exit(0 if abs(opdock.ops.llm.rms_norm(x)[0, 0].item() - 0.8485) < 1e-3 else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
