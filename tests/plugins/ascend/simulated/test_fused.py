"""The Ascend plugin's calls of torch_npu's fused ops: their schemas, their limits and their glue."""

import pytest
import torch

import opdock
from opdock.ops import llm, moe
from opdock.runtime.base import caches
from plugins.ascend import helpers, torch_npu_wheel
from plugins.ascend.helpers import run_and_compare


@pytest.fixture(autouse=True)
def _as_ascend(simulator):
    helpers.become_ascend(simulator)


@pytest.fixture
def fused():
    opdock.set_default("ascend/torch_npu")


def half(*shape):
    return torch.randn(shape).bfloat16()


def reason_against_fused(decision):
    (reason,) = (r.reason for r in decision.rejected if (r.plugin, r.kernel) == ("ascend", "torch_npu"))
    return reason


@pytest.mark.opdock("ascend", case="ascend/torch_npu:*:bfloat16:*")
def test_conformance(opdock_case):
    with helpers.fused_calls():
        opdock_case()


@pytest.mark.opdock("ascend", case="ascend/torch_npu:*:float32:gradients:*")
def test_gradients_in_fp32(opdock_case):
    opdock_case()


def test_every_call_fits_the_real_wheel_and_needs_only_what_ascend_runs_well(simulator):
    rows = {"x": half(2, 3, 32), "weight": half(32)}
    ids, bins = torch.tensor([[0, 2], [3, 0], [0, -1]]), torch.tensor([2, 2, 4])
    layer = {"gate_up": half(3, 16, 32) / 8, "down": half(3, 32, 8), "expert_ids": ids, "weights": half(3, 2)}
    layer |= {"x": half(3, 32), "gate_up_bias": half(3, 16), "down_bias": half(3, 32)}
    watch = helpers.only_what_ascend_runs_well(simulator)
    with opdock.use("ascend/torch_npu", strict=True), helpers.fused_calls() as names, watch:
        run_and_compare("llm.rms_norm", **rows)
        run_and_compare("llm.fused_add_rms_norm", **rows, residual=half(2, 3, 32))
        run_and_compare("llm.swiglu", gate=half(3, 8), up=half(3, 8))
        for width, interleaved in ((32, False), (16, True)):
            tables = {"cos": half(3, width), "sin": half(3, width), "rotary_dim": 32, "interleaved": interleaved}
            run_and_compare("llm.rope", q=half(2, 3, 4, 32).transpose(1, 2), k=half(2, 2, 3, 32), **tables)
        run_and_compare("moe.grouped_mm", x=half(5, 8), weight=half(3, 8, 16), bins=bins, bias=half(3, 16))
        for activation in ("silu", "gelu_tanh", "gpt_oss"):
            run_and_compare("moe.experts", **layer, activation=activation)
    assert sorted(set(names)) == helpers.FUSED_OPS


@pytest.mark.parametrize("name", helpers.FUSED_OPS)
def test_a_stand_in_has_the_real_ops_parameters_in_their_order_with_their_defaults(name):
    real, ours = torch._C.parse_schema(torch_npu_wheel.schema(name)), getattr(torch.ops.npu, name).default._schema
    positional = [(a.name, a.type, a.default_value) for a in ours.arguments if not a.kwarg_only]
    assert positional == [(a.name, a.type, a.default_value) for a in real.arguments[: len(positional)]]
    assert {a.name for a in ours.arguments if a.kwarg_only} <= {a.name for a in real.arguments if a.kwarg_only}


def test_the_wheel_catches_what_a_wrong_stand_in_would_let_through(monkeypatch):
    x, weight = half(4, 8).to("npu"), half(8).to("npu")
    monkeypatch.setattr(torch.ops.npu.npu_rms_norm, "_op", lambda x, *args, **kwargs: (x, x[:, 0].float()))
    with helpers.fused_calls():
        with pytest.raises(RuntimeError, match="eps"):
            torch.ops.npu.npu_rms_norm(x, weight, eps=1e-6)
        with pytest.raises(AssertionError, match="npu_rms_norm"):
            torch.ops.npu.npu_rms_norm(x, weight)  # rstd keeps its last axis


