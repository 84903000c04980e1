"""Elastic weight consolidation (Kirkpatrick et al.), with a Fisher estimate made for dense outputs."""

import functools
import math
from typing import Any, Literal

import torch
from torch import Tensor

import densecl


class EWC(densecl.WeightPenalty):
    """Holds each weight in proportion to its Fisher information on the old tasks.

    Args:
        strength: Left out, it is 2000, or 100 while the only old head learns new classes beside its background.
            Those have no side branch, so the shared layers must make room for them.
        fisher: "pixel" is the true Fisher, averaged over pixels, and needs no labels.
            "empirical" is the mean squared gradient of each image's loss on its labels.
        samples: The most images to estimate it from. None is all of them.
    """

    def __init__(
        self,
        strength: float | None = None,
        fisher: Literal["pixel", "empirical"] = "pixel",
        samples: int | None = 512,
        **options: Any,
    ) -> None:
        super().__init__(strength, **options)
        densecl.check_choice("fisher", fisher, ("pixel", "empirical"))
        if samples is not None:
            densecl.check_number("samples", samples, 1, whole=True)
        self.fisher, self.samples = fisher, samples

    def usual_strength(self, heads: list[densecl.HeadInfo]) -> float:
        old = [head for head in heads if head.consolidated]
        return 100.0 if len(old) == 1 and old[0].background_shifted else 2000.0

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        if self.fisher == "empirical":
            loss = functools.partial(densecl.supervised_loss, task.head)
            return task.mean_gradient(loss, samples=self.samples, labelled=True)
        fisher = task.mean_gradient(functools.partial(_sampled_loss, task.head), samples=self.samples)
        if task.head.kind == "regression":  # a Gaussian as wide as the output's spread, in place of width 1
            for values in fisher.values():
                values /= task.spread**2
        return fisher


def _sampled_loss(head: densecl.HeadInfo, logits: Tensor, target: object) -> Tensor:
    """Has the gradient of Σ_pixels −log p(label) / √pixels, for labels drawn from the prediction itself.

    Pixels' gradients are independent with mean zero, so in expectation the square of their sum is the sum of
    their squares: one backward pass serves, however many classes there are.
    """
    return (logits * _residual(head, logits.detach())).sum() / math.sqrt(logits[:, 0].numel())


def _residual(head: densecl.HeadInfo, logits: Tensor) -> Tensor:
    """The prediction less a label drawn from it: the gradient of that label's log-loss."""
    if head.kind == "regression":
        return torch.randn_like(logits)
    if head.kind == "multilabel":
        probabilities = logits.sigmoid()
        return probabilities - (torch.rand_like(logits) < probabilities).to(logits.dtype)
    probabilities = logits.softmax(1)
    # The label is the number of classes whose running sum falls short of a uniform draw. In place, for speed.
    short = probabilities.cumsum(1).sub_(torch.rand_like(logits[:, :1])).floor_()  # −1 or 0
    labels = short.sum(1, keepdim=True).neg().long().clamp(0, logits.shape[1] - 1)
    return probabilities.scatter_add_(1, labels, torch.full_like(logits[:, :1], -1))
