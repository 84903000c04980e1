"""A head kind."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import densecl
from densecl.extend import Comparison, widened

SHORTEST = 1e-3  # a shorter prediction is not scaled up any further, which keeps its gradient finite


class Normals(densecl.HeadKind):
    """Surface normals: a direction for each pixel, whatever its length. A zero vector is a hole."""

    continuous, channels = True, 3

    def valid(self, head: densecl.HeadInfo, target: Tensor, channels: int) -> Tensor:
        known = target.isfinite().all(1, keepdim=True) & (target != 0).any(1, keepdim=True)
        return known.expand_as(target)

    def loss(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """One less the cosine."""
        return torch.where(valid[:, 0], 1 - _cosine(prediction, target), 0).sum() / valid[:, 0].sum().clamp_min(1)

    def divergence(self, student: Tensor, teacher: Tensor, how: Comparison) -> Tensor:
        difference = _direction(student) - _direction(teacher)
        return (how.weights(difference) * difference.square()).sum() / 2

    def sampled_loss(self, prediction: Tensor) -> Tensor:
        """Of a Gaussian around the direction."""
        return (_direction(prediction) * torch.randn_like(prediction)).sum()

    def sums(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        angles = _cosine(prediction, target)[valid[:, 0]].cpu().double().clamp(-1, 1).acos().rad2deg()
        return torch.stack([torch.ones_like(angles), angles, angles < 11.25]).sum(1)

    def scores(self, sums: Tensor) -> dict[str, Any]:
        return {"mean angle": float(sums[1] / sums[0]), "within 11.25°": float(sums[2] / sums[0])}


def _direction(vectors: Tensor) -> Tensor:
    return F.normalize(widened(vectors), dim=1, eps=SHORTEST)


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return (_direction(first) * _direction(second)).sum(1)
