"""MegaBlocks' source, which is not part of this project, and a way to undo `install`."""

import contextlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

VARIABLE = "MEGABLOCKS_SOURCE"  # an unpacked sdist, for a machine that is offline
VERSION, SHA256 = "0.10.0", "956fd9880fa869f7468da125da230733d5f84e10a9f8c2991e5e16523c6fe1e0"
PACKAGES = ("megablocks", "megablocks_ops", "stk", "grouped_gemm")
# pip asks an sdist's build backend for its metadata. This one answers in place of setuptools, so setup.py never runs.
BACKEND = f"""
from pathlib import Path

def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    folder = Path(metadata_directory, "megablocks-{VERSION}.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\\nName: megablocks\\nVersion: {VERSION}\\n")
    return folder.name
"""


def source(folder):
    """The directory that holds the package `megablocks`. pip downloads it into `folder`, and checks its hash."""
    if not hasattr(torch.jit, "script"):
        pytest.skip(f"MegaBlocks {VERSION} cannot be imported without torch.jit.script")
    if given := os.environ.get(VARIABLE):
        assert Path(given, "megablocks/__init__.py").exists(), f"{VARIABLE} is {given}, which is no unpacked sdist"
        return Path(given).resolve()
    (folder / "setuptools").mkdir()
    (folder / "setuptools/__init__.py").touch()
    (folder / "setuptools/build_meta.py").write_text(BACKEND)
    (folder / "wanted.txt").write_text(f"megablocks=={VERSION} --hash=sha256:{SHA256}")
    options = "--no-deps --no-binary=megablocks --no-build-isolation --use-pep517 --retries=1 --timeout=15"
    command = sys.executable, "-m", "pip", "download", *options.split(), "-r", folder / "wanted.txt", "-d", folder
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    offline = any(text in done.stderr for text in ("No matching distribution", "No module named pip", "Connection"))
    if done.returncode and offline:
        pytest.skip(f"pip cannot download MegaBlocks, and {VARIABLE} is not set: {done.stderr.splitlines()[-1]}")
    assert done.returncode == 0, done.stderr
    with tarfile.open(folder / f"megablocks-{VERSION}.tar.gz") as archive:
        archive.extractall(folder, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    return folder / f"megablocks-{VERSION}"


@contextlib.contextmanager
def own_imports():
    """Inside, none of the packages is imported yet. Afterwards the process is as it was."""

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in PACKAGES}

    finders, paths, modules = sys.meta_path[:], sys.path[:], forget()
    try:
        yield
    finally:
        forget()
        sys.meta_path[:], sys.path[:] = finders, paths
        sys.modules.update(modules)
