"""The built-in ops, by family. An op's registry name is `family.name`."""

from opdock.ops import graph, llm, moe

__all__ = ["graph", "llm", "moe"]
