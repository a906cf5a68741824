"""How manifests and plans choose a kernel, and the questions that report it."""

import pytest
import torch

import opdock
from opdock.ops import llm
from opdock.plugin import Kernel, Refusal, TensorMeta
from opdock.runtime.dispatch import cache
from opdock.runtime.plugins.simt_ops import simt_ops
from support.plugins import CODE, served_by


def test_explain_gives_the_plan_and_each_rejection_and_runs_nothing(add_swiglu):
    def never(plan, gate, up):
        raise AssertionError("ran")

    add_swiglu("a/elsewhere", device_type="npu", priority=9)
    add_swiglu("a/half", dtypes=[torch.float16], priority=8)
    add_swiglu("a/narrow", limits={"max_width": 3}, priority=7)
    add_swiglu("a/small", limits={"max_elements": 7}, priority=6)
    add_swiglu("a/picky", plan=lambda call, chip: Refusal("needs a multiple of 32"), priority=5)
    add_swiglu(
        "b/right", never, plan=lambda call, chip: {"width": call["up"].shape[-1]}, priority=4, evidence="compiled"
    )
    add_swiglu("b/slower")
    add_swiglu("b/opt_in", priority=-1)
    with opdock.record() as calls:
        decision = opdock.explain("llm.swiglu", torch.ones(2, 4), up=torch.ones(2, 4))
    assert calls == []
    assert str(decision).splitlines() == [
        "llm.swiglu -> b/right (evidence: compiled)",
        "  plan: {'width': 4}",
        "  rejected a/elsewhere: serves npu tensors, not cpu",
        "  rejected a/half: takes float16, not float32",
        "  rejected a/narrow: 4 is above its max_width of 3",
        "  rejected a/small: 8 is above its max_elements of 7",
        "  rejected a/picky: needs a multiple of 32",
        "  rejected b/slower: ranks below b/right",
        "  rejected b/opt_in: runs only when asked for by name",
    ]


def test_a_plan_is_made_once_for_each_distinct_call(add_swiglu):
    seen = []
    add_swiglu("p", plan=lambda call, chip: seen.append((call["gate"], call.needs_grad)))
    x = torch.ones(2, 2)
    for tensor in (x, x + 1, x.clone().requires_grad_(), x, x.clone().requires_grad_()):
        llm.swiglu(tensor, x)
    plain = TensorMeta((2, 2), torch.float32, (2, 1))
    assert seen == [(plain, set()), (plain, {"gate"})]


def test_the_cache_is_bounded(add_swiglu, monkeypatch):
    monkeypatch.setattr(cache, "_SIZES", 4)
    monkeypatch.setattr(cache, "_LAYOUTS", 4)
    add_swiglu("p", plan=lambda call, chip: torch.tensor(int(call["gate"].numel)))  # no template can rebuild it
    for size in range(1, 20):
        served_by(x=torch.ones(size))
        llm.rms_norm(torch.ones(2), eps=1 / size)
        (by_size,) = cache.CACHES["llm.swiglu"].layouts.values()
        assert len(by_size) <= 4 and len(cache.CACHES["llm.rms_norm"].layouts) <= 4


def test_a_nondeterministic_kernel_is_passed_over_on_request(add_swiglu):
    add_swiglu("atomics", deterministic=False, priority=1)
    add_swiglu("steady")
    assert served_by() == "atomics"
    torch.use_deterministic_algorithms(True)
    try:
        assert served_by() == "steady"
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_kernel_added_after_compilation_is_used(add_swiglu, fresh_compiler):
    compiled = torch.compile(llm.swiglu, fullgraph=True, backend="aot_eager")
    assert (served_by(), served_by(compiled)) == ("reference", "reference")
    add_swiglu("late")
    assert (served_by(), served_by(compiled)) == ("late", "late")


def test_a_fallback_is_logged_once_for_each_reason_but_not_on_a_plain_cpu(add_swiglu, logged_warnings):
    add_swiglu("p", limits={"max_width": 2})
    inputs = [torch.ones(3), torch.ones(4), torch.ones(1).double(), torch.ones(2).double()]
    assert {served_by(x=x) for x in inputs} == {"reference"}
    assert logged_warnings() == []
    with opdock.use("p"):
        assert {served_by(x=x) for x in inputs} == {"reference"}
    assert logged_warnings() == [
        "llm.swiglu on cpu falls back to reference: p/default: 3 is above its max_width of 2",
        "llm.swiglu on cpu falls back to reference: p/default: takes float32, not float64",
    ]


