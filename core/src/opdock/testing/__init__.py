"""Tools for those who write kernels: the conformance suite and a simulated accelerator. See docs/plugins/testing.md."""

from opdock.testing.checking import check_op
from opdock.testing.simulator.api import Simulator, simulate
from opdock.testing.simulator.backend import SimulatorError

__all__ = ["Simulator", "SimulatorError", "check_op", "simulate"]
