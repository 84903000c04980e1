"""Crops, flips and rotations of a whole batch, as one resampling on the training device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..scenario import Recipe
from .samples import IGNORED


def augmented(images: Tensor, targets: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Draws from torch's global generator. What is turned into view does not count."""
    count, dense = len(images), targets.ndim > 1
    flipped = torch.rand(count) < (0.5 if recipe.flip else 0)
    if recipe.crop == 1 and not recipe.rotation:
        for batch in (images, targets) if dense else (images,):
            batch[flipped] = batch[flipped].flip(-1)
        return images, targets
    grid = F.affine_grid(_transforms(flipped, recipe).to(images.device), [count, 1, *recipe.size], align_corners=False)
    outside = (grid.abs() > 1).any(-1)
    images = F.grid_sample(images, grid, "bilinear", "border", align_corners=False).masked_fill_(outside[:, None], 0)
    if dense:
        moved = F.grid_sample(targets[:, None].float(), grid, "nearest", "border", align_corners=False)[:, 0]
        targets = moved.masked_fill_(outside, torch.nan if targets.is_floating_point() else IGNORED).to(targets.dtype)
    return images, targets


def _transforms(flipped: Tensor, recipe: Recipe) -> Tensor:
    """(N, 2, 3) maps from the result's coordinates to the image's, both from −1 to 1."""
    count, aspect = len(flipped), recipe.size[0] / recipe.size[1]
    side = torch.empty(count).uniform_(recipe.crop, 1)
    angle = torch.empty(count).uniform_(-recipe.rotation, recipe.rotation).deg2rad()
    x, y = torch.empty(2, count).uniform_(-1, 1) * (1 - side)
    cos, sin, mirror = side * angle.cos(), side * angle.sin(), 1 - 2 * flipped.float()
    return torch.stack([mirror * cos, -sin * aspect, x, mirror * sin / aspect, cos, y], 1).view(count, 2, 3)
