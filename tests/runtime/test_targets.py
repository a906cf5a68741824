"""`explain` for a chip that a manifest names."""

import pytest
import torch

import opdock
from opdock import Target
from opdock.ops import graph, llm
from opdock.plugin import PluginError
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.plugins import registry
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.selection.decision import Cause
from support.plugins import CODE, MANIFEST, served_by

CHIPS = "[chips.small]\ncores = 2\n[chips.Large]\ncores = 64\n"
ELSEWHERE = MANIFEST.replace('"cpu"', '"acme"') + CHIPS
NO_DEVICE = """
@hookimpl
def opdock_probe():
    return "no device"

@hookimpl
def opdock_chip(device):
    raise RuntimeError("no device")
"""
NEEDS_RUNTIME = CODE.replace("def opdock_kernels():", "def opdock_kernels():\n    import acme_runtime")
X = torch.empty(2, 4, device="meta")
NAMED = [Target(plugin.name, chip) for plugin in registry.installed for chip in plugin.manifest.chips]


def on(chip, x=X):
    return opdock.explain(Target("acme", chip), llm.swiglu, x, up=x)


def install(site, *args):
    site.add("acme", *args)
    site.discover()


@pytest.mark.parametrize("x", [X, torch.ones(2, 4)], ids=["meta", "cpu"])
def test_the_plan_gets_the_named_chips_properties_without_its_device(site, x):
    install(site, ELSEWHERE, CODE + NO_DEVICE)
    assert (on("small", x).kernel, on("small", x).plan, on(" large", x).plan) == ("fast", {"cores": 2}, {"cores": 64})
    assert opdock.plugins()[0].status == "unavailable"
    assert opdock.explain(llm.swiglu, x, x).plugin == "reference"


def test_the_manifest_and_the_policy_count_and_other_plugins_do_not(site):
    site.add("other", MANIFEST + "priority = 9")
    install(site, ELSEWHERE.replace("evidence", "deterministic = false\nevidence"))
    assert (on("small").plugin, on("small").rejected) == ("acme", ())
    assert "not float64" in str(on("small", X.double()))
    with opdock.use("reference"):
        assert on("small").plugin == "reference"
    torch.use_deterministic_algorithms(True)
    try:
        assert "is not deterministic" in str(on("small"))
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_plans_hook_stands_in_for_kernels_that_need_a_runtime(site):
    install(site, ELSEWHERE, NEEDS_RUNTIME + CODE.replace("opdock_kernels", "opdock_plans") + NO_DEVICE)
    assert on("small").plan == {"cores": 2}


def test_a_plugin_that_cannot_plan_raises_and_is_not_broken_by_it(site):
    install(site, ELSEWHERE, NEEDS_RUNTIME + NO_DEVICE)
    with pytest.raises(PluginError, match=r"acme cannot plan for small on this machine: .*acme_runtime"):
        on("small")
    assert opdock.plugins()[0].status == "unavailable"


def test_a_kernel_that_this_machine_lacks_is_not_blamed_on_the_chip(site):
    install(site, ELSEWHERE, CODE + "@hookimpl\ndef opdock_plans():\n    return {'fast': Refusal('no compiler')}")
    assert on("small").rejected[0].reason == "cannot be planned on this machine: no compiler"


def test_asking_leaves_the_running_plugin_alone(site):
    install(site, MANIFEST + CHIPS)
    assert on("small").plan == {"cores": 2}
    assert served_by() == "acme"
    assert opdock.explain(llm.swiglu, torch.ones(2), torch.ones(2)).plan == {}


def test_a_disabled_plugin_is_not_imported(site):
    install(site, ELSEWHERE, "raise SystemExit('imported')")
    registry.installed[0].retire("disabled", "named in OPDOCK_DISABLE")
    with pytest.raises(PluginError, match="as it is disabled: named in OPDOCK_DISABLE"):
        on("small")


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda: on("smal"), ValueError, r"unknown acme chip 'smal' \(did you mean 'small'\?\); known: Large, small"),
        (lambda: opdock.explain(Target("acm", "small"), llm.swiglu, X, X), ValueError, "unknown plugin 'acm'"),
        (lambda: opdock.explain(Target("acme", "small")), TypeError, "no op follows the target"),
        (lambda: Target("acme", 950), TypeError, "`chip` is 950; expected a name"),
        (lambda: opdock.explain(Target("acme", "small"), llm.swiglu, X, X[:1]), ValueError, "`up` has shape"),
    ],
)
def test_a_bad_question_says_what_was_expected(site, ask, error, message):
    install(site, ELSEWHERE)
    with pytest.raises(error, match=message):
        ask()


def test_an_op_keeps_its_own_keyword_named_target():
    labels = torch.empty(2, dtype=torch.int64, device="meta")
    assert opdock.explain(Target("cuda", "h100"), llm.cross_entropy, X, target=labels).plugin == "cuda"
    assert opdock.explain(llm.cross_entropy, X, target=labels).plugin == "reference"


def test_a_graph_of_meta_tensors_will_do():
    ends = torch.empty(10**6, dtype=torch.int64, device="meta")
    g, x = graph.Graph(ends, ends, 1000), torch.empty(1000, 128, device="meta", requires_grad=True)
    assert opdock.explain(Target("ascend", "910b"), graph.spmm, g, "copy_lhs", "sum", x).kernel == "triton"


@pytest.mark.parametrize("target", NAMED, ids=lambda target: f"{target.plugin}-{target.chip}")
def test_every_installed_chip_plans_every_op_that_its_plugin_declares(target):
    entries = {entry.op: entry for entry in reversed(opdock.capabilities(plugin=target.plugin))}
    (manifest,) = (plugin.manifest for plugin in registry.installed if plugin.name == target.plugin)
    for op in {entry.op for entry in manifest.entries if not entry.why_unfit(manifest.chips[target.chip])}:
        entry = entries[op]
        spec, dtype = CATALOGUE[op], entry.dtypes[0] if entry.dtypes[0].is_floating_point else torch.float32
        _, sample = next(samples.draw(spec, samples.maker(dtype)))
        decision = opdock.explain(target, FUNCTIONS[op], **dict(zip(spec.names, sample, strict=True)))
        assert decision.plugin == target.plugin, decision
        others = [r for r in decision.rejected if "interpreter does not run Gluon" not in r.reason]
        assert not [r for r in others if r.cause is Cause.FAULT or r.reason.startswith("cannot be planned")], decision
