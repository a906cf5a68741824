"""The simt kernels assert nothing on MUSA, so core's check runs before them."""

import pytest

import opdock
from opdock import streams
from support.bad_indices import CASES


@pytest.mark.parametrize("name", CASES)
def test_a_bad_index_raises_at_the_next_opportunity(name):
    case = CASES[name]
    with opdock.use("musa/triton"):
        case.call(*case.arguments("musa", bad=False))
        streams.current("musa").synchronize()
        with pytest.raises(IndexError, match=case.names):
            case.call(*case.arguments("musa", bad=True))
            streams.current("musa").synchronize()
