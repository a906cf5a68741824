"""What the author of a plugin, a kernel or an op imports. docs/plugins/ has the contract."""

from opdock.runtime.base.errors import CompileError, PluginError
from opdock.runtime.chunked_head import ChunkedHead
from opdock.runtime.devices.host_streams import HostStreams
from opdock.runtime.devices.streams import DeviceModuleStreams, Streams
from opdock.runtime.plugins.hookspecs import hookimpl
from opdock.runtime.plugins.kernel import Chip, Kernel, Refusal
from opdock.runtime.plugins.manifest import API_VERSION
from opdock.runtime.schema.call import Call, IndexRule, RowAccess, TensorMeta, like
from opdock.runtime.schema.seeds import uniform
from opdock.runtime.schema.spec import Sharding, Tolerance

__all__ = [
    "API_VERSION",
    "Call",
    "Chip",
    "ChunkedHead",
    "CompileError",
    "DeviceModuleStreams",
    "HostStreams",
    "IndexRule",
    "Kernel",
    "PluginError",
    "Refusal",
    "RowAccess",
    "Sharding",
    "Streams",
    "TensorMeta",
    "Tolerance",
    "hookimpl",
    "like",
    "uniform",
]
