"""What this machine lacks, of torch-tpu, a known chip and JAX. It imports neither, and starts no device."""

import importlib.metadata
import importlib.util
import sys

import torch
from packaging.version import Version

CHIPS = {"TPU v5e": "v5e", "TPU v5p": "v5p", "TPU v6e": "v6e", "TPU v7": "7x"}  # by torch-tpu's names
_OLDEST_JAX = "0.10.2"


def why_unavailable() -> str | None:
    if reason := _why_python_is_too_old():
        return reason
    if "torch_tpu" not in sys.modules:
        if importlib.util.find_spec("torch_tpu") is None:
            return "torch-tpu is not installed"
        return "torch-tpu is installed, but torch has not loaded it; unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    if torch._C._get_privateuse1_backend_name() != "tpu":  # torch.tpu is there on any machine
        return "torch-tpu found no TPU"
    if (name := device_name()) not in CHIPS:
        return f"the chip is {name!r}; expected one of {', '.join(CHIPS)}"
    return why_no_jax()


def device_name() -> str:
    return str(torch.tpu.get_device_name())  # type: ignore[attr-defined]  # it reads the PCI bus's ids


def why_no_jax() -> str | None:
    if reason := _why_python_is_too_old():
        return reason
    try:
        version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        return f"JAX is not installed; install jax {_OLDEST_JAX} or later"
    return f"JAX is {version}; expected {_OLDEST_JAX} or later" if Version(version) < Version(_OLDEST_JAX) else None


def _why_python_is_too_old() -> str | None:
    major, minor = sys.version_info[:2]
    return f"torch-tpu and JAX need Python 3.11, and this is {major}.{minor}" if (major, minor) < (3, 11) else None
