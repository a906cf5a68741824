"""The built-in ops, by family. An op's registry name is `family.name`."""

import gc
import sys

# Registering makes enough objects, none of them garbage, to set off a full collection that costs as much again.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from opdock.ops import graph, llm, moe
finally:
    if _was_collecting:
        gc.enable()

__all__ = ["graph", "llm", "moe"]

# A pickle names an op or a class by its module. New ones hold the family's, and those of release 0.1 hold these.
_IN_PICKLES = {
    llm: "distance entropy linear_entropy lookup norm rotary rotary_variants",
    moe: "counting expert_layer grouped permute routing sorting spreading",
    graph: "aggregate buckets edgewise softmax",
}
for _family, _modules in _IN_PICKLES.items():
    sys.modules.update({f"{_family.__name__}.{module}": _family for module in _modules.split()})
    for _name in _family.__all__:
        getattr(_family, _name).__module__ = _family.__name__
