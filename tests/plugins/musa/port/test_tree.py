"""Porting a folder loses no file and changes none that it should not."""

import contextlib
import errno
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from opdock_musa.port import PortError, port_tree, tree, writing
from opdock_musa.port.text import MAX_SOURCE_BYTES

CUDA, MUSA = b"cudaFree(p);\r\n", b"musaFree(p);\r\n"
FILES = {"a.cu": CUDA, "sub/b.CUH": CUDA, "notes.md": CUDA}


def make(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def contents(root):
    """Links show their target, and folders None."""
    return {
        path.relative_to(root).as_posix(): (
            os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        )
        for path in root.rglob("*")
    }


@pytest.fixture
def src(tmp_path):
    return make(tmp_path / "src", FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.fixture
def refused(tmp_path):
    def check(words, *args, **kwargs):
        before = contents(tmp_path)
        with pytest.raises(PortError, match=words):
            port_tree(*args, **kwargs)
        assert contents(tmp_path) == before

    return check


def test_sources_are_ported_and_the_rest_is_copied(src, out):
    others = {"native.mu": CUDA, "blob.bin": bytes(range(256)), ".hidden": CUDA, "plain.h": b"int a;", "\udcff \n": b""}
    make(src, others | {".git/x.h": CUDA})
    (src / "empty").mkdir()
    (src / "notes.md").chmod(0o750)
    (src / "a.cu").chmod(0o400)
    before = contents(src)
    report = port_tree(src, out)
    assert (report.changed, report.warnings) == (("a.cu", "sub/b.CUH"), ())
    assert set(report.unchanged) == {*others, "notes.md"}
    assert contents(out) == others | {"a.cu": MUSA, "sub/b.CUH": MUSA, "notes.md": CUDA, "sub": None, "empty": None}
    assert [stat.S_IMODE((out / name).stat().st_mode) for name in ("notes.md", "a.cu")] == [0o750, 0o400]
    assert contents(src) == before


def test_one_file(src, out, refused):
    assert port_tree(src / "a.cu", out).changed == ("a.cu",) and contents(out) == {"a.cu": MUSA}
    assert "suffix" in port_tree(src / "notes.md").warnings[0].message
    refused("overlaps", src / "a.cu", src, overwrite=True)


def test_one_file_is_ported_alone_and_keeps_its_neighbours_header(tmp_path):
    make(tmp_path, {"k.cu": b'#include "cuda.h"\n' + CUDA, "cuda.h": CUDA})
    report = port_tree(tmp_path / "k.cu", in_place=True)
    assert contents(tmp_path) == {"k.cu": b'#include "cuda.h"\n' + MUSA, "cuda.h": CUDA}
    assert "neither ported" in report.warnings[0].message


@pytest.mark.parametrize("name", ["src", "src/ported", "src/sub/../x", ".", "alias", "alias/x"])
def test_an_output_that_overlaps_the_source_is_refused(src, tmp_path, refused, name):
    (tmp_path / "alias").symlink_to(src)
    refused("overlaps", src, tmp_path / name, overwrite=True)


def test_bad_paths_are_refused(src, out, tmp_path, refused):
    os.mkfifo(tmp_path / "pipe")
    make(tmp_path, {"file": b"mine"})
    refused("no folder or regular file", tmp_path / "absent", out)
    refused("no folder or regular file", tmp_path / "pipe", out)
    refused("no folder", src, tmp_path / "file")
    refused("cannot write", src, tmp_path / "file/below")
    refused("empty", src, "")
    refused("expected one", src, out, in_place=True)


def test_existing_output_is_replaced_only_on_request_and_never_deleted(src, out, refused):
    port_tree(src, out)
    inode = (out / "a.cu").stat().st_ino
    port_tree(src, out)
    make(out, {"sub/b.CUH": b"edited", "mine.txt": b"mine"})
    refused(r"b\.CUH' exists and differs.*--overwrite", src, out)
    port_tree(src, out, overwrite=True)
    assert contents(out).items() >= {"sub/b.CUH": MUSA, "mine.txt": b"mine"}.items()
    assert (out / "a.cu").stat().st_ino == inode


def test_nothing_is_written_through_a_link_in_the_output(src, out, refused):
    out.mkdir(parents=True)
    (out / "sub").symlink_to(src / "sub")
    refused("in the way of a folder", src, out, overwrite=True)
    (out / "sub").unlink()
    (out / "sub/b.CUH").mkdir(parents=True)
    refused("in the way of a file", src, out, overwrite=True)
    (out / "sub/b.CUH").rmdir()
    (out / "a.cu").symlink_to(src / "a.cu")
    (out / "sub/b.CUH").hardlink_to(src / "sub/b.CUH")
    before = contents(src)
    port_tree(src, out, overwrite=True)
    assert contents(src) == before and contents(out) == before | {"a.cu": MUSA, "sub/b.CUH": MUSA}


@pytest.mark.parametrize("in_place", [False, True])
def test_links_stay_inside_and_special_files_are_not_opened(src, out, tmp_path, in_place):
    outside = make(tmp_path / "outside", {"c.cu": CUDA})
    make(src, {"body.txt": CUDA})
    links = {"absolute.h": src / "a.cu", "sub/up": "..", "named.cuh": "body.txt"}
    bad = {"away": outside, "away.cu": "../outside/c.cu", "dangling.h": "absent", "loop.h": "loop.h"}
    for name, target in (links | bad).items():
        (src / name).symlink_to(target)
    os.mkfifo(src / "pipe.cu")
    report = port_tree(src, None if in_place else out, in_place=in_place)
    assert [warning.file for warning in report.warnings] == [*bad, "pipe.cu"]
    result = src if in_place else out
    assert all((result / name).is_symlink() and (result / name).resolve().is_relative_to(result) for name in links)
    assert [(result / name).read_bytes() for name in ("absolute.h", "sub/up/a.cu", "named.cuh")] == [MUSA] * 3
    assert [os.path.lexists(result / name) for name in bad] == [in_place] * 4
    assert contents(outside) == {"c.cu": CUDA}


def test_in_place_keeps_modes_and_touches_only_what_changes(src, tmp_path):
    (src / "a.cu").chmod(0o540)
    (tmp_path / "other name").hardlink_to(src / "a.cu")
    for name in ("a.cu", "notes.md"):
        os.utime(src / name, (1, 1))
    port_tree(src, in_place=True)
    assert contents(src) == {"a.cu": MUSA, "sub": None, "sub/b.CUH": MUSA, "notes.md": CUDA}
    assert stat.S_IMODE((src / "a.cu").stat().st_mode) == 0o540
    assert (src / "notes.md").stat().st_mtime == 1 < (src / "a.cu").stat().st_mtime
    assert (tmp_path / "other name").read_bytes() == CUDA


def fail_second_call(monkeypatch, owner, name, error):
    real, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(args)
        if len(calls) == 2:
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_full_disk_changes_nothing(src, out, monkeypatch, refused, in_place):
    fail_second_call(monkeypatch, os, "fsync" if in_place else "chmod", OSError(errno.ENOSPC, "No space left"))
    monkeypatch.setattr(type(src), "chmod", lambda path, mode: os.chmod(path, mode))  # Python 3.10 binds it early
    refused("No space left. Nothing was changed", src, None if in_place else out, in_place=in_place)


@pytest.mark.parametrize(("error", "raised"), [(OSError("gone"), PortError), (KeyboardInterrupt(), KeyboardInterrupt)])
def test_a_failure_between_files_leaves_each_whole_and_a_second_run_finishes(src, monkeypatch, error, raised):
    before = contents(src)
    fail_second_call(monkeypatch, os, "replace", error)
    with pytest.raises(raised, match="1 of 2 files" if raised is PortError else None):
        port_tree(src, in_place=True)
    assert contents(src) == before | {"a.cu": MUSA}
    assert port_tree(src, in_place=True).changed == ("sub/b.CUH",)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_next_run_clears_what_a_killed_one_left(src, out, monkeypatch, in_place):
    make(src, {".opdock-notes": b"mine"})
    expected = contents(src) | {"a.cu": MUSA, "sub/b.CUH": MUSA}
    with monkeypatch.context() as killed:
        killed.setattr(writing, "_staging", lambda: contextlib.nullcontext(writing._Stage()))
        port_tree(src, out)
        port_tree(src, in_place=True)
    strays = sorted(contents(src).keys() - expected.keys())
    assert len(strays) == 2 and len(list(out.rglob(".opdock-*"))) == 4
    report = port_tree(src, None if in_place else out, in_place=in_place)
    assert contents(src if in_place else out) == expected
    assert [warning.file for warning in report.warnings] == ([] if in_place else strays)


def test_one_file_in_place_clears_the_strays_beside_it(src):
    expected = contents(src) | {"a.cu": MUSA}
    port_tree(make(src, {".opdock-0123456789abcdef": MUSA}) / "a.cu", in_place=True)
    assert contents(src) == expected


def test_other_code_that_names_cuda_is_warned_about(src, out):
    others = {"setup.py": b"import torch\r\nCUDAExtension()", "sub/CMakeLists.txt": b"find_package(CUDAToolkit)"}
    report = port_tree(make(src, others | {"fish.py": b"barracuda"}), out)
    assert [(warning.file, warning.line) for warning in report.warnings] == [("setup.py", 2), ("sub/CMakeLists.txt", 1)]
    assert contents(out).items() >= others.items()


def test_a_file_that_is_included_with_backslashes_is_source(src):
    report = port_tree(make(src, {"a.cu": rb'#include "sub\ops.def"', "sub/ops.def": CUDA}))
    assert report.changed == ("sub/b.CUH", "sub/ops.def") and "write /" in report.warnings[0].message


def test_an_edit_made_during_the_port_is_kept(src, monkeypatch):
    write, expected = writing.write_in_place, contents(src) | {"sub/b.CUH": b"edited"}
    monkeypatch.setattr(writing, "write_in_place", lambda *args: (make(src, {"sub/b.CUH": b"edited"}), write(*args)))
    with pytest.raises(PortError, match="edited during"):
        port_tree(src, in_place=True)
    assert contents(src) == expected


@pytest.fixture
def users_folder():
    """Root may read and write anything, so as root the test runs as another user, who cannot reach tmp_path."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(("name", "mode"), [("a.cu", 0o200), ("notes.md", 0o200), ("sub", 0o300), ("sub", 0o500)])
def test_a_missing_permission_changes_nothing(users_folder, name, mode):
    src = make(users_folder / "src", FILES)
    before = contents(users_folder)
    (src / name).chmod(mode)
    with pytest.raises(PortError, match=r"Permission denied.*Nothing was changed"):
        port_tree(src, in_place=True) if mode == 0o500 else port_tree(src, users_folder / "out")
    (src / name).chmod(0o700)
    assert contents(users_folder) == before


def test_a_large_source_is_refused_before_any_is_read_and_other_large_files_are_copied(src, out, monkeypatch, refused):
    with (src / "z.bin").open("wb") as file:
        file.truncate(MAX_SOURCE_BYTES + 1)
    port_tree(src, out)
    assert (out / "z.bin").stat().st_size == MAX_SOURCE_BYTES + 1
    (src / "z.bin").rename(src / "z.cu")
    monkeypatch.delattr(tree._Tree, "read")
    refused(r"'z\.cu' has 8,388,609 bytes.*8 MiB", src, in_place=True)


@pytest.mark.parametrize(
    ("own", "include", "expected", "words"),
    [
        ("k/cuda_fp16.h", '"cuda_fp16.h"', '"cuda_fp16.h"', None),
        ("k/cuda/std/x.h", '"cuda/std/x.h"', '"cuda/std/x.h"', None),
        ("cuda.h", '"../cuda.h"', '"../cuda.h"', None),
        ("include/cuda/ops.h", "<cuda/ops.h>", "<cuda/ops.h>", None),
        ("include/cuda.h", '"cuda.h"', '"cuda.h"', "taken for the project's"),
        ("k/cuda.h", "<cuda.h>", "<musa.h>", "taken for CUDA's"),
        ("k/musa.h", '"cuda.h"', '"musa.h"', "may hide"),
        ("../up.h", '"../../up.h"', '"../../up.h"', "outside"),
    ],
)
def test_headers_of_the_project(src, out, own, include, expected, words):
    make(src, {own: b"", "k/k.cu": f"#include {include}".encode()})
    warnings = port_tree(src, out).warnings
    assert (out / "k/k.cu").read_text() == f"#include {expected}"
    assert [words in warning.message for warning in warnings] == [True] * bool(words)


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_what_one_file_declares_or_includes_counts_for_the_others(src, out, monkeypatch, kept):
    monkeypatch.setattr(tree, "_KEPT_BYTES", kept)
    use = b'#include "ops.def"\nCUDA_TRY(CUDAEvent());'
    make(src, {"a.cu": use, "z.h": b"#define CUDA_TRY(e)\nclass CUDAEvent {};", "sub/ops.def": CUDA, "k.cu.in": CUDA})
    assert [warning.file for warning in port_tree(src, out).warnings] == ["k.cu.in"]
    assert contents(out).items() >= {"a.cu": use, "sub/ops.def": MUSA, "k.cu.in": CUDA}.items()


def test_a_file_that_is_included_in_angle_brackets_is_source(src):
    make(src, {"a.cu": b"#include <lib/ops.def>\n#include <version>", "include/lib/ops.def": CUDA, "version": CUDA})
    assert port_tree(src).changed == ("include/lib/ops.def", "sub/b.CUH")


@pytest.mark.parametrize(("name", "counts"), [("common.h", True), ("other.cpp", False)])
def test_what_a_header_brings_into_scope_counts_for_the_others(tmp_path, name, counts):
    scope = b"namespace th = torch; using namespace c10; enum class Kind { kCUDA };"
    make(tmp_path, {name: scope, "k.cu": b"th::cuda::is_available();\nf(kCUDA);"})
    report = port_tree(tmp_path, in_place=True)
    assert (tmp_path / "k.cu").read_bytes().startswith(b"th::musa::" if counts else b"th::cuda::")
    assert [warning.line for warning in report.warnings if warning.file == "k.cu"] == [2] * counts


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_diff_applies(src, out):
    long = b"".join(CUDA if number in (0, 1, 7, 14, 22, 40) else b"// \xe9\r%d\n" % number for number in range(42))
    make(src, {"long.cu": long, 'a "b"\n.h': b"\n" + CUDA.strip(), "end.h": CUDA + b"}"})
    subprocess.run(["git", "init", "-q"], cwd=src, check=True)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=port_tree(src, out).diff(), cwd=src, check=True)
    shutil.rmtree(src / ".git")
    assert contents(src) == contents(out)
