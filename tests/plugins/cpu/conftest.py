import pytest

import opdock


@pytest.fixture(autouse=True)
def _on_the_kernels():
    opdock.set_default("cpu", strict=True)
