"""Plugins in a package of their own. The entry points in pyproject.toml are all that densecl needs."""

from .bottleneck import Bottleneck
from .normals import Normals
from .sensitivity import Sensitivity

__all__ = ["Bottleneck", "Normals", "Sensitivity"]
