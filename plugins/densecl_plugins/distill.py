"""Distillation of old heads' outputs: Li and Hoiem's Learning without Forgetting, pixel by pixel."""

import math
from typing import Literal

import torch
from torch import Tensor

import densecl


class Distill(densecl.Regularizer):
    """Keeps each old head's output on the new images close to the consolidated network's.

    Args:
        temperature: Softens both distributions. The term is temperature² · KL(teacher ‖ student).
        regression: With d the difference over the spread of the teacher's output, "l2" is d²/2 and "l1" is |d|.
        reduction: The "mean" over pixels, or each image's "sum" over the input's pixels.
    """

    needs_teacher = True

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
        heads, student, teacher = forward.old_heads, forward.student, forward.teacher
        terms = []
        for head in heads:
            ours, theirs = student.scores[head.name], teacher.scores[head.name][:, : head.grown_from]
            term = self._distance(head, _old_channels(head, ours), theirs, teacher.valid.get(head.name))
            summed = self.reduction == "sum" and ours.ndim > 2
            terms.append(term * math.prod(forward.inputs.shape[2:]) if summed else term)
        return self.strength * torch.stack(terms).sum()

    def _distance(self, head: densecl.HeadInfo, student: Tensor, teacher: Tensor, valid: Tensor | None) -> Tensor:
        if head.kind != "regression":
            multilabel = head.kind == "multilabel"
            return densecl.kl_divergence(
                student, teacher, temperature=self.temperature, multilabel=multilabel, valid=valid
            )
        teacher = teacher.to(torch.promote_types(student.dtype, torch.float32))
        weights = torch.ones_like(teacher[:, :1]) if valid is None else valid[:, None].to(teacher.dtype)
        weights = weights / weights.sum().clamp_min(1)
        mean = (weights * teacher).sum() / teacher.shape[1]
        variance = (weights * (teacher - mean).square()).sum() / teacher.shape[1]
        difference = (student - teacher) / densecl.spread(variance, mean)
        return (weights * (difference.abs() if self.regression == "l1" else difference.square() / 2)).sum()


def _old_channels(head: densecl.HeadInfo, scores: Tensor) -> Tensor:
    """The student's scores for the classes that the teacher knows."""
    if head.grown_from is None:
        return scores
    old, new = scores[:, : head.grown_from], scores[:, head.grown_from :]
    if head.background is None:
        return old
    # To the teacher, every new class is background (Cermelli et al., Modeling the Background).
    either = torch.logaddexp(old[:, head.background], new.logsumexp(1))
    return old.to(either.dtype).select_scatter(either, 1, head.background)
