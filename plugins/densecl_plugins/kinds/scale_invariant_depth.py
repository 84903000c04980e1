"""Depth that is known only up to a factor, as from mixed cameras or from structure from motion."""

from typing import Any

import torch
from torch import Tensor

import densecl
from densecl.extend import Comparison, widened


class ScaleInvariantDepth(densecl.HeadKind):
    """Each image's prediction and target are divided by their mean size before they are compared.

    The loss is then the absolute error, and the divergence half the squared one. Targets that are not positive, or are
    65535, are holes. `evaluate` first scales each prediction to its target's mean.
    """

    name, continuous = "scale-invariant-depth", True

    def valid(self, head: densecl.HeadInfo, target: Tensor, channels: int) -> Tensor:
        return super().valid(head, target, channels) & (widened(target) > 0) & (widened(target) != 65535)

    def loss(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        errors = (prediction / _size(prediction, valid) - target / _size(target, valid)).abs()
        return torch.where(valid, errors, 0).sum() / valid.sum().clamp_min(1)

    def divergence(self, student: Tensor, teacher: Tensor, how: Comparison) -> Tensor:
        student, teacher = widened(student), widened(teacher)
        weights = how.weights(student)
        valid = (weights > 0).expand_as(student)
        difference = student / _size(student, valid) - teacher / _size(teacher, valid)
        return (weights * (difference.abs() if how.norm == "l1" else difference.square() / 2)).sum()

    def sampled_loss(self, prediction: Tensor) -> Tensor:
        relative = prediction / _size(prediction, torch.ones_like(prediction, dtype=torch.bool))
        return (relative * torch.randn_like(relative)).sum()

    def sums(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        scaled = prediction * _size(target, valid) / _size(prediction, valid)
        return densecl.metrics.depth_sums(scaled[valid].cpu(), target[valid].cpu())

    def scores(self, sums: Tensor) -> dict[str, Any]:
        return densecl.metrics.depth_errors(sums)


def _size(values: Tensor, valid: Tensor) -> Tensor:
    """Each image's mean absolute value over its valid pixels, or 1 where that is 0."""
    axes = tuple(range(1, values.ndim))
    size = torch.where(valid, values.abs(), 0).sum(axes, keepdim=True) / valid.sum(axes, keepdim=True).clamp_min(1)
    return torch.where(size > 0, size, 1)
