"""dispatch and combine against one process. Three gloo processes run this file; most scenarios use the last two."""

import contextlib
import dataclasses
import datetime
import functools
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from opdock.ops import moe
from opdock.parallel import combine, dispatch
from support.backends import HAS_GPU
from support.pages import ROOT
from support.processes import DEADLINE, LOOPBACK, run_ranks, serve

DEVICE = "cuda" if HAS_GPU else "cpu"
HIDDEN, INNER = 16, 8
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
SCENARIOS = {}
pytestmark = [
    pytest.mark.skipif(not dist.is_available(), reason="this torch has no distributed package"),
    pytest.mark.xdist_group("parallel"),
]


@functools.cache
def pair():
    """Its ranks are not the world's. Rank 0 gets the marker for "not a member"."""
    return dist.new_group([1, 2], timeout=datetime.timedelta(seconds=DEADLINE / 4))


def on_pair(name, function, *args, **options):
    SCENARIOS[name] = lambda: pair() == dist.GroupMember.NON_GROUP_MEMBER or function(pair(), *args, **options)


def with_experts(sent, gate_up, down):
    return moe.experts(sent.x, gate_up, down, sent.expert_ids, sent.weights)


def with_grouped_mm(sent, gate_up, down):
    gate, up = moe.grouped_mm(sent.x, gate_up.mT, sent.bins).chunk(2, dim=1)
    return moe.grouped_mm(F.silu(gate) * up, down.mT, sent.bins)


def skipping_when_idle(sent, gate_up, down):
    return with_experts(sent, gate_up, down) if len(sent.x) else torch.empty(0, HIDDEN, device=DEVICE)


def oracle(x, weights, gate_up, down, ids):
    """Every expert on every token, in fp64."""
    gate, up = torch.einsum("th,eih->tei", x, gate_up).chunk(2, dim=2)
    share = ((ids[..., None] == torch.arange(len(down))) * weights[..., None]).sum(1)
    return torch.einsum("tei,ehi,te->th", F.silu(gate) * up, down, share)


def matches_one_process(
    group, tokens=(7, 12), experts=4, ids=None, compute=with_experts, frozen=(), wrap=None, layers=1, **options
):
    """`frozen` holds (rank, name) for the inputs that need no gradient. `ids` is the range that they are drawn from."""
    rank, own = dist.get_rank(group), experts // len(tokens)
    expert_ids, grad = torch.randint(*ids or (0, experts), (sum(tokens), 3)), torch.randn(sum(tokens), HIDDEN)
    whole = {
        "x": torch.randn(sum(tokens), HIDDEN),
        "weights": torch.rand(sum(tokens), 3) / 2,
        "gate_up": torch.randn(experts, 2 * INNER, HIDDEN) / 4,
        "down": torch.randn(experts, HIDDEN, INNER) / 4,
    }

    def share(name, tensor):
        return tensor.split(own if name in ("gate_up", "down") else tokens)[rank]

    def layer(x, weights, gate_up, down):
        sent = dispatch(x, share("ids", expert_ids).to(DEVICE), weights, experts, group, **options)
        return combine(compute(sent, gate_up, down), sent)

    mine = {n: share(n, t).clone().to(DEVICE).requires_grad_((rank, n) not in frozen) for n, t in whole.items()}
    exact = {name: tensor.double().requires_grad_() for name, tensor in whole.items()}
    out, expected = mine["x"], exact["x"]
    for _ in range(layers):
        out = (wrap(layer) if wrap else layer)(out, *list(mine.values())[1:])
        expected = oracle(expected, *list(exact.values())[1:], expert_ids)
    out.backward(share("grad", grad).to(DEVICE))
    expected.backward(grad.double())
    torch.testing.assert_close(out.cpu(), share("out", expected).float(), **CLOSE)
    for name, tensor in mine.items():
        if tensor.requires_grad:
            found = torch.zeros_like(tensor) if tensor.grad is None and compute is skipping_when_idle else tensor.grad
            torch.testing.assert_close(found.cpu(), share(name, exact[name].grad).float(), **CLOSE)


