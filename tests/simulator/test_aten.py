"""Torch on the simulated devices gives what it gives on the CPU."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.testing import SimulatorError


def index(x):
    return torch.tensor([2, 0, 2], device=x.device)


def assigned(x):
    y = x.clone()
    y[1:, ::2] = 7
    y[index(x)[:2]] += x[:2]
    return y


def grown(x):
    out = x.new_empty(0)
    torch.add(x.detach(), 1, out=out)
    row = out[0]
    out.resize_(3000)[:6] *= 2
    out.untyped_storage().resize_(20000)
    return out[:24].view(4, 6) * x + row


PROGRAMS = {
    "arithmetic": lambda x: (x * 2 - x % 3 / (1 + x.abs())).clamp(-1, 1),
    "products": lambda x: x @ x.t() + torch.einsum("ab,cb->ac", x, x),
    "views": lambda x: x.t().flip(0)[1:].unfold(0, 2, 1).reshape(-1),
    "reductions": lambda x: x.max(1).values + x.logsumexp(1) + x.var(1) + x.cumsum(1)[:, -1],
    "indexing": lambda x: x[index(x)] + x.index_select(0, index(x)) + F.embedding(index(x), x) + x[[0, 1, 3]],
    "bags": lambda x: F.embedding_bag(index(x)[None], x) * F.embedding_bag(index(x)[None], x.detach()),
    "scatter": lambda x: x.new_zeros(3, 6).index_add(0, index(x), x[:3]),
    "sorting": lambda x: x.sort(1).values[:, :2] * x.topk(2).values,
    "data-dependent shapes": lambda x: x[x > 0].sum() * x.round().detach().unique().numel() * (x > 0).nonzero().sum(),
    "lists": lambda x: torch.cat(torch.stack([x, -x]).split([2, 4], -1)[::-1], -1),
    "in place": assigned,
    "out and resize": grown,
    "norms": lambda x: F.layer_norm(x, (6,)) + F.rms_norm(x, (6,)) + F.batch_norm(x, None, None, training=True),
    "convolution": lambda x: F.conv1d(x[None], x[:2, :4, None]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "loss": lambda x: F.cross_entropy(x[:3], index(x)),
    "complex": lambda x: (torch.view_as_complex(x.view(4, 3, 2)).conj() * 1j).imag,
    "factories": lambda x: x + torch.arange(6, device=x.device) + torch.eye(4, 6, device=x.device) + x.sum().item(),
    "empty": lambda x: x[:0].exp().sum(0) + x[0],
    "between devices": lambda x: (x.to(x.device.type + ":0") * 2).to(x.device).half().float(),
}


@pytest.mark.parametrize("host_queue", [False, True])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=list(PROGRAMS))
def test_values_and_gradients(simulator, program, host_queue):
    simulator.configure(host_queue=host_queue)
    start, results = torch.randn(4, 6), []
    for device in ("cpu", "npu:1"):
        x = start.to(device).requires_grad_()
        y = program(x)
        assert type(y) is torch.Tensor and y.device == x.device
        results.append([y.cpu(), torch.autograd.grad(y.square().sum(), x)[0].cpu()])
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-5)


def test_a_model_trains_and_is_copied_and_stored():
    def train(model, x):
        optimiser = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            opdock.ops.llm.rms_norm(model(x))[:, 0].sum().backward()
            optimiser.step()
        stored = io.BytesIO()
        torch.save(copy.deepcopy(model).state_dict(), stored)
        return torch.load(io.BytesIO(stored.getvalue()), map_location="cpu")

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()), torch.randn(5, 4)
    torch.testing.assert_close(train(copy.deepcopy(model).to("npu"), x.npu()), train(model, x))


def test_random_numbers_follow_the_seed_and_survive_checkpointing():
    draws = []
    for _ in range(2):
        torch.manual_seed(3)
        draws += [torch.rand(8, device="npu"), torch.rand(8, device="npu")]  # none has run yet
    assert draws[0].tolist() == draws[2].tolist() != draws[1].tolist()
    x = torch.ones(64, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_fresh_memory_is_poisoned():
    assert torch.empty(3, device="npu").isnan().all()


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
def test_mixed_devices_are_an_error(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="npu") + torch.ones(2, device=other)


def test_a_fault_in_queued_work_is_raised_by_the_wait():
    rows = torch.ones(2, device="npu").index_select(0, torch.tensor([5], device="npu"))
    with pytest.raises(RuntimeError, match="aten::index_select failed on the default stream of npu:0"):
        torch.npu.current_stream().synchronize()
    assert rows.isnan().all()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_of_the_wrong_shape_is_an_error():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match="`out` has the wrong shape"):
        torch.mm(x, x, out=x.new_zeros(4, 4)).cpu()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cummax", lambda x: x.cummax(0)),
        ("aten::argsort", lambda x: x.argsort()),
        ("scatter_reduce", lambda x: x.scatter_reduce_(0, x.long(), x.clone(), "sum")),
        ("segment_reduce", lambda x: torch.segment_reduce(x, "sum", lengths=x.long())),
    ],
)
def test_a_missing_op_raises_until_it_is_given_back(simulator, name, call):
    simulator.configure(missing_ops=[name])
    with pytest.raises(NotImplementedError, match=f"{name}.*'npu' backend"):
        call(torch.ones(2, device="npu"))
    expected = call(torch.ones(2))
    simulator.configure()
    torch.testing.assert_close(call(torch.ones(2, device="npu")), expected, check_device=False)


def test_a_missing_op_that_torch_lacks_too_gets_a_warning(simulator, logged_warnings):
    simulator.configure(missing_ops=["cumax"])
    assert logged_warnings() == [f"`missing_ops` has 'cumax', which torch {torch.__version__} does not have"]


def test_a_custom_ops_cpu_kernel_does_not_stand_in():
    @torch.library.custom_op("opdock_test::cpu_only", mutates_args=(), device_types="cpu")
    def cpu_only(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.raises(NotImplementedError, match="opdock_test::cpu_only"):
        cpu_only(torch.ones(1, device="npu"))


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda sim: sim.configure(missing_ops=["cummax.out"]), ValueError, "`missing_ops` has 'cummax.out'"),
        (lambda sim: sim.configure(missing_ops="cummax"), TypeError, "expected a list"),
        (lambda sim: sim.native(print)(12345), ValueError, "expected the raw handle of a npu stream"),
        (lambda sim: torch.ones(1, device="npu:2"), RuntimeError, "the simulator has 2 devices"),
        (lambda sim: opdock.testing.simulate("musa"), SimulatorError, "'npu' holds it; .* use a new process"),
        (lambda sim: opdock.testing.simulate("Npu:0"), ValueError, "expected lower-case letters"),
    ],
)
def test_misuse_is_an_error(simulator, misuse, kind, message):
    with pytest.raises(kind, match=message):
        misuse(simulator)
