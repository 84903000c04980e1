"""The arguments of one call to the model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from densecl._compat import tree_leaves, tree_map_only

Rows = slice | list[int] | Tensor


@dataclass(frozen=True)
class Inputs:
    """The arguments of one forward pass.

    Attributes:
        args: The positional ones.
        kwargs: The keyword ones.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def leaves(self) -> list[Any]:
        return tree_leaves((self.args, sorted(self.kwargs.items())))

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def images(self) -> Tensor:
        """The first of the tensors with the most dimensions."""
        return max(self.tensors, key=Tensor.dim)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the images."""
        return tuple(self.images.shape) if self.tensors else ()

    @property
    def count(self) -> int:
        """The number of images."""
        return self.shape[0] if self.shape else 0

    def map(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        """The same call with `change` applied to each tensor."""
        return Inputs(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def cast(self, dtype: torch.dtype) -> Inputs:
        """The same call with its float tensors in that type."""
        return self.map(lambda each: each.to(dtype) if each.is_floating_point() else each)

    def without(self, parameters: Mapping[str, inspect.Parameter], names: Iterable[str]) -> Inputs:
        """The call with those of these arguments left out that default to None in the model's `parameters`."""
        dropped = {name for name in names if name in parameters and parameters[name].default is None}
        places = {place for place, name in enumerate(parameters) if name in dropped}
        args = tuple(None if place in places else each for place, each in enumerate(self.args))
        return Inputs(args, {name: each for name, each in self.kwargs.items() if name not in dropped})

    def outline(self) -> Inputs:
        """The same call without the images: their tensors keep only a shape and a type."""
        return self.map(
            lambda each: torch.empty_like(each, device="meta") if each.is_floating_point() or each.ndim > 3 else each
        )

    def filled(self, like: Tensor) -> Inputs:
        """An outline with made-up images, on the device and in the float type of the weight `like`."""
        generator = torch.Generator("cpu").manual_seed(0)

        def fill(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor.to(like.device)
            values = torch.rand(tensor.shape, generator=generator, device="cpu")
            return values.to(like) if tensor.is_floating_point() else values.round().to(like.device, tensor.dtype)

        return self.map(fill)

    def rows(self, rows: Rows) -> Inputs:
        """The same call on some of the images."""
        return Inputs(*take_rows((self.args, self.kwargs), rows, self.count))


def take_rows(tree: Any, rows: Rows, count: int) -> Any:
    """Index every tensor in `tree` that has a row for each of `count` images."""
    return tree_map_only(Tensor, lambda tensor: tensor[rows] if tensor.shape[:1] == (count,) else tensor, tree)


def resized(dense: Tensor, size: tuple[int, ...]) -> Tensor:
    """`dense` (N, C, ...) interpolated to `size`, unless it has another number of spatial dimensions."""
    if len(size) not in (1, 2, 3) or dense.ndim != len(size) + 2 or tuple(dense.shape[2:]) == tuple(size):
        return dense
    if not dense.is_floating_point():
        return F.interpolate(dense.float(), size=size, mode="nearest-exact").to(dense.dtype)
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    return F.interpolate(dense, size=size, mode=mode, align_corners=False)
