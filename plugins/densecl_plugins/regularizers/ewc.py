"""Elastic weight consolidation (Kirkpatrick et al.), with a Fisher estimate made for dense outputs."""

import functools
import math
from typing import Any, Literal

from torch import Tensor

import densecl


class EWC(densecl.WeightPenalty):
    """Holds each weight in proportion to its Fisher information on the old tasks.

    Args:
        fisher: "pixel" is the true Fisher, averaged over pixels, and needs no labels.
            "empirical" is the mean squared gradient of each image's loss on its labels.
        samples: The most images to estimate it from. None is all of them.
    """

    def __init__(
        self,
        strength: float = 2000.0,
        fisher: Literal["pixel", "empirical"] = "pixel",
        samples: int | None = 512,
        **options: Any,
    ) -> None:
        super().__init__(strength, **options)
        densecl.check_choice("fisher", fisher, ("pixel", "empirical"))
        if samples is not None:
            densecl.check_number("samples", samples, 1, whole=True)
        self.fisher, self.samples = fisher, samples

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        if self.fisher == "empirical":
            loss = functools.partial(densecl.supervised_loss, task.head)
            return task.mean_gradient(loss, samples=self.samples, labelled=True)
        fisher = task.mean_gradient(functools.partial(sampled_loss, task.head), samples=self.samples)
        if (unit := task.head.rules.unit(task.spread)) != 1:
            for values in fisher.values():
                values /= unit**2
        return fisher


def sampled_loss(head: densecl.HeadInfo, logits: Tensor, target: object) -> Tensor:
    """Has the gradient of Σ_pixels −log p(label) / √pixels, for labels drawn from the prediction itself.

    Pixels' gradients are independent with mean zero, so in expectation the square of their sum is the sum of
    their squares: one backward pass serves, however many classes there are.
    """
    return head.rules.sampled_loss(logits) / math.sqrt(logits[:, 0].numel())
