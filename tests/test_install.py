"""The distributions, installed outside the checkout. Their dependencies are borrowed from this environment."""

import json
import os
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.installing import PLUGINS, build_wheels, copy_source, run

INSTALL = sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"
PROGRAM = """
import json, torch, opdock, opdock_cuda
y = opdock.ops.llm.rms_norm(torch.tensor([3.0, 4.0]), eps=3.5)
ops = [capability.op for capability in opdock.capabilities(plugin="cuda")]
print(json.dumps([y.tolist(), opdock.__file__, ops, opdock_cuda.__file__]))
"""
pytestmark = pytest.mark.skipif(not find_spec("hatchling"), reason="needs hatchling to build wheels")


def test_wheels(tmp_path):
    pure = [name for name in PLUGINS if name != "cpu"]  # that one takes a minute, so test_fresh_installs.py builds it
    source, site = copy_source(tmp_path / "source"), tmp_path / "site"
    wheels = build_wheels(source, tmp_path / "dist", ["core", *pure]).values()
    files = {name for wheel in wheels for name in zipfile.ZipFile(wheel).namelist()}
    assert {"opdock/py.typed", "opdock/testing/simulator/backend.cpp", "opdock_musa/port/sdk_names.txt"} <= files
    assert {f"opdock_{name}/{file}" for name in pure for file in ("py.typed", "opdock.toml")} <= files

    run(*INSTALL, "--no-cache-dir", "--no-compile", "--no-deps", "--target", site, *wheels)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    values, core, ops, plugin = json.loads(run(sys.executable, "-c", PROGRAM, **options))
    assert values == [0.75, 1.0]
    assert "llm.rms_norm" in ops
    assert Path(core).is_relative_to(site) and Path(plugin).is_relative_to(site)
    report = json.loads(run(sys.executable, site / "bin/opdock", "info", "--json", **options))
    assert [plugin["name"] for plugin in report["plugins"]] == [*PLUGINS, "reference"]
    assert "broken" not in [plugin["status"] for plugin in report["plugins"]]


def test_the_root_package_takes_its_siblings_from_the_checkout(tmp_path):
    source = copy_source(tmp_path)
    report = json.loads(run(*INSTALL, "--dry-run", "--report", "-", f"{source}[{','.join(PLUGINS)}]"))
    sources = {item["metadata"]["name"]: item["download_info"]["url"] for item in report["install"]}
    assert sources == {
        "opdock-workspace": source.as_uri(),
        "opdock": (source / "core").as_uri(),
        **{f"opdock-{name}": (source / "plugins" / name).as_uri() for name in PLUGINS},
    }
