"""An op's sample inputs: drawn on the CPU from a private generator, and copied to a device with their layouts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base.errors import unknown_name
from opdock.runtime.schema import nested, seeds
from opdock.runtime.schema.call import span
from opdock.runtime.schema.dtypes import DtypeTable
from opdock.runtime.schema.signature import REQUIRED
from opdock.runtime.schema.spec import OpSpec

Arguments = tuple[Any, ...]  # all of an op's parameters, in order
_MARGIN = 512  # bytes; it keeps any alignment


def maker(dtype: torch.dtype, seed: int = 0, *, positive: bool = False) -> Callable[..., Tensor]:
    """The `make` that sample functions get. Floats are standard normal, or with `positive` uniform from 0.5 to 1.5."""
    generator = torch.Generator().manual_seed(seed)

    def make(*shape: int, dtype: torch.dtype = dtype, high: int = 2) -> Tensor:
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.randint(high, shape, generator=generator, dtype=dtype, device="cpu")
        options: dict[str, Any] = {"generator": generator, "dtype": dtype if dtype.is_complex else torch.float32}
        values = (torch.rand if positive else torch.randn)(shape, device="cpu", **options)
        return (values + 0.5 if positive else values).to(dtype)

    return make


def draw(spec: OpSpec, make: Callable[..., Tensor]) -> Iterator[tuple[str, Arguments]]:
    for label, keywords in spec.samples(make) if spec.samples else ():
        yield label, retyped(spec, in_order(spec, keywords, make), spec.argument_dtypes)


def in_order(spec: OpSpec, keywords: Mapping[str, Any], make: Callable[..., Tensor] | None = None) -> Arguments:
    for name in keywords.keys() - set(spec.names):
        raise TypeError(f"{spec.name}: a sample has an {unknown_name('argument', name, spec.names)}")
    for parameter in spec.parameters:
        if parameter.default is REQUIRED and parameter.name not in keywords:
            raise TypeError(f"{spec.name}: a sample lacks `{parameter.name}`")
    values = [keywords.get(parameter.name, parameter.default) for parameter in spec.parameters]
    return seeded(spec, spec.clean(nested.mapped(Tensor, Tensor.detach, values)), make or maker(torch.int64))


def seeded(spec: OpSpec, args: Arguments, make: Callable[..., Tensor]) -> Arguments:
    """With a seed if they need one, so that a kernel and the reference draw the same numbers."""
    if not spec.lacks_seed(args):
        return args
    seed = make(dtype=torch.int64, high=seeds.LIMIT)
    return tuple(seed if name == spec.seed else value for name, value in zip(spec.names, args, strict=True))


def retyped(spec: OpSpec, args: Arguments, table: DtypeTable) -> Arguments:
    """Each argument that the table does not allow is cast to the first dtype there of its own sort, if there is one."""

    def allowed(name: str, dtype: torch.dtype) -> torch.dtype:
        alike = [other for other in table.get(name, ()) if _sort_of(other) == _sort_of(dtype)]
        return alike[0] if alike and dtype not in alike else dtype

    def cast(name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return allowed(name, value)
        return nested.each(Tensor, lambda tensor: _cast(tensor, allowed(name, tensor.dtype)), value)

    return tuple(map(cast, spec.names, args))


def _sort_of(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With the same strides."""
    if tensor.dtype == dtype or not tensor.numel():
        return tensor.to(dtype)
    memory = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
    return memory.to(dtype).as_strided(tensor.shape, tensor.stride())


def elements(spec: OpSpec, args: Sequence[Any]) -> list[int]:
    """Of each tensor but the seed, which an empty sample has too."""
    data = [value for name, value in zip(spec.names, args, strict=True) if name != spec.seed]
    return [tensor.numel() for tensor in nested.only(Tensor, data)]


class Placed:
    """Values whose tensors are on `device`. Each keeps its strides and its overlaps, between two margins of NaN."""

    def __init__(self, values: Sequence[Any], device: torch.device) -> None:
        self._device = device
        self._copies: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self.values = nested.mapped(Tensor, self._place, values)

    @property
    def buffers(self) -> list[Tensor]:
        return [copy for _, copy in self._copies.values()]

    def changed(self) -> list[int]:
        """The positions of the values whose memory, margins included, is no longer what was put there."""
        spoilt = [copy for original, copy in self._copies.values() if not same_bits(original, copy)]
        return [
            position
            for position, value in enumerate(self.values)
            if any(
                t.untyped_storage() is copy.untyped_storage() for t in nested.only(Tensor, [value]) for copy in spoilt
            )
        ]

    def _place(self, tensor: Tensor) -> Tensor:
        storage, margin = tensor.untyped_storage(), _MARGIN // tensor.element_size()
        key = storage.data_ptr(), tensor.dtype
        if key not in self._copies:
            count = storage.nbytes() // tensor.element_size()
            padded = tensor.new_full((count + 2 * margin,), torch.nan if tensor.is_floating_point() else 1)
            padded[margin : margin + count] = tensor.as_strided((count,), (1,), 0)
            self._copies[key] = padded, padded.to(self._device, copy=True)
        return self._copies[key][1].as_strided(tensor.shape, tensor.stride(), margin + tensor.storage_offset()).detach()


def bits(tensor: Tensor) -> Tensor:
    """The bytes of each element, on the CPU, along a new last dimension."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().cpu().reshape(-1))
    return flat.view(torch.uint8).view(*tensor.shape, tensor.element_size())


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bits(first), bits(second))
