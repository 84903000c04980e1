"""The fused loops for float32 on the CPU, compiled by Numba on first use and cached on disk."""

from .divergence import softmax_divergence
from .quadratic import Quadratic

__all__ = ["Quadratic", "softmax_divergence"]
