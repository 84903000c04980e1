"""Whole gradients as vectors, without joining their tensors or taking them off the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from densecl.extend import widened

CHUNK = 2**18  # stays in a CPU's cache from one product to the next, and a longer float32 sum would lose digits
FEW = 12  # up to so many products, reading the tensors again is cheaper than stacking them


def inner_products(rows: Sequence[Mapping[str, Tensor]], columns: Sequence[Mapping[str, Tensor]]) -> Tensor:
    """The float64 matrix of ⟨row, column⟩ on the host. A name that a vector lacks counts as zeros."""
    vectors = list({id(each): each for each in (*rows, *columns)}.values())
    left, right = ([list(map(id, vectors)).index(id(each)) for each in side] for side in (rows, columns))
    few, parts = len(left) * len(right) <= FEW, []
    for name, like in {name: tensor for row in rows for name, tensor in row.items()}.items():
        tensors = (each[name].flatten() if name in each else like.new_zeros(1) for each in vectors)
        flat = [widened(each).expand(like.numel()) for each in tensors]
        for chunks in zip(*(each.split(CHUNK) for each in flat), strict=True) if like.numel() > CHUNK else [flat]:
            if few:
                parts += [chunks[row].dot(chunks[column]) for row in left for column in right]
            else:
                stacked = torch.stack(list(chunks))
                parts.append((stacked @ stacked.T)[left][:, right])
    if not parts:
        return torch.zeros(len(rows), len(columns), dtype=torch.float64, device="cpu")
    return torch.stack(parts).cpu().double().view(-1, len(rows), len(columns)).sum(0)
