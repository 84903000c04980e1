"""Large CPU buffers without the page faults that dominate the cost of torch's own.

NumPy asks the kernel for huge pages, so its memory is quicker to touch first and to stream through.
"""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from densecl._common.tensors import sum_dtype

LINE = 64
HUGE = 4 * 2**20  # NumPy's threshold


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in whatever order."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def empty_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not like.is_cpu or like.nbytes < HUGE:
        return torch.empty_like(like, dtype=dtype)
    plan = torch.empty_like(like, dtype=dtype, device="meta")
    return torch.from_numpy(_aligned(plan.nbytes)).view(plan.dtype).as_strided(plan.shape, plan.stride()).data


def zeros_like(like: Tensor) -> Tensor:
    """Zeros to sum into: laid out like `like`, and at least float32."""
    return empty_like(like, sum_dtype(like.dtype)).zero_()


class Recycler:
    """Hands out gradient buffers, and uses their memory again once nothing refers to them."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._loan: weakref.ref[NDArray[np.uint8]] | None = None

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def empty_like(self, likes: Sequence[Tensor]) -> list[Tensor]:
        """For dense float32 CPU tensors. Accelerators have an allocator that does this already."""
        sizes = [-(-like.nbytes // LINE) * LINE for like in likes]
        if sum(sizes) > self.nbytes or (self._loan and self._loan() is not None):
            self._memory = _aligned(sum(sizes))
        loan = self._memory[:]  # a new array, which lives for as long as any tensor made from it
        self._loan = weakref.ref(loan)
        flat = torch.from_numpy(loan).view(torch.float32)
        starts = itertools.accumulate(sizes, initial=0)
        return [
            flat.as_strided(like.shape, like.stride(), start // 4).data  # .data: no view, its own version
            for like, start in zip(likes, starts, strict=False)
        ]


def _aligned(nbytes: int) -> NDArray[np.uint8]:
    memory = np.empty(nbytes + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + nbytes]
