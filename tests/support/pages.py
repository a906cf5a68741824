"""The code blocks of the manual."""

import re
import subprocess
from pathlib import Path

import torch

import opdock

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def contract_block(language, holding):
    pages = ROOT.glob("docs/plugins/*.md")
    (block,) = (block for page in pages for block in blocks(page, language) if holding in block)
    return block


def check_cpp_example(compiler, folder, device, simulator=None):
    """Builds the contract's C++ kernel, and returns the checks that it passes."""
    source, library, scope = folder / "swiglu.cu", folder / "swiglu.so", {}
    source.write_text(contract_block("cpp", "swiglu"))
    subprocess.run([*compiler, "-shared", source, "-o", library], check=True)
    exec(contract_block("python", "native_swiglu"), scope)
    entries = {"device_type": device, "dtypes": [torch.float32], "requires": {"contiguous": True, "non_empty": True}}
    opdock.register_kernel("llm.swiglu", scope["native_swiglu"](library, simulator), name="native", **entries)
    return {result.check for result in opdock.testing.check_op("llm.swiglu") if result.outcome == "passed"}
