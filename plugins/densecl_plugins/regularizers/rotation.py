"""An orthogonal matrix Q that turns one mode of a weight tensor into the eigenvectors of its gradients' Gram matrix.

A short mode has Q itself, (n, n). In a long one only the RANK stiffest directions are singled out: they become the
first coordinates, and the others barely turn. Q = I − A·Bᵀ is then a product of reflections, stored as [A B].
Leading dimensions make a stack of rotations.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

RANK = 64
PROBES = 4  # random vectors for each direction that is to be found


def without_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a function whose first argument is a tensor. Its products then keep their operands' type."""

    @functools.wraps(function)
    def call(values: Tensor, *args: Any, **options: Any) -> Tensor:
        if not torch.is_autocast_enabled(values.device.type):
            return function(values, *args, **options)
        with torch.autocast(values.device.type, enabled=False):
            return function(values, *args, **options)

    return call


def is_whole(rotation: Tensor) -> bool:
    return rotation.shape[-1] == rotation.shape[-2]


@without_autocast
def turned(rows: Tensor, rotation: Tensor, *, back: bool = False, transpose: bool = False) -> Tensor:
    """rows · Q, or rows · Qᵀ. It may overwrite `rows`.

    The result is laid out like `rows`, by rows or by columns. `transpose` asks for the other way, if that is free.
    """
    by_columns = rows.stride(-1) != 1
    if is_whole(rotation):
        whole = rotation.mT if back else rotation
        return (whole.mT @ rows.mT).mT if by_columns != transpose else rows @ whole
    first, second = rotation.chunk(2, -1)[:: -1 if back else 1]
    if rows.requires_grad:
        return rows - rows @ first @ second.mT
    target, *factors = (rows.mT, second, first.mT @ rows.mT) if by_columns else (rows, rows @ first, second.mT)
    (target.addmm_ if rows.ndim == 2 else target.baddbmm_)(*factors, alpha=-1)
    return rows


def matrix(rotation: Tensor) -> Tensor:
    return turned(torch.eye(len(rotation), dtype=rotation.dtype, device=rotation.device), rotation)


@without_autocast
def sketch(rows: Tensor) -> Tensor:
    """What `fitted` needs of the Gram matrix rows · rowsᵀ. Sketches add up as Gram matrices do."""
    if len(rows) <= 2 * RANK:
        return rows @ rows.T
    return rows @ (rows.T @ _probes(len(rows), rows.dtype, rows.device))


def fitted(sketched: Tensor) -> Tensor:
    """The rotation for a sum of sketches."""
    wide = sketched.cpu().double()  # MPS has no float64, and a GPU is slow at small decompositions
    if len(wide) <= 2 * RANK:
        return torch.linalg.eigh(wide)[1].to(sketched).contiguous()
    # Nyström's estimate of the Gram matrix, from its product Y with the probes P, is Y · (Pᵀ·Y)⁻¹ · Yᵀ = root · rootᵀ.
    values, vectors = torch.linalg.eigh(_probes(len(wide), wide.dtype, wide.device).T @ wide)
    root = wide @ (vectors * torch.where(values > values[-1] * torch.finfo(sketched.dtype).eps, values.rsqrt(), 0))
    reflected, factors = torch.geqrf(root @ torch.linalg.eigh(root.T @ root)[1].flip(1)[:, :RANK])
    normals = reflected.tril(-1).fill_diagonal_(1)
    # The product of the reflections I − factor · normal · normalᵀ is I − normals · T · normalsᵀ.
    coupling = factors[:, None] * (normals.T @ normals)
    triangle = torch.linalg.solve_triangular(coupling, factors.diag(), upper=True, unitriangular=True)
    return torch.cat([normals @ triangle, normals], 1).to(sketched)


def enlarged(rotation: Tensor, order: Tensor) -> Tensor:
    """For a longer mode, whose new rows are not turned. `order` arranges the rows and the coordinates alike."""
    new = len(order) - len(rotation)
    if is_whole(rotation):
        return torch.block_diag(rotation, torch.eye(new, device="cpu").to(rotation))[order][:, order]
    return torch.cat([rotation, rotation.new_zeros(new, rotation.shape[1])])[order]


@functools.lru_cache(32)
def _probes(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same on every rank."""
    if size <= PROBES * RANK:
        return torch.eye(size, dtype=dtype, device=device)
    random = torch.Generator("cpu").manual_seed(size)
    return torch.randn(size, PROBES * RANK, generator=random, dtype=torch.float32, device="cpu").to(device, dtype)
