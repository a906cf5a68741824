"""The rules for integer arguments that all ops share."""

import torch
from torch import Tensor

from opdock.plugin import Call, IndexRule
from opdock.runtime.base import torch_private

INTEGERS = (torch.int16, torch.int32, torch.int64)
INT32_MAX = 2**31 - 1
_EXACT_IN_FP32 = 2**24
_OUT_OF_TREE = torch.device("privateuseone")  # its `type` becomes the name that a vendor's extension registers


def check_integer(call: Call, *names: str) -> None:
    for name in names:
        if call[name].dtype not in INTEGERS:
            raise call.error(name, f"has dtype {call[name].dtype}", "int16, int32 or int64", TypeError)


def check_shape(call: Call, name: str, *sizes: int | str) -> None:
    """A string stands for any size, and names it in the error. An argument that is None passes."""
    if call[name] is None:
        return
    shape = call[name].shape
    if len(shape) != len(sizes) or any(not isinstance(s, str) and n != s for n, s in zip(shape, sizes, strict=True)):
        raise call.error(name, f"has shape {list(shape)}", f"[{', '.join(map(str, sizes))}]")


def check_at_least(call: Call, name: str, least: int) -> None:
    if call[name] < least:
        raise call.error(name, f"is {call[name]}", f"{least} or more")


def check_countable(call: Call, name: str) -> None:
    """Positions in this tensor must fit int32. A symbolic size is checked when the graph runs."""
    count = call[name].numel
    if isinstance(count, int) and count > INT32_MAX:
        raise call.error(name, f"has {count} elements", f"at most {INT32_MAX}, as positions are int32")


def check_bins(call: Call, name: str) -> None:
    check_integer(call, name)
    check_shape(call, name, "experts")
    if call[name].shape[0] == 0:
        raise call.error(name, "is empty", "an end offset for each of 1 or more experts")


def sort_ids(ids: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """A stable sort of 1-D ids from 0 to `most`. Others come before or after those, in some order.

    A vendor's back end may sort only floats on its vector units, so it gets fp32 keys where they are exact.
    """
    if ids.device.type == _OUT_OF_TREE.type and _is_exact_in_fp32(most):
        order = ids.float().sort(stable=True).indices
        return ids.index_select(0, order), order
    values, order = ids.sort(stable=True)
    return values, order


def _is_exact_in_fp32(most: int) -> bool:
    """A symbolic size counts as too large: a guard on it would narrow the sizes that an exported program takes."""
    if not torch_private.tracing():
        return most < _EXACT_IN_FP32
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it is slow to import

    return statically_known_true(most < _EXACT_IN_FP32)


def starts_of(bins: Tensor) -> Tensor:
    return torch.cat([bins.new_zeros(1), bins[:-1]])


def owners_of(bins: Tensor, count: int) -> Tensor:
    """The bin of each of `count` positions, or the number of bins for one past them all.

    A vendor's back end may search only on a slow scalar unit, so there the ends are marked and the marks added up.
    """
    if bins.device.type == _OUT_OF_TREE.type:
        ends, marks = bins.long().clamp(0, count), bins.new_zeros(count + 1, dtype=torch.int32)
        return marks.index_add(0, ends, marks.new_ones(ends.shape))[:count].cumsum(0, dtype=torch.int32).long()
    return torch.searchsorted(bins.long().contiguous(), torch.arange(count, device=bins.device), right=True)


def _in_order(bins: Tensor, total: int) -> Tensor:
    return (bins >= starts_of(bins)) & (bins.long() <= total)


def are_end_offsets(bins: Tensor, total: int) -> Tensor:
    """The answer stays on the device."""
    return _in_order(bins, total).all()


def below(name: str, ids: Tensor, limit: int) -> IndexRule:
    return IndexRule(name, ids, (ids >= 0) & (ids.long() < limit), f"ids from 0 to {limit - 1}")


def end_offsets(name: str, bins: Tensor, total: int) -> IndexRule:
    return IndexRule(name, bins, _in_order(bins, total), f"end offsets that never decrease, from 0 to {total}")
