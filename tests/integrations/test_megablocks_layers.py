"""MegaBlocks' own layers, through the drop-in, against a dense oracle in fp64."""

import functools
import importlib
import os
import sys

if __name__ == "__main__":
    sys.modules["triton"] = None  # the processes that test expert parallelism also show that none of this needs it

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import opdock
from opdock.integrations.megablocks import install
from support import megablocks as sdist
from support.backends import REFERENCE
from support.processes import run_ranks, serve

pytestmark = [pytest.mark.network, pytest.mark.xdist_group("megablocks")]
HIDDEN, INNER, TOKENS = 16, 128, 14
LAYERS = {
    "MoE with room for all": ("MoE", {"moe_capacity_factor": 0}),
    "MoE that drops": ("MoE", {"moe_capacity_factor": 0.6, "bias": True}),
    "MoE with one expert": ("MoE", {"moe_num_experts": 1, "moe_top_k": 1}),
    "dMoE": ("dMoE", {"moe_normalize_expert_weights": 1}),
    "dMoE with empty experts": ("dMoE", {"moe_num_experts": 20, "moe_top_k": 1}),
    "dMoE glu, shared expert": ("dMoE", {"mlp_type": "glu", "activation_fn": F.silu, "shared_expert": True}),
    "dMoE, memory optimized": ("dMoE", {"memory_optimized_mlp": True}),
    "dMoE glu, memory optimized": ("dMoE", {"memory_optimized_mlp": True, "mlp_type": "glu"}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return sdist.source(tmp_path_factory.mktemp("sdist"))


def import_megablocks(source):
    sys.path.insert(0, str(source))
    install(force=True)
    return importlib.import_module("megablocks")


@pytest.fixture(scope="module")
def megablocks(source):
    with sdist.own_imports():
        yield import_megablocks(source)


def build(megablocks, kind, options, device):
    sizes = {"hidden_size": HIDDEN, "ffn_hidden_size": INNER, "moe_num_experts": 4, "moe_top_k": 2}
    plain = {"mlp_impl": "grouped", "fp16": False, "bias": False, "return_bias": False, "moe_loss_weight": 0}
    init = dict.fromkeys(["init_method", "output_layer_init_method"], functools.partial(torch.nn.init.normal_, std=0.2))
    torch.manual_seed(0)
    layer = getattr(megablocks, kind)(megablocks.Arguments(**sizes | plain | init | options, device="cpu"))
    if layer.experts.bias is not None:
        torch.nn.init.normal_(layer.experts.bias)
    return layer.to(device)


def oracle(args, kind, x, parameters, ids):
    """Every expert on every token. The choices are given, as rounding may flip one."""
    experts, activation = args.moe_num_experts, args.activation_fn
    weights = (x @ parameters["router.layer.weight"].T).softmax(-1).gather(1, ids)
    if args.moe_normalize_expert_weights:
        weights = weights / weights.sum(1, keepdim=True)
    chosen = F.one_hot(ids.flatten(), experts)
    if kind == "MoE" and args.moe_capacity_factor:
        chosen = chosen * (chosen.cumsum(0) <= int(args.moe_capacity_factor * ids.numel() / experts))
    share = (chosen * weights.reshape(-1, 1)).view(*ids.shape, experts).sum(1)

    def projected(name):
        matrices = parameters[f"experts.mlp.{name}"]
        return x @ (matrices if kind == "MoE" else matrices.view(experts, -1, HIDDEN).mT)

    hidden = activation(projected("w1")) * (projected("v1") if args.mlp_type == "glu" else 1)
    out = torch.einsum("eth,te->th", hidden @ parameters["experts.mlp.w2"].view(experts, -1, HIDDEN), share)
    if args.shared_expert:
        gate, up, down = (parameters[f"shared_expert.{name}_proj.weight"] for name in ("gate", "up", "down"))
        out = out + (activation(x @ gate.T) * (x @ up.T)) @ down.T
    return out + parameters.get("experts.bias", 0)


def results(layer, x, grad, autocast=False):
    """The output and all gradients by name, and the router's choices."""
    choices, x = [], x.clone().requires_grad_()
    layer.router.register_forward_hook(lambda module, args, out: choices.append(out[2].cpu()))
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        out = layer(x[:, None])[:, 0]
    out.backward(grad.to(out.dtype))
    return {"out": out, "x": x.grad} | {name: value.grad for name, value in layer.named_parameters()}, choices[0]


def exact_results(layer, kind, x, grad, ids):
    inputs = {name: t.detach().cpu().double().requires_grad_() for name, t in [("x", x), *layer.named_parameters()]}
    out = oracle(layer.experts.args, kind, inputs["x"], inputs, ids)
    out.backward(grad.cpu().double())
    return {"out": out} | {name: tensor.grad for name, tensor in inputs.items()}


def assert_near(found, exact, dtype):
    """In norm. About ten roundings lead to a gradient, and fp32 also sums its products in that precision."""
    assert found.keys() == exact.keys()
    units = 16 if dtype == torch.float32 else 2
    for name, expected in exact.items():
        assert (found[name].cpu() - expected).norm() <= units * torch.finfo(dtype).eps * expected.norm(), name


def check_layer(megablocks, name, device, precision="float32"):
    kind, options = LAYERS[name]
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    layer = build(megablocks, kind, options, device).to(dtype)
    x, grad = torch.randn(2, TOKENS, HIDDEN).to(device, dtype)
    with opdock.record() as calls:
        found, ids = results(layer, x, grad, autocast=precision == "autocast")
    assert_near(found, exact_results(layer, kind, x, grad, ids), dtype if precision == "float32" else torch.bfloat16)
    return found, ids, calls


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients(megablocks, backend, name):
    found, ids, calls = check_layer(megablocks, name, backend.device)
    own = {"binned_gather", "binned_scatter"} if LAYERS[name][0] == "MoE" else {"gather", "scatter", "grouped_mm"}
    assert {call.op for call in calls} == {f"moe.{op}" for op in own | {"sort", "histogram", "inclusive_cumsum"}}
    assert {call.plugin for call in calls} == {backend.plugin}
    if name == "dMoE with empty experts":
        assert torch.equal(found["experts.mlp.w1"].view(20, -1).any(1).cpu(), ids.flatten().bincount(minlength=20) > 0)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["MoE that drops", "dMoE glu, shared expert", *list(LAYERS)[-2:]])
def test_half_precision(megablocks, name, precision):
    found, _, _ = check_layer(megablocks, name, REFERENCE.device, precision)
    assert found["experts.mlp.w1"].dtype == (torch.float32 if precision == "autocast" else torch.bfloat16)


@pytest.mark.parametrize("name", ["MoE with room for all", "dMoE glu, memory optimized"])
def test_a_layer_trains(megablocks, name):
    kind, options = LAYERS[name]
    layer = build(megablocks, kind, options | {"moe_loss_weight": 0.01}, REFERENCE.device)
    x, teacher = torch.randn(64, 1, HIDDEN).to(REFERENCE.device), torch.randn(HIDDEN, HIDDEN).to(REFERENCE.device) / 4
    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=0.01), []
    for _ in range(30):
        loss = F.mse_loss(layer(x.clone().requires_grad_()), x @ teacher)  # the memory-optimized MLP insists
        (loss + megablocks.layers.moe.batched_load_balancing_loss(layer.experts.args)).backward()
        megablocks.layers.moe.clear_load_balancing_loss()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.1 * losses[0]


