"""The fused loops, and the choice between their three implementations.

`cpu` (Numba) and `cuda` (Triton) take the common cases. `portable` takes the rest with torch operations on
cache-sized blocks. The first two are imported on first use, since each takes longer to import than densecl.
"""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor

from . import portable
from .contract import Backend, QuadraticKernel, Term
from .memory import Recycler, empty_like, is_dense, zeros_like

__all__ = ["Backend", "QuadraticKernel", "Recycler", "Term", "backend", "empty_like", "is_dense", "zeros_like"]

CUDA_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def backend(tensors: Sequence[Tensor]) -> Backend:
    """The fastest implementation that can read `tensors` through their addresses."""
    if all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors):
        if all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors):
            return _load("cpu")
        if all(tensor.is_cuda and tensor.dtype in CUDA_DTYPES for tensor in tensors) and _has_triton():
            return _load("cuda")
    return cast(Backend, portable)


@cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@cache
def _has_triton() -> bool:
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception:  # it is not installed, or has no C compiler to build its launcher with
        return False
    return torch.cuda.get_device_capability() >= (8, 0)
