"""The kernels named `rms_norm` and `swish_glu`, on those functions of Moore Threads' torch.

The private ops beneath them change between releases, so only the public functions are called. Those give no gradients
outside autograd, and the references' backward serves.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_musa.chips import refuse_bf16, too_old

_NORM_OPS = ("_fused_rmsnorm_forward", "_fused_rms_norm")  # before and after torch gained an op of its own
_FIRST_GLU_ARCH = 22  # torch_musa tests it on no older one


def probed() -> dict[str, Mapping[str, Kernel] | Refusal]:
    has_norm, has_glu = any(map(_has_device_kernel, _NORM_OPS)), hasattr(F, "swish_glu")
    return {
        "rms_norm": norm_kernels(F.rms_norm) if has_norm else Refusal("this torch_musa has no fused rms_norm"),
        "swish_glu": glu_kernels(vars(F)["swish_glu"]) if has_glu else Refusal("this torch has no F.swish_glu"),
    }


def _has_device_kernel(name: str) -> bool:
    """Every torch has F.rms_norm, but without such a kernel it is a chain of other ops."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and bool(packet.default.has_kernel_for_dispatch_key(torch.DispatchKey.PrivateUse1))


def norm_kernels(rms_norm: Callable[..., Tensor]) -> dict[str, Kernel]:
    def forward(
        keeps_rstd: bool, x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
    ) -> tuple[Tensor, Tensor | None]:
        width = x.shape[-1]
        y = rms_norm(x.view(-1, width), (width,), weight, eps).view(x.shape)
        if not keeps_rstd:
            return y, None
        length = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
        return y, length.square_().div_(width).add_(eps).rsqrt_()

    def add_first(
        keeps_rstd: bool, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        total = x + residual
        y, rstd = forward(keeps_rstd, total, weight, eps, offset, casting)
        return y, total, rstd

    return {"llm.rms_norm": Kernel(_plan_norm, forward), "llm.fused_add_rms_norm": Kernel(_plan_norm, add_first)}


def _plan_norm(call: Call, chip: Chip) -> bool | Refusal:
    """Whether backward will need `rstd`."""
    weight = call["weight"]
    if weight is not None and weight.dtype != call["x"].dtype:
        return Refusal(f"muDNN takes a weight only in the data's dtype, and this one is {weight.dtype}")
    if weight is not None and call["offset"] != 0:
        return Refusal("muDNN takes no `offset`")
    return refuse_bf16(call, chip) or call.residuals[0] is not None


def glu_kernels(swish_glu: Callable[[Tensor], Tensor]) -> dict[str, Kernel]:
    def forward(may_be_packed: bool, gate: Tensor, up: Tensor) -> tuple[Tensor]:
        width = gate.shape[-1]
        if may_be_packed and _follows(up, gate, width):
            rows = gate.as_strided((gate.numel() // width, 2 * width), (2 * width, 1))
        else:
            rows = torch.cat([gate, up], -1).reshape(-1, 2 * width)
        return (swish_glu(rows).view(gate.shape),)

    return {"llm.swiglu": Kernel(_plan_glu, forward)}


def _plan_glu(call: Call, chip: Chip) -> bool | Refusal:
    """Whether both inputs have the strides of a contiguous tensor's halves, which is what swish_glu takes."""
    gate, up = call["gate"], call["up"]
    if chip["arch"] < _FIRST_GLU_ARCH:
        return too_old(chip, f"is before {_FIRST_GLU_ARCH}")
    if gate.ndim == 0:
        return Refusal("swish_glu halves the last dimension, and a scalar has none")
    *outer, last = gate.dense().strides
    return bool(gate.strides == up.strides == (*(2 * stride for stride in outer), last))


def _follows(up: Tensor, gate: Tensor, width: int) -> bool:
    memory = gate.untyped_storage()
    starts_next = bool(up.storage_offset() - gate.storage_offset() == width)
    return starts_next and up.untyped_storage() is memory
