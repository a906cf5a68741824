"""What the author of a plugin, a kernel or an op imports. docs/plugins/ has the contract."""

from typing import TYPE_CHECKING, Any

from opdock.runtime.base.errors import CompileError, PluginError
from opdock.runtime.chunked_head import ChunkedHead
from opdock.runtime.devices.host_streams import HostStreams
from opdock.runtime.devices.streams import DeviceModuleStreams, Streams
from opdock.runtime.kept_rows import KeptRows
from opdock.runtime.plugins.kernel import Chip, Kernel, Refusal
from opdock.runtime.plugins.manifest import API_VERSION
from opdock.runtime.schema.call import Call, IndexRule, RowAccess, TensorMeta, like
from opdock.runtime.schema.seeds import uniform
from opdock.runtime.schema.spec import Sharding, Tolerance

if TYPE_CHECKING:
    from opdock.runtime.plugins.hookspecs import hookimpl
else:

    def __getattr__(name: str) -> Any:
        if name != "hookimpl":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from opdock.runtime.plugins.hookspecs import hookimpl  # so that `import opdock` leaves out pluggy

        return hookimpl


__all__ = [
    "API_VERSION",
    "Call",
    "Chip",
    "ChunkedHead",
    "CompileError",
    "DeviceModuleStreams",
    "HostStreams",
    "IndexRule",
    "KeptRows",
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
