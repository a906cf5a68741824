"""Random ops: the seed that core draws for one, and the numbers that its function and kernels make from that.

The draw is an aten op outside the op itself. So generators, checkpointing, CUDA graphs and compilers treat it as they
treat dropout, and the op stays a pure function of its arguments.
"""

from typing import Any

import torch
from torch import Tensor

from opdock.runtime.schema.call import argument_error

LIMIT = 2**62  # of a drawn seed; compiled code computes the width of the range in int64

_WORD = 2**32 - 1
_ROUNDS = 10
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SCALE = 4.6566127342e-10  # the largest fp32 number whose product with 2**31 is below 1


def draw(*args: Any) -> Tensor | None:
    """A seed on the device of an op's unchecked arguments. Without a tensor among them, the op's checks will raise."""
    for value in args:
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(item, Tensor):
                return torch.randint(LIMIT, (), dtype=torch.int64, device=item.device)
    return None


def uniform(seed: Tensor | None, positions: Tensor) -> Tensor:
    """An fp32 number in [0, 1) for each of `positions`, which depends only on that position and on `seed`.

    It is Philox4x32-10, and has the same bits on every device as Triton's `tl.rand(tl.load(seed), positions)`.

    Args:
        seed: the op's seed, an int64 tensor with no dimensions.
        positions: int32 or int64, not negative, in any shape.
    """
    if not isinstance(seed, Tensor) or seed.dtype != torch.int64 or seed.ndim:
        raise argument_error("uniform", "seed", _found(seed), "an int64 tensor with no dimensions", TypeError)
    if not isinstance(positions, Tensor) or positions.dtype not in (torch.int32, torch.int64):
        raise argument_error("uniform", "positions", _found(positions), "an int32 or int64 tensor", TypeError)
    # Few devices have unsigned arithmetic, so each 32-bit word lies in an int64.
    (key0, key1), (word0, word1) = _words(seed), _words(positions.long())
    word2 = word3 = torch.zeros_like(word0)
    for _ in range(_ROUNDS):
        (low0, high0), (low2, high2) = _product(word0, _MULTIPLIERS[0]), _product(word2, _MULTIPLIERS[1])
        word0, word1, word2, word3 = high2 ^ word1 ^ key0, low2, high0 ^ word3 ^ key1, low0
        key0, key1 = (key0 + _KEY_STEPS[0]) & _WORD, (key1 + _KEY_STEPS[1]) & _WORD
    return torch.minimum(word0, _WORD - word0).float() * _SCALE


def _words(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _WORD, (value >> 32) & _WORD


def _product(word: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """Its low and high words. Taking 2**32 off the multiplier keeps the product within int64."""
    product = word * (multiplier - 2**32)
    return product & _WORD, (product >> 32) + word


def _found(value: Any) -> str:
    return f"is {value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
