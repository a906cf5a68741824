"""What `op = "simt"` declares. It is read from simt's table, as importing that package would import Triton."""

import functools
from collections.abc import Mapping, Sequence

from opdock.runtime.base.resources import read_toml

SIMT = "simt"
FLOATS, INTEGERS = ("float32", "float16", "bfloat16"), ("int32", "int64", "int16")  # the kernels compute in fp32


@functools.cache
def simt_ops() -> Mapping[str, Sequence[str]]:
    """For each op, the names of its kernel's module and functions."""
    return read_toml("simt/ops.toml")
