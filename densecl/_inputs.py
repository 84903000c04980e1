"""The arguments of one call to the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ._compat import tree_leaves, tree_map_only

Rows = slice | list[int] | Tensor


@dataclass(frozen=True)
class Inputs:
    """The positional and keyword arguments of a forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, sorted(self.kwargs.items())))

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the images: the first of the tensors with the most dimensions."""
        return tuple(max(self.tensors, key=Tensor.dim).shape) if self.tensors else ()

    @property
    def count(self) -> int:
        return self.shape[0] if self.shape else 0

    def map(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        return Inputs(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def rows(self, rows: Rows) -> Inputs:
        """The same call on some of the images."""
        return Inputs(*take_rows((self.args, self.kwargs), rows, self.count))


def take_rows(tree: Any, rows: Rows, count: int) -> Any:
    """Index every tensor in `tree` that has a row for each of `count` images."""
    return tree_map_only(Tensor, lambda tensor: tensor[rows] if tensor.shape[:1] == (count,) else tensor, tree)


def resized(dense: Tensor, size: tuple[int, ...]) -> Tensor:
    """`dense` (N, C, ...) at `size`, unless it has another number of spatial dimensions."""
    if len(size) not in (2, 3) or dense.ndim != len(size) + 2 or tuple(dense.shape[2:]) == tuple(size):
        return dense
    if not dense.is_floating_point():
        return F.interpolate(dense.float(), size=size, mode="nearest-exact").to(dense.dtype)
    mode = "bilinear" if len(size) == 2 else "trilinear"
    return F.interpolate(dense, size=size, mode=mode, align_corners=False)
