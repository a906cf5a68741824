"""The built-in ops, by family. An op's registry name is `family.name`."""

from opdock.ops import llm

__all__ = ["llm"]
