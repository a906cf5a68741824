"""What `op = "simt"` declares. It is read from simt's table, as importing that package would import Triton."""

import functools
import pkgutil
import sys
from collections.abc import Mapping, Sequence

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SIMT = "simt"
FLOATS, INTEGERS = ("float32", "float16", "bfloat16"), ("int32", "int64", "int16")  # the kernels compute in fp32


@functools.cache
def simt_ops() -> Mapping[str, Sequence[str]]:
    """For each op, the names of its kernel's module and functions."""
    return tomllib.loads((pkgutil.get_data("opdock", "simt/ops.toml") or b"").decode())
