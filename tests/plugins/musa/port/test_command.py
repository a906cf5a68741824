"""`opdock port`."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import opdock_musa
from opdock.cli import build_app

SOURCE = "cudaFree(p);\n#if CUDA_VERSION\n#endif\n"
PORTED = SOURCE.replace("cudaFree", "musaFree")


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src/k").mkdir(parents=True)
    Path("src/k/a.cu").write_text(SOURCE)
    Path("src/notes.md").write_text(SOURCE)


def port(*args, code=0):
    result = CliRunner().invoke(build_app(), ["port", *args])
    assert result.exit_code == code and not isinstance(result.exception, Exception), result.output
    return result


def test_out_writes_and_warns():
    result = port("src", "--out", "out")
    assert result.stdout == "Ported 1 of 2 files. Warnings: 1.\n"
    assert result.stderr.startswith("k/a.cu:2: warning: CUDA_VERSION")
    assert (Path("out/k/a.cu").read_text(), Path("src/k/a.cu").read_text()) == (PORTED, SOURCE)


def test_json():
    report = json.loads(port("src", "--out", "out", "--json").stdout)
    assert "CUDA_VERSION" in report["warnings"][0].pop("message")
    assert report == {"changed": ["k/a.cu"], "unchanged": ["notes.md"], "warnings": [{"file": "k/a.cu", "line": 2}]}


@pytest.mark.parametrize("more", [[], ["--out", "out"], ["--in-place"]])
def test_check_and_diff_write_nothing(more):
    assert "would port 'k/a.cu'" in port("src", "--check", *more, code=1).stdout
    diff = "--- a/k/a.cu\n+++ b/k/a.cu\n@@ -1,3 +1,3 @@\n-cudaFree(p);\n+musaFree(p);\n #if CUDA_VERSION\n #endif\n"
    assert port("src", "--diff", *more).stdout == diff
    assert json.loads(port("src", "--diff", "--check", "--json", *more, code=1).stdout)["diff"] == diff
    assert not Path("out").exists() and Path("src/k/a.cu").read_text() == SOURCE


def test_in_place_then_check_passes():
    port("src", "--in-place")
    assert Path("src/k/a.cu").read_text() == PORTED
    port("src", "--check")


SIGNALLED = """
import os, signal, sys, typer
sys.path.insert(0, "plugin.zip")
from opdock_musa import commands
assert "plugin.zip" in commands.__file__
os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)  # once a temporary file is written
typer.run(commands.port)
"""


def test_from_a_zip_it_ports_until_sigterm_and_leaves_no_file():
    shutil.make_archive("plugin", "zip", Path(opdock_musa.__file__).parents[1], "opdock_musa")
    before = sorted(Path("src").rglob("*"))
    done = subprocess.run([sys.executable, "-c", SIGNALLED, "src", "--in-place"], capture_output=True, check=False)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert sorted(Path("src").rglob("*")) == before and Path("src/k/a.cu").read_text() == SOURCE


def test_mappings_and_overwrite():
    port("src", "--out", "out")
    Path("map.json").write_text('\ufeff{"p": "q", "cudaFree": "loses"}', "utf-8")
    options = "src", "--out", "out", "--map-file", "map.json", "--map", "cudaFree = drop", "--map-version"
    assert "--overwrite" in port(*options, code=2).stderr
    port(*options, "--overwrite")
    assert Path("out/k/a.cu").read_text() == "drop(q);\n#if MUSA_VERSION\n#endif\n"


def test_an_odd_file_name_stays_on_its_line():
    Path("src/k/a.cu").rename("src/\udcff\n\x1b.cu")
    assert port("src", "--out", "out").stderr.startswith("\\udcff\\n\\x1b.cu:2: warning")
    assert json.loads(port("src", "--diff", "--json").stdout)["changed"] == ["\udcff\n\x1b.cu"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["src"], "expected one of"),
        (["absent", "--check"], "'absent' is no folder"),
        (["src", "--out", "src/k"], "overlaps"),
        (["src", "--out", "out", "--in-place"], "expected one"),
        (["src", "--check", "--map", "a"], "OLD=NEW"),
        (["src", "--check", "--map-file", "absent"], "cannot read"),
        (["src", "--check", "--map-file", "src/notes.md"], "as JSON"),
        (["src", "--check", "--map-file", "list.json"], "expected an object"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_code_2(args, words):
    Path("list.json").write_text("[]")
    assert words in port(*args, code=2).stderr
