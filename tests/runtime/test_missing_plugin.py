"""What a device without a plugin is told."""

import dataclasses
import importlib.metadata
import json

import pytest
import torch

from opdock.ops import llm
from opdock.runtime.plugins import discovery, known
from opdock.runtime.schema.spec import find_spec
from opdock.runtime.selection.fallbacks import announce
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import select
from support.installing import PLUGINS
from support.plugins import CODE, MANIFEST


def call_on(device, op=llm.swiglu, dtype=torch.float32):
    spec, x = find_spec(op), torch.ones(2, dtype=dtype)
    call = dataclasses.replace(spec.call((x, x), frozenset()), device=torch.device(device))
    announce(spec, select(spec, call, Policy())[0], call, Policy())


def on(device):
    return MANIFEST.replace('"cpu"', f'"{device}"')


@pytest.mark.parametrize(
    ("device", "hip", "advice"),
    [
        ("xpu", None, "the xpu plugin is not installed"),
        ("cuda", None, "the cuda plugin is not installed"),
        ("cuda", "7.0", "the rocm plugin is not installed"),
        ("mps", None, "no plugin for mps is installed"),
    ],
)
def test_one_warning_names_the_plugin_and_no_other_vendor(site, logged_warnings, monkeypatch, device, hip, advice):
    monkeypatch.setattr(torch.version, "hip", hip)
    site.add("elsewhere", on("npu"))
    site.add("cuda" if hip else "rocm", on("cuda"), CODE + "@hookimpl\ndef opdock_probe():\n    return 'not ours'")
    site.discover()
    call_on(device)
    call_on(device, llm.geglu)
    (warning,) = logged_warnings()
    assert warning.startswith(f"ops on {device} fall back to the reference: {advice}")
    assert not any(words in warning for words in ("elsewhere", "not ours", "pip install opdock"))


def test_with_its_plugin_a_device_hears_only_of_that_ones_kernels(site, logged_warnings, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    for name, device in (("cuda", "cuda"), ("rocm", "cuda"), ("elsewhere", "npu")):
        site.add(name, on(device))
    site.add("far", on("npu").replace("swiglu", "geglu") + "priority = -1")
    site.discover()
    call_on("cuda", dtype=torch.float64)
    call_on("cuda", llm.geglu)
    assert logged_warnings() == [
        "llm.swiglu on cuda falls back to reference: cuda/fast: takes float32, not float64",
        "llm.geglu on cuda falls back to reference: no plugin for cuda has a kernel for it",
    ]


def test_the_known_plugins_are_those_of_this_repository():
    installed = {plugin.name: plugin.manifest.device_type for plugin in discovery.discover() if plugin.name in PLUGINS}
    assert installed.items() <= {name: facts["device_type"] for name, facts in known.plugins().items()}.items()
    assert set(PLUGINS) <= set(known.plugins())


def test_the_command_installs_from_where_core_came(tmp_path, monkeypatch):
    def advice(origin):
        (tmp_path / "direct_url.json").write_text(origin if isinstance(origin, str) else json.dumps(origin))
        monkeypatch.setattr(
            importlib.metadata, "distribution", lambda name: importlib.metadata.Distribution.at(tmp_path)
        )
        return known.what_is_missing("xpu", []).partition("pip install ")[2]

    (tmp_path / "my $copy/plugins/xpu").mkdir(parents=True)
    assert (
        advice({"url": (tmp_path / "my $copy/core").as_uri(), "dir_info": {}}) == f"'{tmp_path}/my $copy/plugins/xpu'"
    )
    git = {"url": "https://example.invalid/opdock", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert advice(git) == "'git+https://example.invalid/opdock@abc#subdirectory=plugins/xpu'"
    wheel, gone = {"url": "file:///opdock.whl", "archive_info": {}}, {"url": "file:///gone/core", "dir_info": {}}
    assert {advice(origin) for origin in (wheel, gone, "", "{")} == {"./plugins/xpu"}