def test_a_plan_that_raises_is_reported_and_passed_over(add_swiglu, logged_warnings):
    add_swiglu("buggy", plan=lambda call, chip: chip["cores"], priority=1)
    add_swiglu("sound")
    assert served_by() == "sound"
    assert logged_warnings() == [
        "llm.swiglu on cpu falls back to sound: buggy/default: its plan raised KeyError: 'cores'"
    ]


def test_a_kernel_older_than_a_keyword_takes_only_its_default(scratch_registry):
    def forward(plan, x, weight, eps):
        rstd = (x.square().mean(-1) + eps).rsqrt()
        return x * rstd[..., None] * weight, rstd

    kernel = Kernel(lambda call, chip: None, forward)
    opdock.register_kernel(llm.rms_norm, kernel, name="old", device_type="cpu", dtypes=[torch.float32])
    x, weight = torch.tensor([3.0, 4.0]), torch.ones(2)
    with opdock.record() as calls:
        outputs = [llm.rms_norm(x, weight, 3.5, offset=offset).tolist() for offset in (0, 1)]
    assert outputs == [[0.75, 1], [1.5, 2]]
    assert [call.plugin for call in calls] == ["old", "reference"]
    assert calls[1].rejected[0].reason == "does not take `offset`"


def test_fp32_may_stand_beside_half_data_but_no_other_unclaimed_dtype(scratch_registry):
    kernel = Kernel(lambda call, chip: None, lambda plan, x, weight: None)
    opdock.register_kernel(llm.rms_norm, kernel, name="half", device_type="cpu", dtypes=[torch.float16])
    x = torch.ones(2).half()
    chosen = [opdock.explain(llm.rms_norm, x, weight).plugin for weight in (x, x.float(), x.bfloat16(), x.double())]
    assert chosen == ["half", "half", "reference", "reference"]


def test_capabilities_and_supports(add_swiglu):
    add_swiglu("p/k", dtypes=[torch.float16], priority=3, capturable=False)
    expected = opdock.Capability("llm.swiglu", "p", "k", "cpu", (torch.float16,), "hardware", 3, True, False)
    assert (
        opdock.capabilities(plugin="p") == opdock.capabilities(llm.swiglu, device=torch.device("cpu"))[:1] == [expected]
    )
    assert {c.plugin for c in opdock.capabilities(dtype=torch.float32) + opdock.capabilities(device="npu")} == {
        "reference"
    }
    assert opdock.supports("llm.swiglu", "cpu") and opdock.supports(llm.swiglu, "cpu", torch.float16)
    assert not opdock.supports(llm.swiglu, "cpu", torch.float32)
    assert not opdock.supports(llm.swiglu, "npu")
    assert not opdock.supports(llm.geglu, "cpu")


def test_a_capability_says_whether_its_kernel_has_a_backward_with_or_without_the_device(site):
    trains = CODE.replace("dict(chip), forward)", "0, forward, lambda plan, grad_out: None)")
    absent = "\n@hookimpl\ndef opdock_probe():\n    return 'no card'"
    codes = {"a": CODE, "b": trains, "c": CODE + absent, "d": trains + absent, "e": "import no_such_runtime"}
    for name, code in codes.items():
        site.add(name, code=code)
    site.discover()
    assert [c.has_backward for c in opdock.capabilities(llm.swiglu)] == [False, True, False, True, None, True]
    assert [c.has_backward for c in opdock.capabilities("moe.sort")] == [False]


def test_the_cuda_plugin_lists_its_kernels_on_any_machine():
    assert [c.op for c in opdock.capabilities(plugin="cuda") if c.kernel == "triton"] == sorted(simt_ops())
    assert opdock.supports(llm.rope, "cuda") == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("question", "kind", "message"),
    [
        (lambda: opdock.capabilities("rms_norm"), ValueError, "did you mean 'llm.rms_norm'"),
        (lambda: opdock.capabilities(plugin="cdua"), ValueError, "unknown plugin 'cdua'"),
        (lambda: opdock.supports(torch.add, "cpu"), TypeError, "expected an opdock op"),
        (lambda: opdock.supports(llm.rope, 0), TypeError, "`device` is 0"),
        (lambda: opdock.supports(llm.rope, "cpu", "float32"), TypeError, "`dtype` is 'float32'"),
        (lambda: opdock.explain(llm.swiglu, torch.ones(1)), TypeError, "llm.swiglu: missing .* 'up'"),
    ],
)
def test_a_bad_question_is_an_error(question, kind, message):
    with pytest.raises(kind, match=message):
        question()
