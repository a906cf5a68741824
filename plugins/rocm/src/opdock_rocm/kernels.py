"""`simt`, with the expert products' tiles fitted to RDNA's registers."""

from typing import Any

from opdock import simt
from opdock.plugin import Kernel

_GATE_GRADIENT_COLUMNS = 32  # with twice as many, the compiler spills its 256 registers


class _RdnaProducts(simt.Products):
    def row_tile(self, product: simt.RowProduct) -> Any:
        tile = super().row_tile(product)
        return tile._replace(columns=_GATE_GRADIENT_COLUMNS) if product.finish == "gate_gradient" else tile


def kernels(launch: type[simt.Launch] = simt.Launch) -> dict[str, Kernel]:
    return simt.kernels(launch, lambda chip: _RdnaProducts if chip["warp_size"] == 32 else simt.Products)
