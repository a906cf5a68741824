"""What a model's output holds in place of logits that were never computed.

None would not do: transformers leaves it out of a tuple, so `output[1]` would silently be the next field.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from opdock.runtime import torch_private

_MESSAGE = (
    "this call has no logits: opdock's fused loss never computes them. "
    "To get them, call opdock.integrations.transformers.patch(model, fused_loss=False), or pass no labels"
)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_OTHER_USES = "getitem setitem len bool int float neg abs eq ne lt le gt ge array"


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(_MESSAGE)


class DroppedLogits:
    """It can be passed on, copied and pickled, as wrappers do with a whole output. Any use of its value raises."""

    __torch_function__ = classmethod(_refuse)

    def __init__(self, replicas: object = None) -> None:
        """DataParallel gathers an unknown type by calling it on a lazy zip of the replicas' values."""

    def __iter__(self) -> Iterator[Any]:
        yield _refuse()  # at the first item, so that such a zip can be made

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no `{name}`, as {_MESSAGE}")  # wrappers probe an output's fields with hasattr

    def __repr__(self) -> str:
        return "<logits dropped by opdock's fused loss>"


for _name in (*_OTHER_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())):
    setattr(DroppedLogits, f"__{_name}__", _refuse)

DROPPED = DroppedLogits()
torch_private.register_pytree(DroppedLogits, "opdock.DroppedLogits", (), lambda _: ([], None), lambda *_: DROPPED)
