"""Matrix products for Hopper, in Gluon: warp-specialised, with operands moved by the copy engine (TMA).

Gluon is experimental. Where this package does not import, compile or pass its check, the portable kernels serve.
"""

from opdock_cuda.hopper import gated_mlp
from opdock_cuda.hopper.grouped import HopperProducts, refusal
from opdock_cuda.hopper.head import HeadProducts

__all__ = ["HeadProducts", "HopperProducts", "gated_mlp", "refusal"]
