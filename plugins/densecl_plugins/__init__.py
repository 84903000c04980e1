"""The built-in plugins. They use only what `densecl` and `densecl.extend` export."""

from .background import old_scores
from .regularizers.examples import Example
from .regularizers.memory import Memory
from .regularizers.path import Path
from .regularizers.vectors import inner_products

__all__ = ["Example", "Memory", "Path", "inner_products", "old_scores"]
