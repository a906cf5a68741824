"""Real sources port with no unexplained leftover name. Plain regular expressions judge that, not the porter's lexer."""

import re
from pathlib import Path

import pytest
import torch

from opdock_musa.port import names, port_tree
from support import megablocks

NOT_CODE = re.compile(
    r'R"(\w*)\([\s\S]*?\)\1"|//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"'
    r"|#\s*(?:error|warning|pragma nv_|include <ATen/musa/).*"
)
CUDA_NAME = re.compile(
    r"\b(?:\w*(?:cuda|Cuda|CUDA)|cu(?:[A-Z]|blas|sparse|solver|rand|fft|dnn)|CU[A-Z_a-z]|_+nv_|nv[rm])\w*"
)
# A macro, a type, a namespace, or a name that has a type before it.
DECLARED = re.compile(
    r"(?=(?:\b(?:define|class|struct|using|namespace)\s+|DECLARE_REGISTRY\()(?:\w+::)*(\w+)"
    r"|\b(?!return|else|case|if|elif|endif|defined|public)"
    r"\w+(?:>+|\s?[*&]+)?(?:\s+|(?<=[*&]))(\w+)\s*(?:[(;=,){\[]|: ))"
)


def code(path):
    return NOT_CODE.sub(lambda found: "\n" * found[0].count("\n"), path.read_text("utf-8"))


def unexplained(folder, warnings):
    """Names that no warning on their line reports, the tree does not declare, and torch_musa does not keep."""
    texts = {path.relative_to(folder).as_posix(): code(path) for path in folder.rglob("*") if path.is_file()}
    own = {name for text in texts.values() for found in DECLARED.findall(text) for name in found}
    own -= {"cuda", "is_cuda", *names.GLOBALS, *names.TORCH_MEMBERS}
    own |= names.KEPT
    said = {}
    for warning in warnings:
        said[warning.file, warning.line] = said.get((warning.file, warning.line), "") + warning.message
    return {
        (name, line.strip())
        for file, text in texts.items()
        for number, line in enumerate(text.split("\n"), 1)
        for name in CUDA_NAME.findall(line)
        if name not in own and name not in said.get((file, number), "")
    }


def check_tree(source, out):
    report = port_tree(source, out)
    assert len(unexplained(source, [])) > 20  # the judge sees CUDA where there is some
    assert port_tree(out).changed == ()
    return report, unexplained(out, report.warnings)


@pytest.mark.parametrize("folder", ["c10/cuda", "ATen/cuda", "ATen/native/cuda"])
def test_torchs_own_headers(folder, tmp_path):
    _, left = check_tree(Path(torch.__file__).parent / "include" / folder, tmp_path)
    assert left <= {("cuda", "namespace cuda {")}  # at::native::templates::cuda, which that tree declares


@pytest.mark.network
def test_megablocks(tmp_path):
    report, left = check_tree(megablocks.source(tmp_path) / "csrc", tmp_path / "ported")
    assert (left, report.warnings, report.unchanged) == (set(), (), ("ops.cu",))
    assert "c10::musa::getCurrentMUSAStream()" in (tmp_path / "ported/sort.h").read_text()