def refuses_create_graph(group):
    x, ids = torch.randn(3, HIDDEN, device=DEVICE, requires_grad=True), torch.randint(4, (3, 2), device=DEVICE)
    sent = dispatch(x, ids, torch.ones(3, 2, device=DEVICE), 4, group)
    loss = combine(sent.x.square(), sent).sum()
    with pytest.raises(RuntimeError, match="do not support create_graph"):
        torch.autograd.grad(loss, x, create_graph=True)


on_pair("create_graph", refuses_create_graph)


def frozen_on(rank, *names):
    return [(rank, name) for name in names or ("x", "weights", "gate_up", "down")]


for label, settings in {
    "experts": {},
    "experts, unsorted": {"sort": False},
    "grouped_mm": {"compute": with_grouped_mm},
    "one expert each": {"experts": 2, "compute": with_grouped_mm},
    "ids of no expert": {"ids": (-2, 7), "compute": with_grouped_mm},
    "no id of any expert": {"ids": (4, 9)},
    "a rank with no tokens": {"tokens": (0, 9), "layers": 2},
    "a rank with no tokens and no gradients": {"tokens": (9, 0), "frozen": frozen_on(1)},
    "no tokens at all": {"tokens": (0, 0)},
    "a rank whose experts get nothing": {"ids": (2, 4), "layers": 2},
    "an idle rank that skips its experts": {"ids": (0, 2), "compute": skipping_when_idle, "layers": 2},
    "one rank's x is frozen": {"frozen": frozen_on(0, "x")},
    "only one rank's experts learn": {"frozen": frozen_on(0) + frozen_on(1, "x", "weights")},
    "checkpointed": {
        "tokens": (0, 9),
        "frozen": frozen_on(0),
        "layers": 2,
        "wrap": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
    },
    "compiled": {"tokens": (5, 0), "wrap": lambda layer: torch.compile(layer, backend="eager")},
}.items():
    on_pair(label, matches_one_process, **settings)
SCENARIOS["the default group"] = lambda: matches_one_process(None, (4, 0, 9), 6, (-1, 7), with_grouped_mm)


def arguments(device=DEVICE):
    ids = torch.tensor([[0, 3], [2, 1], [3, 2]], device=device)
    return {"x": torch.randn(3, HIDDEN).to(device), "expert_ids": ids, "weights": ids / 4, "num_experts": 4}


def dtypes_follow_autocast(group):
    given = arguments()
    with torch.autocast(DEVICE, torch.bfloat16):
        sent = dispatch(**given, group=group)
        out = combine(sent.x if dist.get_rank(group) else sent.x.bfloat16(), sent)
    expected = given["x"].bfloat16() * given["weights"].sum(1, keepdim=True)
    torch.testing.assert_close(out, expected.bfloat16())


def runs_without_autograd(group):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            given = arguments()
            sent = dispatch(**given, group=group, sort=False)
            out = combine(sent.x[:, :5], sent)
        assert sent.bins is None
        assert not out.requires_grad
        torch.testing.assert_close(out, given["x"][:, :5] * given["weights"].sum(1, keepdim=True))


def reads_the_device_once(group):
    """On the CPU, where a read costs nothing, `combine` also compares the ranks' `y`."""
    reads, tolist = [], torch.Tensor.tolist
    with mock.patch.object(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or tolist(tensor)):
        sent = dispatch(**arguments(), group=group)
        assert len(reads) == 1
        combine(sent.x, sent)
        assert len(reads) == (1 if HAS_GPU else 2)


on_pair("dtypes follow autocast", dtypes_follow_autocast)
on_pair("without autograd", runs_without_autograd)
on_pair("one host read", reads_the_device_once)


def every_rank_raises(group, change, error, message, both=False):
    """Rank 1 departs from the usual arguments. The group is still usable afterwards."""
    given, culprit = arguments(), dist.get_rank(group) == 1
    changed = change(given) if culprit else {}
    context = changed.pop("context", contextlib.nullcontext())
    if not (culprit or both):
        error, message = RuntimeError, "rank 1 of the group failed"
    with context, pytest.raises(error, match=message):
        dispatch(**given | changed, group=group)
    assert len(dispatch(**given, group=group).x) == (4, 8)[culprit]


