"""Whole gradients as vectors, without joining their tensors or taking them off the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._state import Named
from ._tensors import widened

CHUNK = 2**20  # a longer float32 sum loses digits
FEW = 4  # up to so many products, reading the tensors again is cheaper than stacking them


def inner_products(rows: Sequence[Named], columns: Sequence[Named]) -> Tensor:
    """The float64 matrix of ⟨row, column⟩ on the host. A name that a vector lacks counts as zeros."""
    names = dict.fromkeys(name for row in rows for name in row if any(name in column for column in columns))
    parts = []
    for name in names:
        like = next(row[name] for row in rows if name in row)
        vectors = {id(each): each for each in (*rows, *columns)}
        flat = {
            key: widened(each[name]).flatten() if name in each else widened(like.new_zeros(1)).expand(like.numel())
            for key, each in vectors.items()
        }
        for start in range(0, like.numel(), CHUNK):
            left, right = ([flat[id(each)][start : start + CHUNK] for each in side] for side in (rows, columns))
            if len(left) * len(right) <= FEW:
                parts += [torch.dot(a, b) for a in left for b in right]
            else:
                parts.append((torch.stack(left) @ torch.stack(right).T).flatten())
    if not parts:
        return torch.zeros(len(rows), len(columns), dtype=torch.float64)
    return torch.stack(parts).cpu().double().view(-1, len(rows), len(columns)).sum(0)
