"""What holds for the order of every first-party plugin's kernels."""

import pytest

from opdock.runtime.plugins.manifest import read_manifest
from support.pages import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("plugins/*/src/*/opdock.toml")), ids=lambda path: path.parent.name)
def test_deterministic_kernels_rank_first(path):
    entries = sorted(read_manifest(path).entries, key=lambda entry: -entry.priority)
    for op in {entry.op for entry in entries}:
        tried = [entry.deterministic for entry in entries if entry.op == op and entry.priority >= 0]
        assert tried == sorted(tried, reverse=True), op