for label, case in {
    "x is no tensor": (lambda a: {"x": None}, TypeError, "`x` has type NoneType"),
    "x has a batch": (lambda a: {"x": a["x"][None]}, ValueError, r"`x` has shape \[1, 3, 16\]"),
    "x is elsewhere": (lambda a: {"x": a["x"].to("meta")}, ValueError, "`x` is on meta"),
    "float ids": (lambda a: {"expert_ids": a["weights"]}, TypeError, "`expert_ids` has dtype"),
    "too few ids": (lambda a: {"expert_ids": a["expert_ids"][1:]}, ValueError, r"expected \[3, top_k\]"),
    "transposed weights": (lambda a: {"weights": a["weights"].T}, ValueError, r"`weights` has shape \[2, 3\]"),
    "experts do not divide": (lambda a: {"num_experts": 5}, ValueError, "is 5; .* multiple of the group's size, 2"),
    "other num_experts": (lambda a: {"num_experts": 8}, ValueError, r"differ in `num_experts`: \[4, 8\]", True),
    "other width": (lambda a: {"x": a["x"][:, :2]}, ValueError, r"width of `x`: \[16, 2\]", True),
    "other dtype": (lambda a: {"x": a["x"].half()}, ValueError, "torch.float32, torch.float16", True),
    "autocast on one rank": (lambda a: {"context": torch.autocast(DEVICE)}, ValueError, "under autocast", True),
    "no_grad on one rank": (lambda a: {"context": torch.no_grad()}, ValueError, r"enabled: \[True, False\]", True),
}.items():
    on_pair(label, every_rank_raises, *case)


def a_bad_y_raises_on_every_rank(group):
    sent, culprit = dispatch(**arguments("cpu"), group=group), dist.get_rank(group) == 1
    with pytest.raises((RuntimeError, ValueError)[culprit], match=("rank 1", r"expected \[8, width\]")[culprit]):
        combine(sent.x[culprit:], sent)
    with pytest.raises(ValueError, match=r"width of `y`: \[16, 15\]"):
        combine(sent.x[:, culprit:], sent)
    with pytest.raises(TypeError, match="`sent` has type Tensor"):
        combine(sent, sent.x)

    # As on an accelerator, where the host does not read the widths.
    sent = dataclasses.replace(sent, _way_back=dataclasses.replace(sent._way_back, checked=False))
    assert combine(sent.x[:, 1:], sent).shape[1] == 15
    with pytest.raises(IndexError, match="the ranks differ in the width of `y`"):
        combine(sent.x[:, culprit:], sent)


def a_bad_group_raises():
    with pytest.raises(TypeError, match="`group` has type str"):
        dispatch(**arguments(), group="world")
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="`group` does not hold this rank"):
            dispatch(**arguments(), group=pair())


on_pair("a bad y", a_bad_y_raises_on_every_rank)
SCENARIOS["a bad group"] = a_bad_group_raises


@pytest.fixture(scope="module")
def assert_passed(tmp_path_factory):
    return run_ranks(__file__, 3, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_over_gloo(assert_passed, scenario):
    assert_passed(scenario)


@pytest.mark.parametrize("available", [True, False])
def test_without_a_process_group_the_error_says_so(monkeypatch, available):
    monkeypatch.setattr(dist, "is_available", lambda: available)
    with pytest.raises(RuntimeError, match="not initialised"):
        dispatch(**arguments())


def example_losses(processes):
    """One process starts sooner without torchrun, given the variables that it would set."""
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = "-m", "torch.distributed.run", *place, f"--nproc-per-node={processes}"
    alone = dict.fromkeys(["RANK", "LOCAL_RANK", "MASTER_PORT"], "0") | {"MASTER_ADDR": "127.0.0.1"}
    alone |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "1")
    launcher, variables = (torchrun, {}) if processes > 1 else ((), alone)
    command = sys.executable, *launcher, ROOT / "examples/expert_parallel.py", "--steps=20"
    with subprocess.Popen(command, env=os.environ | LOOPBACK | variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=DEADLINE)[0]
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its workers
    assert process.returncode == 0
    assert ("nccl" if torch.cuda.device_count() >= processes else "gloo") in output
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.thorough
def test_the_example_learns_alike_in_one_process_and_in_two():
    """It uses plain gradient descent, so a gradient of the wrong scale would show."""
    alone, split = example_losses(1), example_losses(2)
    assert split == pytest.approx(alone, rel=1e-3)
    assert split[-1] < 0.6 * split[0]


if __name__ == "__main__":
    serve(SCENARIOS)
