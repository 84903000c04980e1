"""The objective whose squared gradient is the Fisher information of a head's softened probabilities."""

import torch
from torch import Tensor

import densecl
from densecl.extend import gathered

from .ewc import sampled_loss

LEAST_DOUBT = 0.005
MEASURED_DOUBT = 0.1  # of a continuous head, which has no probabilities to show it


class Softened:
    """Draws each pixel's label at a temperature, and notes how unsure the model is with and without that."""

    def __init__(self, head: densecl.HeadInfo, temperature: float) -> None:
        self._head, self._temperature = head, temperature
        self._variances: list[Tensor] = []

    def __call__(self, logits: Tensor, target: object) -> Tensor:
        if self._head.rules.continuous:
            return sampled_loss(self._head, logits, target)
        return self._temperature * sampled_loss(self._head, logits / self._temperature, target)

    def see(self, logits: Tensor) -> None:
        both = logits, logits / self._temperature
        self._variances.append(len(logits) * torch.stack([self._variance(each) for each in both]))

    def _variance(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1) if self._head.exclusive else logits.sigmoid()
        return (probabilities * (1 - probabilities)).mean()

    def doubt(self) -> float:
        """The variance of the model's own labels over that of the softened ones, on all ranks.

        It scales the softened Fisher back to the size of the true one. A model with few pixels near a boundary between
        classes can move further before its score suffers.
        """
        if self._head.rules.continuous:
            return MEASURED_DOUBT
        own = torch.stack(self._variances).sum(0).tolist() if self._variances else [0, 0]
        plain, soft = map(sum, zip(*gathered(own), strict=True), strict=True)
        return float(max(plain / soft, LEAST_DOUBT) if soft else LEAST_DOUBT)
