"""A rotated basis for one weight tensor, with one rotation for each of its three modes.

The modes are (outputs, inputs, kernel positions). A linear layer has one position, and a vector is not rotated.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST = 1024  # a longer mode stays as it is, since turning costs its length for each weight


def rotated_modes(shape: Sequence[int]) -> list[int]:
    sizes = (shape[0], shape[1], math.prod(shape[2:])) if len(shape) > 1 else ()
    several = sum(size > 1 for size in sizes) > 1  # or it is a vector in all but shape
    return [mode for mode, size in enumerate(sizes) if 1 < size <= LARGEST and several]


def gram(values: Tensor, mode: int) -> Tensor:
    """The Gram matrix of `values` unfolded along `mode`."""
    rows = _by_mode(values).movedim(mode, 0).flatten(1)
    return rows @ rows.T


class Basis(NamedTuple):
    """`vectors` has an orthogonal matrix for each rotated mode, whose columns are the new directions.

    With a stack of matrices for each mode, `turn` and `back` take a stack of tensors.
    """

    vectors: dict[int, Tensor]

    def turn(self, values: Tensor) -> Tensor:
        """The coordinates of `values` in this basis, in the same shape."""
        return _multiplied(values, self.vectors)

    def back(self, values: Tensor) -> Tensor:
        return _multiplied(values, {mode: each.mT for mode, each in self.vectors.items()})

    def gram(self, importance: Tensor, mode: int) -> Tensor:
        """The mean Gram matrix of gradients whose mean square in this basis is `importance`."""
        sums = _by_mode(importance).movedim(mode, 0).flatten(1).sum(1)
        return (self.vectors[mode] * sums) @ self.vectors[mode].T if mode in self.vectors else sums.diag()

    def carried(self, importance: Tensor, other: Basis) -> Tensor:
        """The diagonal in the `other` basis of the matrix that has the diagonal `importance` in this one."""
        changes = {mode: each.T for mode, each in self.vectors.items()}
        changes |= {mode: changes[mode] @ each if mode in changes else each for mode, each in other.vectors.items()}
        return _multiplied(importance, {mode: each.square() for mode, each in changes.items()})

    def to(self, like: Tensor) -> Basis:
        return Basis({mode: each.to(like) for mode, each in self.vectors.items()})


def eigenbasis(grams: dict[int, Tensor]) -> Basis:
    wide = {mode: (each if each.is_cuda else each.cpu()).double() for mode, each in grams.items()}  # MPS has no float64
    return Basis({mode: torch.linalg.eigh(wide[mode])[1].to(each).contiguous() for mode, each in grams.items()})


def _by_mode(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1)


def _multiplied(values: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    """Each mode's index is contracted with its matrix's rows. Stacks of matrices take a stack of tensors."""
    if not matrices:
        return values
    stack = next(iter(matrices.values())).shape[:-2]
    shape, result = values.shape[len(stack) :], values
    # Each product moves the first mode to the end, so three of them restore the layout and none needs a copy.
    for mode, size in enumerate((shape[0], shape[1], math.prod(shape[2:]))):
        if size > 1:
            result = result.reshape(*stack, size, -1).mT
            result = result @ matrices[mode] if mode in matrices else result
    return result.reshape(values.shape)
