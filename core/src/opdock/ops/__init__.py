"""The built-in ops, by family. An op's registry name is `family.name`."""

import gc

# Registering makes enough objects, none of them garbage, to set off a full collection that costs as much again.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from opdock.ops import graph, llm, moe
finally:
    if _was_collecting:
        gc.enable()

__all__ = ["graph", "llm", "moe"]
