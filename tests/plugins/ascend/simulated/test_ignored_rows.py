"""The Ascend kernels of the fused heads leave ignored rows out too."""

import pytest

from ops.test_ignored_rows import (  # noqa: F401
    any_size,
    flops,
    test_only_the_kept_rows_and_one_more_are_multiplied,
    test_the_options,
)
from plugins.ascend.simulated.test_hard_cases import backend  # noqa: F401

pytestmark = pytest.mark.thorough(only="test_the_options|none-")