def test_the_ops_that_these_layers_do_not_use(megablocks, backend):
    ops, ids = megablocks.ops, torch.tensor([2, 0, 0, 2, 3, 0], dtype=torch.int32, device=backend.device)
    (bin_ids, indices), counts = ops.sort(ids), ops.histogram(ids, 4)
    bins, padded_bins = ops.inclusive_cumsum(counts, 0), ops.inclusive_cumsum(ops.round_up(counts, 2), 0)
    assert ops.exclusive_cumsum(counts, 0).tolist() == [0, 3, 3, 5]
    assert ops.topology(padded_bins, 2, 4, 2).tolist() == [0, 1, 0, 1, 4, 5, 6, 7]

    x = torch.tensor([[10.0], [20], [30]], device=backend.device, requires_grad=True)
    scales = torch.tensor([[1.0, 2, 3, 4]], device=backend.device, requires_grad=True)
    weights = ops.replicate(scales, bins, 6)[0]  # 1, 1, 1, 3, 3, 4
    buffer = ops.padded_gather(x, indices, bin_ids, bins, padded_bins, 2)
    out = ops.padded_scatter(buffer, indices, bin_ids, weights, bins, padded_bins, 2)
    out.sum().backward()
    assert [t.flatten().tolist() for t in (out, x.grad, scales.grad)] == [[20, 80, 210], [2, 4, 7], [40, 0, 50, 30]]


def test_the_sparse_path_is_a_clear_error(megablocks):
    layer = build(megablocks, "dMoE", {}, "cpu")
    layer.experts.args.mlp_impl = "sparse"  # Arguments itself refuses it with most releases of Triton
    with pytest.raises(NotImplementedError, match="mlp_impl='grouped'"):
        layer(torch.randn(3, 1, HIDDEN))


def test_overwriting_a_value_that_backward_needs_is_an_error(megablocks):
    """The memory-optimized MLP reuses its activation's output, from which tanh's gradient is computed."""
    layer = build(megablocks, "dMoE", {"memory_optimized_mlp": True, "activation_fn": torch.tanh}, "cpu")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results(layer, *torch.randn(2, 3, HIDDEN))


def split_between_ranks(kind, options, tokens=(5, 9)):
    """MegaBlocks divides its experts' gradients by the number of ranks, and leaves the router's to the user."""
    megablocks, rank = import_megablocks(os.environ[sdist.VARIABLE]), dist.get_rank()
    whole = build(megablocks, kind, options, "cpu")
    part = build(megablocks, kind, options | {"moe_expert_model_parallelism": True}, "cpu")
    x, grad = torch.randn(2, sum(tokens), HIDDEN)
    found, _ = results(part, x.split(tokens)[rank], grad.split(tokens)[rank])
    dist.all_reduce(found["router.layer.weight"])
    exact = exact_results(whole, kind, x, grad, whole.router(x)[2])
    for name, tensor in exact.items():
        if name in ("out", "x"):
            exact[name] = tensor.split(tokens)[rank]
        elif name.startswith("experts."):
            exact[name] = tensor.chunk(2)[rank] / 2
    assert_near(found, exact, torch.float32)


SCENARIOS = {
    "MoE": lambda: split_between_ranks("MoE", {"moe_capacity_factor": 0}),
    "dMoE": lambda: split_between_ranks("dMoE", {"mlp_type": "glu"}),
    "one expert each": lambda: split_between_ranks("dMoE", {"moe_num_experts": 2, "memory_optimized_mlp": True}),
}


@pytest.fixture(scope="module")
def assert_passed(source, tmp_path_factory):
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"), **{sdist.VARIABLE: str(source)})


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_expert_parallelism_over_gloo_without_triton(assert_passed, scenario):
    assert_passed(scenario)


if __name__ == "__main__":
    serve(SCENARIOS)
