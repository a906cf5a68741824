"""The rules for floating-point arguments that all ops share."""

import torch
from torch import Tensor

from opdock.plugin import Call

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half types are computed in fp32, and fp64 stays fp64."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor.dtype))


def check_floating(call: Call, *names: str) -> None:
    for name in names:
        if call[name] is not None and call[name].dtype not in FLOATS:
            raise call.error(name, f"has dtype {call[name].dtype}", "float16, bfloat16, float32 or float64", TypeError)


def check_same_dtype(call: Call, name: str, model: str) -> None:
    if call[name].dtype != call[model].dtype:
        raise call.error(name, f"has dtype {call[name].dtype}", f"{call[model].dtype}, as `{model}` has", TypeError)


def check_alike(call: Call, name: str, model: str) -> None:
    """The same dtype and shape, with no broadcasting."""
    check_same_dtype(call, name, model)
    if call[name].shape != call[model].shape:
        raise call.error(name, f"has shape {list(call[name].shape)}", f"{list(call[model].shape)}, as `{model}` has")
