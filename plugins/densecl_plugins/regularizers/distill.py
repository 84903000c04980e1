"""Distillation of old heads' outputs: Li and Hoiem's Learning without Forgetting, pixel by pixel."""

import math
from typing import Literal

import torch
from torch import Tensor

import densecl
from densecl.extend import Comparison

from ..background import old_scores


class Distill(densecl.Regularizer):
    """Keeps each old head's output on the new images close to the consolidated network's.

    Args:
        temperature: Softens both distributions. The term is temperature² · KL(teacher ‖ student).
        regression: With d the difference over the spread of the teacher's output, "l2" is d²/2 and "l1" is |d|.
        reduction: The "mean" over pixels, or each image's "sum" over the input's pixels.
    """

    needs_teacher = rests = True

    def __init__(
        self,
        strength: float = 1.0,
        temperature: float = 1.0,
        regression: Literal["l1", "l2"] = "l2",
        reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        super().__init__(strength)
        densecl.check_number("temperature", temperature, 1e-3)
        densecl.check_choice("regression", regression, ("l1", "l2"))
        densecl.check_choice("reduction", reduction, ("mean", "sum"))
        self.temperature, self.regression, self.reduction = temperature, regression, reduction

    def penalty(self, forward: densecl.Forward) -> Tensor:
        terms = []
        for head in forward.old_heads:
            levels = forward.levels(head)
            terms += [
                self._term(forward, head, head.name),
                *(self._term(forward, head, key) / len(levels) for key in levels),
            ]
        return self.strength * torch.stack(terms).sum()

    def _term(self, forward: densecl.Forward, head: densecl.HeadInfo, key: str) -> Tensor:
        ours, theirs = forward.student.scores[key], forward.teacher.scores[key][:, : head.grown_from]
        counted, valid = self.counted(forward, head, ours), forward.teacher.valid.get(key)
        ours = old_scores(head, ours, head.grown_from)
        if counted is not None:
            valid = counted if valid is None else counted & valid.to(counted)
        term = head.rules.divergence(
            ours, theirs, Comparison(valid, self.temperature, self.regression, forward.over_ranks)
        )
        if counted is not None:  # the other pixels count as zeros, so the mean does not depend on how a batch is split
            term = term * counted.float().mean()
        return term * math.prod(forward.inputs.shape[2:]) if self.reduction == "sum" and ours.ndim > 2 else term

    def counted(self, forward: densecl.Forward, head: densecl.HeadInfo, scores: Tensor) -> Tensor | None:
        """The pixels to distil, or None for all. Where the labels show a new class, the teacher is wrong."""
        if not head.background_shifted or head.name not in forward.targets:
            return None
        labels = densecl.class_labels(head, scores, forward.targets[head.name])
        return labels < (head.grown_from or 0)
