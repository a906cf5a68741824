"""What a compiled or exported model returns in place of the logits that its fused loss left out.

None would not do: transformers leaves it out of a tuple, so `output[1]` would silently be the next field. Exported
programs name this class, so `import opdock` registers it, and it imports nothing of transformers.
"""

from typing import Any, NoReturn

from opdock.runtime.base import torch_private

_OPERATORS = "add sub mul truediv floordiv mod pow matmul"
_OTHER_USES = "getitem setitem len bool int float neg abs eq ne lt le gt ge array"


def cannot_compute(when: str) -> str:
    return (
        f"this call's logits cannot be computed {when}: opdock's fused loss left them out. "
        "To keep them, call opdock.integrations.transformers.patch(model, fused_loss=False), or pass no labels"
    )


_MESSAGE = cannot_compute("under torch.compile or torch.export")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(_MESSAGE)


class DroppedLogits:
    """Every use of it as a tensor is an error."""

    __torch_function__ = classmethod(_refuse)

    def __init__(self, gathered: object = None) -> None:
        """DataParallel gathers an unknown type by calling it on a lazy zip of the replicas' values."""

    def __iter__(self) -> Any:
        return iter(_refuse, None)  # it raises at the first item, so that such a zip can be made

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no `{name}`: {_MESSAGE}")  # wrappers probe an output's fields with hasattr

    def __repr__(self) -> str:
        return "<logits dropped by opdock's fused loss>"


for _name in (*_OTHER_USES.split(), *_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
    setattr(DroppedLogits, f"__{_name}__", _refuse)

DROPPED = DroppedLogits()
torch_private.register_pytree(DroppedLogits, "opdock.DroppedLogits", (), lambda _: ([], None), lambda *_: DROPPED)