def rope_arguments(batch, heads, tokens, width, *, layout="BNSD", tables=(), **options):
    q, k = (half(batch, heads, tokens, width) for _ in range(2))
    if layout == "BSND":
        q, k = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
    if options.get("interleaved"):
        options["rotary_dim"] = width
    angles = torch.randn(*tables, tokens, width // 2 if options.get("interleaved") else width)
    return {"q": q, "k": k, "cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16(), **options}


@pytest.mark.parametrize(
    ("within", "beyond", "options", "reason"),
    [
        ((1, 1, 2, 894), (1, 1, 2, 896), {}, "head_dim below 896"),
        ((999, 2, 2, 2), (1000, 2, 2, 2), {"layout": "BSND"}, "a batch and heads below 1000"),
        ((2, 999, 2, 2), (2, 1000, 2, 2), {"layout": "BSND"}, "a batch and heads below 1000"),
        ((27, 37, 2, 2), (25, 40, 2, 2), {"layout": "BSND", "interleaved": True}, "batch * heads below 1000"),
        ((4, 4, 2, 32), (3, 6, 2, 32), {}, "at most 8 * tokens"),
        ((2, 2, 3, 64), (2, 2, 3, 48), {}, "a multiple of 32 bytes"),
        ((1, 2, 2, 32), (2, 2, 2, 32), {"interleaved": True}, "one table for the whole batch"),
    ],
)
def test_rope_stops_at_each_documented_limit(within, beyond, options, reason):
    with opdock.use("ascend/torch_npu"):
        inside, outside = (
            rope_arguments(*shape, tables=shape[:1] * ("table" in reason), **options) for shape in (within, beyond)
        )
        assert run_and_compare("llm.rope", **inside).kernel == "torch_npu"
        assert reason in reason_against_fused(run_and_compare("llm.rope", **outside))


@pytest.mark.parametrize("kernel", ["torch_npu", "triton"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_rope_applies_both_halves_of_a_table(kernel, tokens):
    with opdock.use(f"ascend/{kernel}"):
        arguments = rope_arguments(3, 2, tokens, 32, layout="BSND", tables=(3,))
        assert run_and_compare("llm.rope", **arguments).kernel == kernel


def test_the_fused_rope_gets_no_table_unless_it_is_asked_for():
    arguments = {name: value.to("npu") for name, value in rope_arguments(1, 1, 2, 32).items() if torch.is_tensor(value)}
    assert reason_against_fused(opdock.explain(llm.rope, **arguments)) == "runs only when asked for by name"


def test_rope_keeps_away_from_jit_compile(fused, monkeypatch, request):
    monkeypatch.setattr(torch.npu, "is_jit_compile_false", lambda: False, raising=False)
    request.addfinalizer(caches.invalidate)
    caches.invalidate()
    assert "jit_compile" in reason_against_fused(run_and_compare("llm.rope", **rope_arguments(1, 1, 2, 32)))


def test_rope_with_many_heads_and_few_tokens_does_not_reach_error_561002(fused):
    """https://github.com/modelscope/ms-swift/issues/9329"""
    arguments = rope_arguments(32, 32, 2, 72)
    with pytest.raises(RuntimeError, match="561002"):
        torch.ops.npu.npu_rotary_mul(arguments["q"].to("npu"), *[arguments["cos"][None, None].to("npu")] * 2)
    with helpers.fused_calls() as names:
        assert "in BNSD" in reason_against_fused(run_and_compare("llm.rope", **arguments))
    assert names == []
    assert run_and_compare("llm.rope", **rope_arguments(32, 32, 2, 72, layout="BSND")).kernel == "torch_npu"


def test_a_norm_without_a_weight_does_not_reach_npu_rms_norm(fused):
    """https://github.com/huggingface/diffusers/issues/14380"""
    x = half(2, 16, 64)
    with pytest.raises((RuntimeError, AttributeError), match="None"):
        torch_npu_wheel.on_meta("npu_rms_norm", x, None)
    with helpers.fused_calls() as names:
        assert "needs a weight" in reason_against_fused(run_and_compare("llm.rms_norm", x=x))
    assert names == []


def test_deterministic_mode_passes_over_the_fused_norm(fused):
    x, weight = torch.empty(2, 8, device="npu"), torch.empty(8, device="npu")
    assert opdock.explain(llm.rms_norm, x, weight).kernel == "torch_npu"
    torch.use_deterministic_algorithms(True)
    try:
        assert "not deterministic" in reason_against_fused(opdock.explain(llm.rms_norm, x, weight))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("within", "beyond", "reason"),
    [
        ((1024, 2, 2), (1025, 2, 2), "at most 1024 experts"),
        ((2, 65535, 2), (2, 65536, 2), "widths below 65536"),
        ((2, 2, 65535), (2, 2, 65536), "widths below 65536"),
        ((2, 2, 2), (2, 1, 2), "a width of 1"),
    ],
)
def test_grouped_products_stop_at_each_documented_limit(within, beyond, reason):
    def arguments(experts, inner, width):
        bins = torch.arange(1, experts + 1) * 3 // experts
        return {"x": torch.randn(3, inner), "weight": torch.randn(experts, inner, width), "bins": bins}

    with opdock.use("ascend/torch_npu"):
        assert run_and_compare("moe.grouped_mm", **arguments(*within)).kernel == "torch_npu"
        outside = {name: tensor.to("npu") for name, tensor in arguments(*beyond).items()}
        assert reason in reason_against_fused(opdock.explain(moe.grouped_mm, **outside))


@pytest.mark.parametrize("bins", [[3, 2], [-1, 2], [2, 5], [2, 2**32 + 3]])
def test_bad_offsets_never_reach_the_grouped_product_and_make_everything_nan(unchecked_indices, bins):
    leaves = [torch.ones(shape, device="npu", requires_grad=True) for shape in ((4, 8), (2, 8, 8), (2, 8))]
    with opdock.use("ascend/torch_npu", strict=True):
        out = moe.grouped_mm(*leaves[:2], torch.tensor(bins, device="npu"), leaves[2])
    assert all(result.cpu().isnan().all() for result in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_what_belongs_to_another_rank_never_meets_the_last_expert():
    """It is given those rows, as npu_grouped_matmul wants its offsets to reach the end."""
    x, gate_up, down, weights = torch.randn(3, 8), torch.randn(2, 8, 8), torch.randn(2, 8, 4), torch.rand(3, 2)
    x[2] = gate_up[1] = down[1] = weights[0, 1] = torch.nan
    ids = torch.tensor([[0, 2], [0, 0], [-1, 7]])
    decision = run_and_compare("moe.experts", x=x, gate_up=gate_up, down=down, expert_ids=ids, weights=weights)
    assert decision.kernel == "torch_npu"


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 2), (0, 0)])
def test_swiglu_reads_in_place_only_halves_that_lie_side_by_side(order):
    thirds = torch.randn(4, 24).to("npu").chunk(3, -1)
    with opdock.use("ascend/torch_npu", strict=True):
        run_and_compare("llm.swiglu", gate=thirds[order[0]].detach(), up=thirds[order[1]].detach())


def test_a_rank_without_tokens_calls_no_fused_op():
    layer = {"gate_up": half(2, 16, 8), "down": half(2, 8, 8), "expert_ids": torch.zeros(0, 2, dtype=torch.int64)}
    with opdock.use("ascend", strict=True), helpers.fused_calls() as names:
        run_and_compare("llm.rms_norm", x=half(0, 8), weight=half(8))
        run_and_compare("moe.experts", x=half(0, 8), weights=half(0, 2), **layer)
    assert names == []
