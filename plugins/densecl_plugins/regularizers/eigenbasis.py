"""A rotated basis for one weight tensor, with one rotation for each of its three modes.

The modes are (outputs, inputs, kernel positions). A linear layer has one position, and a vector is not rotated.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .rotation import fitted, is_whole, matrix, sketch, turned, without_autocast

LARGEST = 8192  # a longer mode stays as it is, since merging two tasks takes the square of its length


def rotated_modes(shape: Sequence[int]) -> list[int]:
    sizes = (shape[0], shape[1], math.prod(shape[2:])) if len(shape) > 1 else ()
    several = sum(size > 1 for size in sizes) > 1  # or it is a vector in all but shape
    return [mode for mode, size in enumerate(sizes) if 1 < size <= LARGEST and several]


def sketches(gradient: Tensor) -> dict[int, Tensor]:
    """Of the Gram matrix of `gradient`, unfolded along each mode that is to be rotated."""
    return {mode: sketch(_unfolded(gradient, mode)) for mode in rotated_modes(gradient.shape)}


class Basis(NamedTuple):
    """`rotations` has one for each rotated mode. With a stack for each, `turn` and `back` take a stack of tensors."""

    rotations: dict[int, Tensor]

    def turn(self, values: Tensor, *, spare: bool = False) -> Tensor:
        """The coordinates of `values` in this basis, in the same shape. `spare` values may be overwritten."""
        return _along_modes(values if spare else values.clone(), self.rotations, turned, (0, 2, 1))

    def back(self, values: Tensor, *, spare: bool = False) -> Tensor:
        multiply = functools.partial(turned, back=True)
        return _along_modes(values if spare else values.clone(), self.rotations, multiply, (1, 2, 0))

    def root(self, importance: Tensor, mode: int) -> Tensor:
        """R · Rᵀ is the mean Gram matrix of gradients whose mean square in this basis is `importance`."""
        return self._matrix(importance, mode) * _unfolded(importance, mode).sum(1).sqrt()

    def carried(self, importance: Tensor, other: Basis, rows: dict[int, Tensor] | None = None) -> Tensor:
        """The diagonal in the `other` basis of the matrix that has the diagonal `importance` in this one.

        Args:
            rows: By mode, those that `other` still has, if it has lost some.
        """
        changes, rows = {}, rows or {}
        for mode in self.rotations.keys() | other.rotations.keys() | rows.keys():
            change = self._matrix(importance, mode)[rows.get(mode, slice(None))].T
            changes[mode] = (turned(change, other.rotations[mode]) if mode in other.rotations else change).square()
        return _along_modes(importance, changes, lambda rows, change, **_: rows @ change, (0, 2, 1))

    def to(self, like: Tensor) -> Basis:
        return Basis({mode: each.to(like) for mode, each in self.rotations.items()})

    def _matrix(self, like: Tensor, mode: int) -> Tensor:
        if mode in self.rotations:
            return matrix(self.rotations[mode])
        return torch.eye(len(_unfolded(like, mode)), dtype=like.dtype, device=like.device)


def eigenbasis(sketched: dict[int, Tensor]) -> Basis:
    return Basis({mode: fitted(each) for mode, each in sketched.items()})


def _unfolded(values: Tensor, mode: int) -> Tensor:
    return values.reshape(*values.shape[:2], -1).movedim(mode, 0).flatten(1)


@without_autocast
def _along_modes(
    values: Tensor, factors: dict[int, Tensor], multiply: Callable[..., Tensor], order: Sequence[int]
) -> Tensor:
    """`multiply` gets a matrix with a column for each index of the mode, and that mode's factor.

    A mode needs no copy if it is first or last in memory. So the product along the kernel positions also swaps them
    with the inputs there, and on the way back restores the layout.
    """
    if not factors:
        return values
    stack = next(iter(factors.values())).ndim - 2
    kernel, result = values.shape[stack + 2 :], values.reshape(*values.shape[: stack + 2], -1)
    for mode in filter(factors.__contains__, order):
        if mode == 0:
            result = multiply(result.flatten(-2).mT, factors[0]).mT.unflatten(-1, result.shape[-2:])
        elif mode == 1:
            rows = result.mT
            result = multiply(rows.flatten(-3, -2), factors[1]).unflatten(-2, rows.shape[-3:-1]).mT
        elif is_whole(factors[2]):
            result = multiply(result, factors[2].unsqueeze(-3), transpose=True)
        else:
            result = multiply(result.flatten(-3, -2), factors[2]).unflatten(-2, result.shape[-3:-1])
    return result.reshape(*result.shape[:-1], *kernel)
