"""The comparison on which every check of values rests."""

import pytest
import torch

from opdock.plugin import Tolerance
from opdock.runtime.verify.accuracy import mismatch

NAN, INF, UNIT = torch.nan, torch.inf, 2**-10  # fp16's eps


@pytest.mark.parametrize(
    ("found", "exact", "agrees"),
    [
        ([1 + 4 * UNIT], [1], True),  # 2 units of the magnitude, and 2 of the root mean square
        ([1 + 5 * UNIT], [1], False),
        ([2 * UNIT, 2], [0, 2], True),
        ([3 * UNIT, 2], [0, 2], False),
        ([NAN, INF, -INF], [NAN, INF, -INF], True),
        ([NAN], [1], False),
        ([1], [NAN], False),
        ([INF], [1], False),
        ([-INF], [INF], False),
        ([1], [INF], False),
        ([INF, 2], [INF, 1], False),
        ([1], [1, 1], False),
        ([], [], True),
    ],
)
def test_floats(found, exact, agrees):
    found, exact = torch.tensor(found, dtype=torch.float16), torch.tensor(exact, dtype=torch.float64)
    assert (mismatch(found, exact, torch.float16, Tolerance(half=2)) is None) == agrees


@pytest.mark.parametrize(("data", "agrees"), [(torch.float16, True), (torch.float32, False), (torch.int32, False)])
def test_an_fp32_result_is_as_precise_as_the_data(data, agrees):
    assert (mismatch(torch.tensor(1 + UNIT), torch.tensor(1.0).double(), data, Tolerance()) is None) == agrees


def test_integers_must_be_equal():
    found, exact = torch.tensor([[3, 2**40]]), torch.tensor([[3, 2**40 + 1]])
    assert mismatch(exact, exact, torch.float16, Tolerance()) is None
    assert f"[0, 1] is {2**40}; expected {2**40 + 1}" in mismatch(found, exact, torch.float16, Tolerance())
