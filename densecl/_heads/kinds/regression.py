"""The kind of head that predicts measured values, such as depth."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from densecl import metrics
from densecl._common.errors import DenseCLError
from densecl._common.tensors import spread, sum_dtype, widened
from densecl._heads.kinds.base import VOID, Comparison, HeadKind

if TYPE_CHECKING:
    from densecl._heads.info import HeadInfo


HOLES = 0, 65535  # what depth sensors write where they have no reading
HOLE_SHARE = 1e-3  # fewer zeros than this may be chance


class Regression(HeadKind):
    """Values in any unit, trained by absolute error. Differences count relative to the output's spread."""

    continuous = True

    def loss(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        return torch.where(valid, (prediction - target).abs(), 0).sum() / valid.sum().clamp_min(1)

    def divergence(self, student: Tensor, teacher: Tensor, how: Comparison) -> Tensor:
        teacher = teacher.to(sum_dtype(student.dtype))
        weights = how.weights(teacher)
        total, count = how.over_ranks(torch.stack([(weights * teacher).sum(), weights.sum() * teacher.shape[1]]))
        mean = total / count.clamp_min(1)
        variance = how.over_ranks((weights * (teacher - mean).square()).sum()) / count.clamp_min(1)
        difference = (student - teacher) / spread(variance, mean)
        return (weights * (difference.abs() if how.norm == "l1" else difference.square() / 2)).sum()

    def sampled_loss(self, prediction: Tensor) -> Tensor:
        """Of a Gaussian that is one unit wide."""
        return (prediction * torch.randn_like(prediction)).sum()

    def unit(self, spread: float) -> float:
        return spread

    def sums(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        found, wanted = prediction[valid].cpu().double(), target[valid].cpu().double()
        absolute = torch.tensor([len(found), (found - wanted).abs().sum()], dtype=torch.float64, device="cpu")
        return torch.cat([absolute, metrics.depth_sums(found, wanted)])

    def scores(self, sums: Tensor) -> dict[str, Any]:
        return {"absolute error": float(sums[1] / sums[0])} | metrics.depth_errors(sums[2:])

    def valid(self, head: HeadInfo, target: Tensor, channels: int) -> Tensor:
        valid = super().valid(head, target, channels)
        for hole in HOLES if _is_depth(head) else ():
            valid &= widened(target) != hole
        return valid

    def is_wrong(self, head: HeadInfo, target: Tensor, channels: int) -> Tensor:
        """Among positive values, zeros are holes in a depth map but real in a height map. Only the user knows which."""
        if head.ignore_index != VOID or _is_depth(head) or channels != 1:
            return target.new_zeros((), dtype=torch.bool)
        values = widened(target)
        zeros = ((values == 0).sum() > HOLE_SHARE * values.numel()) & (values > 0).any() & ~(values < 0).any()
        return zeros | (values == HOLES[1]).any()

    def check(self, head: HeadInfo, target: Tensor, channels: int) -> None:
        if self.is_wrong(head, target, channels):
            hole = HOLES[bool((widened(target) == HOLES[1]).any())]
            raise DenseCLError(
                f"The target of head {head.name!r} holds {hole}, which marks holes in depth maps. If it "
                "does here, pass ignore_index=0 to densecl.Head or add_head. If it is a real value, pass "
                "ignore_index=None."
            )


def _is_depth(head: HeadInfo) -> bool:
    named = any(word in head.name.lower() for word in ("depth", "disparity"))
    return head.ignore_index == 0 or (named and head.ignore_index is not None)
