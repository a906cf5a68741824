"""Discovery, lazy loading, and each way in which a plugin can be broken."""

import json
import shutil
import sys

import pytest
import torch

import opdock
from opdock.ops import llm
from opdock.testing.conformance.cases import find_cases
from support.plugins import CODE, MANIFEST, Site, served_by


def hook(name, body, arguments=""):
    return f"{CODE}\n@hookimpl\ndef opdock_{name}({arguments}):\n    {body}\n"


def info_of(name):
    return next(plugin for plugin in opdock.plugins() if plugin.name == name)


BROKEN = {
    "import error": ({"code": "import no_such_vendor_runtime"}, "ModuleNotFoundError: No module named 'no_such_vendor"),
    "syntax error": ({"code": "def"}, "SyntaxError"),
    "exit": ({"code": "raise SystemExit(3)"}, "SystemExit: 3"),
    "base exception": ({"code": "raise BaseException('odd')"}, "BaseException: odd"),
    "no package": ({"value": "no_such_package"}, "'no_such_package', which is not an installed package"),
    "not a package name": ({"value": "some.module:attribute"}, "expected the name of a package"),
    "no manifest": ({"manifest": None}, "cannot read the manifest"),
    "bad toml": ({"manifest": "api_version = = 1"}, "is not valid TOML"),
    "not text": ({"manifest": b"\x80\x81"}, "save it as UTF-8"),
    "newer api": ({"manifest": MANIFEST.replace("= 1", "= 2")}, "`api_version` is 2; expected 1"),
    "bad dtype": ({"manifest": MANIFEST.replace("float32", "fp32")}, "kernel 1: `dtypes` is ['fp32']; expected"),
    "kernel claimed twice": ({"manifest": MANIFEST + MANIFEST[MANIFEST.index("[[") :]}, "already has a kernel named"),
    "probe raises": ({"code": hook("probe", "raise OSError('no driver')")}, "OSError: no driver"),
    "probe exits": ({"code": hook("probe", "raise SystemExit('bye')")}, "SystemExit: bye"),
    "probe returns a flag": ({"code": hook("probe", "return False")}, "opdock_probe returned False"),
    "unknown hook": ({"code": hook("prob", "pass")}, "opdock_prob"),
    "hook signature": ({"code": hook("probe", "pass", "device")}, "opdock_probe"),
    "kernels raise": ({"code": hook("kernels", "raise ImportError('no compiler')")}, "ImportError: no compiler"),
    "no kernels hook": ({"code": ""}, "claims 'fast' for llm.swiglu, but opdock_kernels gave none"),
    "half its kernels": (
        {"manifest": MANIFEST.replace('"llm.swiglu"', '["llm.swiglu", "llm.geglu"]')},
        "claims 'fast' for llm.geglu",
    ),
    "not a kernel": (
        {"code": hook("kernels", "return {'fast': {'llm.swiglu': forward}}")},
        "expected an opdock.plugin.Kernel",
    ),
    "kernel signature": (
        {"code": CODE.replace("plan, gate, up", "plan, up, gate")},
        "forward takes (plan, up, gate); expected (plan, gate, up)",
    ),
    "chip raises": (
        {"code": hook("chip", "raise RuntimeError('lost')", "device")},
        "opdock_chip raised RuntimeError: lost",
    ),
    "unknown chip": ({"code": hook("chip", "return 'x9'", "device")}, "unknown chip 'x9'"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_keeps_its_cause_and_harms_nothing(site, fault):
    options, cause = BROKEN[fault]
    site.add("bad", **options)
    site.add("good")
    site.discover()
    assert served_by() == "good"
    assert (info_of("bad").status, info_of("good").status) == ("broken", "ready")
    assert cause in info_of("bad").reason
    with opdock.use("bad"):
        assert served_by() == "reference"
    with opdock.use("bad", strict=True), pytest.raises(opdock.FallbackError) as caught:
        served_by()
    assert cause in str(caught.value)


def test_import_and_info_survive_every_fault_at_once(site):
    for number, (options, _) in enumerate(BROKEN.values()):
        site.add(f"bad{number}", **options)
    site.add("good", code="print('a vendor banner')\n" + CODE)
    result = site.python("-m", "opdock", "info", "--json")
    statuses = {plugin["name"]: plugin["status"] for plugin in json.loads(result.stdout)["plugins"]}
    assert [statuses[f"bad{number}"] for number in range(len(BROKEN))] == ["broken"] * len(BROKEN)
    assert (statuses["good"], result.returncode) == ("ready", 0)


def test_of_two_with_one_name_the_namesake_distribution_keeps_it(site):
    site.add("twin", distribution="aaa-impostor")
    site.add("twin", distribution="opdock_Twin")
    site.discover()
    first, second, _ = opdock.plugins()
    assert (first.status, second.status, served_by()) == ("ready", "broken", "twin")
    assert second.reason == "duplicate name: opdock-twin and aaa-impostor both register 'twin'"


@pytest.mark.parametrize("name", ["reference", "auto", "a/b"])
def test_a_reserved_or_odd_name_is_broken(site, name):
    site.add(name, distribution="odd")
    site.discover()
    assert f"the plugin name is '{name}'" in opdock.plugins()[0].reason
    assert served_by() == "reference"


def test_damaged_metadata_of_one_distribution_hides_no_other(site, logged_warnings):
    package = site.add("damaged")
    (site.folder / f"{package}-1.2.dist-info/entry_points.txt").write_bytes(b"[opdock.plugins]\n\xff no equals sign")
    site.add("good")
    site.discover()
    assert served_by() == "good"
    assert "damaged package metadata" in logged_warnings()[0]


def test_an_interrupt_is_not_swallowed_and_loading_is_tried_again(site):
    site.add("slow", code=hook("probe", "if not seen: seen.append(1); raise KeyboardInterrupt") + "seen = []")
    site.discover()
    with pytest.raises(KeyboardInterrupt):
        served_by()
    assert served_by() == "slow"


def test_an_unavailable_plugin_still_lists_its_kernels(site):
    site.add("absent", code=hook("probe", "return 'no card'"))
    site.discover()
    assert info_of("absent") == opdock.PluginInfo("absent", "1.2", "cpu", "unavailable", "no card")
    assert [capability.op for capability in opdock.capabilities(plugin="absent")] == ["llm.swiglu"]
    assert not opdock.supports(llm.swiglu, "cpu")
    assert served_by() == "reference"


def test_a_plugin_may_decline_one_of_its_kernels_on_this_machine(site):
    second = MANIFEST[MANIFEST.index("[[kernels]]") :].replace('"fast"', '"jit"').replace(".swiglu", ".geglu")
    site.add("partly", MANIFEST + second, CODE.replace('{"fast":', '{"jit": Refusal("no compiler"), "fast":'))
    site.discover()
    assert (served_by(llm.swiglu), served_by(llm.geglu)) == ("partly", "reference")
    assert (opdock.supports(llm.swiglu, "cpu"), opdock.supports(llm.geglu, "cpu")) == (True, False)
    info = opdock.plugins()[0]
    assert (info.status, info.notes) == ("ready", ("jit cannot run on this machine: no compiler",))
    assert "no compiler" in str(opdock.explain(llm.geglu, torch.ones(1), torch.ones(1)))
    results = [case.result() for case in find_cases("partly", "llm.geglu")]
    assert {result.outcome for result in results} == {"skipped"}
    assert "no compiler" in next(result.message for result in results if result.check == "claim")


def test_a_fallback_names_another_devices_kernels_only_if_they_were_asked_for(site):
    site.add("near")
    site.add("far", MANIFEST.replace('"cpu"', '"npu"'))
    site.discover()
    x = torch.ones(1, dtype=torch.float64)
    for backend, why in (("auto", "near/fast: takes float32, not float64$"), ("far", "far/fast: serves npu tensors")):
        with opdock.use(backend, strict=True), pytest.raises(opdock.FallbackError, match=f"strict is set: {why}"):
            llm.swiglu(x, x)


def test_a_package_is_imported_only_when_a_tensor_of_its_device_arrives(site):
    near, far = site.add("near"), site.add("far", MANIFEST.replace('"cpu"', '"npu"'))
    site.discover()
    assert [capability.plugin for capability in opdock.capabilities(llm.swiglu, device="npu:1")] == ["far", "reference"]
    llm.geglu(torch.ones(1), torch.ones(1))
    assert not {near, far} & set(sys.modules)
    assert served_by() == "near"
    assert {near, far} & set(sys.modules) == {near}


def test_a_package_inside_another_is_found_without_importing_either(site):
    outer = site.add("unused", None, "", distribution="outer")
    inner = site.add("nested", value=f"{outer}.plugin")
    (site.folder / inner).rename(site.folder / outer / "plugin")
    site.discover()
    assert opdock.capabilities(plugin="nested")
    assert outer not in sys.modules
    assert served_by() == "nested"


@pytest.mark.parametrize("parents", ["", "zipped_space.inner."], ids=["top-level", "in a namespace package"])
def test_a_plugin_in_a_zip_is_found_without_importing_it(site, tmp_path_factory, monkeypatch, parents):
    source = Site(tmp_path_factory.mktemp("source"))
    package, bare = source.add("zipped"), source.add("bare", None)
    (source.folder / f"{package}-1.2.dist-info/entry_points.txt").write_text(
        f"[opdock.plugins]\nzipped = {parents}{package}"
    )
    (source.folder / package).rename(source.folder / "moved")
    shutil.move(source.folder / "moved", source.folder.joinpath(*parents.split("."), package))
    monkeypatch.syspath_prepend(shutil.make_archive(site.folder / "plugins", "zip", source.folder))
    site.discover()
    assert opdock.capabilities(plugin="zipped")
    assert not {package, "zipped_space"} & set(sys.modules)
    assert (served_by(), info_of("zipped").status) == ("zipped", "ready")
    assert f"plugins.zip/{bare}/opdock.toml: no such file" in info_of("bare").reason.lower()


@pytest.mark.parametrize(
    ("code", "facts"),
    [
        (CODE, {"cores": 1}),
        (hook("chip", "return 'big'", "device"), {"cores": 64}),
        (hook("chip", "return {'on': device.type}", "device"), {"on": "cpu"}),
    ],
    ids=["default", "by name", "from the device"],
)
def test_plans_get_the_chips_properties(site, code, facts):
    site.add("chips", MANIFEST + "[chips.default]\ncores = 1\n[chips.big]\ncores = 64", code)
    site.discover()
    assert opdock.explain(llm.swiglu, torch.ones(1), torch.ones(1)).plan == facts


def test_a_hook_may_call_an_op_while_its_plugin_loads(site):
    site.add("eager", code=hook("probe", "import opdock; opdock.ops.llm.swiglu(torch.ones(2, 4), torch.ones(2, 4))"))
    site.discover()
    assert info_of("eager").status == "ready"
    assert served_by() == "eager"


def test_a_plugin_may_implement_an_op_that_a_library_defines_later(site):
    site.add("later", MANIFEST.replace("llm.swiglu", "later.gate"), CODE.replace("llm.swiglu", "later.gate"))
    site.discover()
    assert "unknown op 'later.gate'" in info_of("later").notes[0]

    @opdock.define_op("later.gate")
    def gate_op(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return gate * gate.sigmoid() * up

    assert (served_by(gate_op), info_of("later").notes) == ("later", ())


def test_import_loads_no_plugin_no_compiler_and_no_device(site):
    package = site.add("lazy")
    script = f"""
import sys, torch
before = set(sys.modules)
import opdock
heavy = ["{package}", "opdock_cuda", "opdock.simt", "triton", "transformers", "rich", "typer", "torch._dynamo", "sympy"]
print([name for name in ("pluggy", "tomllib") if name in set(sys.modules) - before], end=" ")
opdock.ops.llm.rms_norm(torch.ones(2, 2, requires_grad=True)).sum().backward()
print([name for name in heavy if name in set(sys.modules) - before], torch.cuda.is_initialized())
"""
    assert site.python("-c", script).stdout.strip() == "[] [] False"


def test_an_op_that_has_not_run_yet_has_its_signature_and_compiles_once(site):
    script = """
import inspect, torch
from opdock.ops import llm
signature, x = inspect.signature(llm.rms_norm), torch.ones(2)
assert llm.rms_norm(x, eps=3.0).tolist() == [0.5, 0.5] and inspect.signature(llm.rms_norm) == signature
graphs = []
compiled = torch.compile(lambda x: llm.swiglu(x, x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
assert compiled(x).equal(llm.swiglu(x, x)) and compiled(x).equal(llm.swiglu(x, x))
print(len(graphs), list(signature.parameters)[:2])
"""
    result = site.python("-c", script)
    assert result.stdout.strip() == "1 ['x', 'weight']", result.stderr


def test_a_plugins_package_may_be_imported_before_opdock(site):
    script = f"import {site.add('early')}, opdock_cuda, opdock; print(opdock.supports('llm.swiglu', 'cpu'))"
    assert site.python("-c", script).stdout.strip() == "True"
