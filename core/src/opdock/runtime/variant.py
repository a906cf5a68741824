"""The unit in which a kernel passes its first-use proof or is set aside."""

from __future__ import annotations

from typing import NamedTuple

import torch

from opdock.runtime.call import Call, dtype_name
from opdock.runtime.kernel import Chip
from opdock.runtime.manifest import Claim


class Variant(NamedTuple):
    """Each kind of chip and each dtype is other code, and so is training."""

    op: str
    kernel: str
    device_type: str
    chip: str
    dtype: torch.dtype
    training: bool

    @classmethod
    def of(cls, call: Call, claim: Claim, chip: Chip) -> Variant:
        return cls(call.op, claim.name, call.device.type, repr(chip), call.dtype, bool(call.needs_grad))

    def __str__(self) -> str:
        return dtype_name(self.dtype) + " training" * self.training
