"""opdock's plugin for Huawei Ascend: Triton-Ascend kernels, torch_npu's fused ops, and its streams."""

from typing import Any

from opdock.plugin import Kernel, hookimpl


@hookimpl
def opdock_simulate(simulator: Any) -> None:
    simulator.configure(
        missing_ops=["segment_reduce", "index_reduce", "scatter_reduce", "cummax", "_grouped_mm", "histc"],
        host_queue=True,
        default_stream_is_null=False,
    )


@hookimpl
def opdock_probe() -> str | None:
    return "torch_npu is not installed"


@hookimpl
def opdock_kernels() -> dict[str, dict[str, Kernel]]:
    import importlib.util

    if importlib.util.find_spec("opdock_ascend.kernels") is None:
        return {}
    from opdock_ascend.kernels import kernels

    return {"triton": kernels()}
