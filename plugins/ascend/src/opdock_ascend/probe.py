"""What this machine lacks, of torch_npu, CANN, a device and Triton-Ascend."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Mapping

import torch

from opdock.plugin import Kernel, Refusal
from opdock_ascend import chips, simulation

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def why_unavailable() -> str | None:
    if "torch_npu" not in sys.modules:
        if importlib.util.find_spec("torch_npu") is None:
            return f"torch_npu is not installed; install the release for torch {torch.__version__}, and CANN"
        if hasattr(torch, "npu"):
            return "the npu devices of this process are not torch_npu's"
        if reason := _import_torch_npu():
            return reason
    npu = torch.npu  # type: ignore[attr-defined]
    if npu.device_count() == 0:  # neither this nor the name initialises a device
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        return "no NPU is visible" + f"; ASCEND_RT_VISIBLE_DEVICES is {visible!r}" * (visible is not None)
    if chips.family(name := npu.get_device_name(0)) is None:
        return f"the chip is {name!r}; expected one of the 910B, A3 or 950 families"
    return None


def _import_torch_npu() -> str | None:
    autoload = os.environ.get(_AUTOLOAD)
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        cause = error
        while not (library := re.search(r"(lib[\w.+-]+): cannot open shared object", str(cause))):
            if not isinstance(earlier := cause.__cause__ or cause.__context__, Exception):
                return f"torch_npu is installed, but importing it raises {type(error).__name__}: {error}"
            cause = earlier
        return (
            f"torch_npu is installed, but CANN or its driver is not: {library[1]} is missing. Install them and source "
            f"CANN's set_env.sh. Until then `import torch` fails, unless {_AUTOLOAD}=0 is set"
        )
    finally:  # a failed import leaves it at 0, for child processes too
        os.environ.pop(_AUTOLOAD, None)
        os.environ.update({} if autoload is None else {_AUTOLOAD: autoload})
    return None


def triton_kernels() -> Mapping[str, Kernel] | Refusal:
    """The other kernels serve without these. In the simulator any Triton will do, as only its interpreter runs."""
    if simulation.is_prepared():
        missing = [name for name in ("triton", "numpy") if importlib.util.find_spec(name) is None]
        return Refusal(f"Triton's interpreter needs {' and '.join(missing)}") if missing else _load_triton_kernels()
    try:
        importlib.metadata.version("triton-ascend")
    except importlib.metadata.PackageNotFoundError:
        return Refusal("triton-ascend is not installed")
    try:
        from opdock_ascend.kernels.device import toolchain

        reason = toolchain.why_it_cannot_build()
        return Refusal(reason) if reason else _load_triton_kernels()
    except Exception as error:
        return Refusal(f"triton-ascend is installed, but loading it raises {type(error).__name__}: {error}")


def _load_triton_kernels() -> Mapping[str, Kernel]:
    from opdock_ascend.kernels import kernels

    return kernels()
