"""The unit in which a kernel passes its self-test or is disabled."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from opdock.runtime.plugins.kernel import Chip
from opdock.runtime.plugins.manifest import ManifestEntry
from opdock.runtime.schema.call import Call, dtype_name
from opdock.runtime.schema.dtypes import dtypes_in
from opdock.runtime.schema.signature import REQUIRED, TENSORS, Parameter

Settings = frozenset[tuple[str, Hashable]]


class Variant(NamedTuple):
    """Each kind of chip and each dtype is other code, and so is training."""

    op: str
    kernel: str
    device_type: str
    chip: str
    dtype: torch.dtype
    training: bool
    settings: Settings = frozenset()  # a pass holds only for these; a failure holds for all, and so names none

    @classmethod
    def of(cls, call: Call, entry: ManifestEntry, chip: Chip) -> Variant:
        return cls(call.op, entry.name, call.device.type, repr(chip), call.dtype, bool(call.needs_grad))

    def __str__(self) -> str:
        return dtype_name(self.dtype) + " training" * self.training


def setting(parameter: Parameter, value: Any) -> Hashable:
    """What a kernel may branch on. It is None at the default, and all other values of a number count as one."""
    if parameter.kind is TENSORS and value is not None:
        return ("empty", "one", "several")[min(len(value), 2)]
    if parameter.is_tensor:
        return True if parameter.optional and value is not None else None
    default = parameter.default
    if value == (tuple(default) if isinstance(default, list) else default):
        return None
    if value is None or isinstance(value, bool | str | torch.dtype):
        return repr(value)
    return None if default is REQUIRED else True


def settings_of(parameters: Iterable[Parameter], metas: Iterable[Any], typed: Container[str] = ()) -> Settings:
    """Options away from their defaults, optional tensors that are present, and the dtypes of the `typed` arguments."""
    pairs = list(zip(parameters, metas, strict=True))
    dtypes = [(p.name, dtype) for p, value in pairs if p.name in typed for _, dtype in dtypes_in(p.name, value)]
    return frozenset((p.name, found) for p, value in pairs if (found := setting(p, value)) is not None).union(dtypes)
