"""What the author of a plugin, a kernel or an op imports. docs/plugins.md is the contract."""

from opdock.runtime.call import Call, IndexRule, RowAccess, TensorMeta, like
from opdock.runtime.errors import CompileError, PluginError
from opdock.runtime.hookspecs import hookimpl
from opdock.runtime.host_streams import HostStreams
from opdock.runtime.kernel import Chip, Kernel, Refusal
from opdock.runtime.manifest import API_VERSION
from opdock.runtime.spec import Tolerance
from opdock.runtime.streams import Streams

__all__ = [
    "API_VERSION",
    "Call",
    "Chip",
    "CompileError",
    "HostStreams",
    "IndexRule",
    "Kernel",
    "PluginError",
    "Refusal",
    "RowAccess",
    "Streams",
    "TensorMeta",
    "Tolerance",
    "hookimpl",
    "like",
]
