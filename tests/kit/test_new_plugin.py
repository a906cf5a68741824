"""`opdock new-plugin`: its project installs, shows in `opdock info`, and passes its checks."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import opdock
from opdock.cli import build_app
from opdock.runtime.plugins.manifest import read_manifest
from support.pages import ROOT, blocks
from support.plugins import Site


def new_plugin(name, device, out, language="pytorch"):
    options = "--device", device, "--out", str(out), "--language", language
    return CliRunner().invoke(build_app(), ["new-plugin", *options, "--", name])


def install(project, site):
    pip = "pip", "install", "-q", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site.folder
    subprocess.run([sys.executable, "-m", *pip, project], check=True)


@pytest.mark.thorough(only="cpu")
@pytest.mark.parametrize(("device", "status"), [("cpu", "ready"), ("acme", "unavailable")])
def test_from_nothing_to_a_checked_plugin(tmp_path, pytestconfig, device, status):
    project, site, simulate = tmp_path / "my $HOME project", Site(tmp_path / "site"), device != "cpu"
    assert new_plugin("big-co", device, project).exit_code == 0
    install(project, site)

    plugins = json.loads(site.python("-m", "opdock", "info", "--json").stdout)["plugins"]
    assert [(p["device_type"], p["status"], p["notes"]) for p in plugins if p["name"] == "big-co"] == [
        (device, status, [])
    ]
    options = ["--simulate"] * simulate + ["--case", "*" if pytestconfig.getoption("--thorough") else "*:bfloat16:*"]
    check = site.python("-m", "opdock", "check", "--plugin", "big-co", "--json", *options)
    assert check.returncode == 0, check.stdout + check.stderr
    passed = {case["check"] for case in json.loads(check.stdout)["cases"] if case["outcome"] == "passed"}
    assert {"values", "gradients", "strides", *["device", "stream"] * simulate} <= passed

    tests = site.python("-m", "pytest", project, "-k", "plain or side_stream", *["--opdock-simulate"] * simulate)
    assert "16 passed" in tests.stdout and tests.returncode == 0, tests.stdout


@pytest.mark.thorough
@pytest.mark.parametrize(("language", "device"), [("cpp", "cpu"), ("cpp", "acme"), ("triton", "rocm")])
def test_each_language_passes_its_checks_as_generated(tmp_path, language, device):
    pytest.importorskip("scikit_build_core" if language == "cpp" else "triton")
    project, site, simulate = tmp_path / "my project", Site(tmp_path / "site"), device != "cpu"
    assert new_plugin("big-co", device, project, language).exit_code == 0
    install(project, site)
    assert "Tag: py3-none-" in next(site.folder.glob("*.dist-info/WHEEL")).read_text()
    check = site.python("-m", "opdock", "check", "--plugin", "big-co", "--json", *["--simulate"] * simulate)
    assert check.returncode == 0, check.stdout + check.stderr
    passed = {case["check"] for case in json.loads(check.stdout)["cases"] if case["outcome"] == "passed"}
    assert {"values", "gradients", "strides", "compile", *["device", "stream"] * simulate} <= passed


@pytest.mark.parametrize("language", ["pytorch", "triton", "cpp"])
@pytest.mark.parametrize("device", ["rocm", "hip"])
def test_a_rocm_plugin_serves_cuda_tensors_on_rocm_builds_alone(tmp_path, monkeypatch, device, language):
    assert "have the type 'cuda'" in new_plugin("acme", device, tmp_path, language).stdout
    assert read_manifest(tmp_path / "src/opdock_acme/opdock.toml").device_type == "cuda"
    probe = runpy.run_path(tmp_path / "src/opdock_acme/__init__.py")["opdock_probe"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "hip", None)
    assert probe() == "this build of torch is not for hip"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert probe() is None


@pytest.mark.parametrize(("language", "message"), [("rust", "unknown language 'rust'"), ("triton", "no back end")])
def test_a_language_that_cannot_work_writes_nothing(tmp_path, language, message):
    result = new_plugin("acme", "cpu", tmp_path / "out", language)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, []) and message in result.stderr


@pytest.mark.thorough
def test_the_manuals_triton_plugin_needs_its_device_and_runs_on_the_simulator(site):
    page = ROOT / "docs/plugins/triton-backend.md"
    site.add("acme", blocks(page, "toml")[0], blocks(page, "python")[0])
    site.discover()
    assert opdock.plugins()[0].status == "unavailable"
    check = site.python("-m", "opdock", "check", "--plugin", "acme", "--simulate", "--case", "*.swiglu:float32:*:plain")
    assert check.returncode == 0, check.stdout + check.stderr


def test_it_runs_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "core", "zip", Path(opdock.__file__).parents[1], "opdock")
    script = "import opdock.cli; print(opdock.cli.__file__); opdock.cli.build_app()()"
    arguments = "new-plugin", "acme", "--device", "cpu", "--out", tmp_path / "out"
    result = Site(Path(archive)).python("-c", script, *arguments)
    assert result.returncode == 0 and result.stdout.startswith(archive), result.stdout + result.stderr
    assert 'device_type = "cpu"' in (tmp_path / "out/src/opdock_acme/opdock.toml").read_text()


@pytest.mark.parametrize("name", ["", "Acme", "2fast", "a b", "../up", "a--b", "-x", "a\n", 'a"', "reference", "cuda"])
def test_a_bad_name_writes_nothing(tmp_path, name):
    result = new_plugin(name, "npu", tmp_path / "out")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert f"NAME is {name!r}" in result.stderr


@pytest.mark.parametrize("device", ["", "NPU", "npu:0", "n-pu", "in", "nn", "meta", 'x"; import os'])
def test_a_bad_device_writes_nothing(tmp_path, device):
    result = new_plugin("acme", device, tmp_path / "out")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert f"--device is {device!r}" in result.stderr


@pytest.mark.parametrize("out", [".", "README.md", "README.md/inner", "link"])
def test_it_never_overwrites(tmp_path, out):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    result = new_plugin("acme", "npu", tmp_path / out)
    assert result.exit_code == 1 and result.stderr.startswith("opdock: ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "link"]
    assert (tmp_path / "README.md").read_text() == "mine"
