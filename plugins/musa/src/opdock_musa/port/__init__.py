"""Ports CUDA C++ extension sources to MUSA. docs/plugins/porting.md is the manual."""

from opdock_musa.port.options import PortError, PortWarning
from opdock_musa.port.text import Ported, port_source
from opdock_musa.port.tree import Report, port_tree

__all__ = ["PortError", "PortWarning", "Ported", "Report", "port_source", "port_tree"]
