"""A regularizer."""

import torch
from torch import Tensor

import densecl


class Sensitivity(densecl.WeightPenalty):
    """Holds each weight in proportion to the squared change that it makes to the old head's logits."""

    def __init__(self, strength: float = 10.0, samples: int = 256) -> None:
        super().__init__(strength)
        self.samples = samples

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        def random_projection(logits: Tensor, target: object) -> Tensor:
            return (logits * torch.randn_like(logits)).sum() / logits.numel() ** 0.5

        return task.mean_gradient(random_projection, samples=self.samples)
