"""The kinds of head that predict classes."""

import itertools
import statistics
import warnings
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from densecl import metrics
from densecl._common.errors import DenseCLError
from densecl._heads.divergence import kl_divergence
from densecl._heads.kinds.base import NOTHING, VOID, Comparison, HeadKind

if TYPE_CHECKING:
    from densecl._heads.info import HeadInfo


class _Classes(HeadKind):
    def divergence(self, student: Tensor, teacher: Tensor, how: Comparison) -> Tensor:
        independent = not self.exclusive
        return kl_divergence(student, teacher, temperature=how.temperature, multilabel=independent, valid=how.valid)

    def scores(self, sums: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {"accuracy": metrics.accuracy(sums if self.exclusive else sums.sum(0))}
        for name, measure in {"Dice": metrics.class_dice, "IoU": metrics.class_iou}.items():
            by_class = measure(sums) if self.exclusive else torch.stack([measure(each)[1] for each in sums])
            found = {f"m{name}": float(by_class.nanmean())} | found | {name: by_class.tolist()}
        return found

    def main_score(self, sums: Tensor) -> float:
        """The mIoU of the classes that the labels show. Any other would count only while it is predicted somewhere."""
        scores, shown = self.scores(sums), (sums if self.exclusive else sums[:, 1]).sum(1).tolist()
        return statistics.fmean(list(itertools.compress(scores["IoU"], shown)) or [scores["mIoU"]])

    def is_wrong(self, head: HeadInfo, target: Tensor, channels: int) -> Tensor:
        return self._wrong(head, target, channels).any()

    def _wrong(self, head: HeadInfo, target: Tensor, channels: int) -> Tensor:
        values = target if target.is_floating_point() else target.long()
        wrong = (values < 0) | (values > (channels - 1 if self.exclusive else 1))
        if self.exclusive and target.is_floating_point():
            wrong |= target != target.round()
        return wrong & self.valid(head, target, channels)

    def check(self, head: HeadInfo, target: Tensor, channels: int) -> None:
        highest = channels - 1 if self.exclusive else 1
        values = target if target.is_floating_point() else target.long()
        if (wrong := self._wrong(head, values, channels)).any():
            raise DenseCLError(
                f"The target of head {head.name!r} holds {values[wrong].unique()[:10].tolist()}, but the head takes "
                f"{'class ids' if self.exclusive else 'values'} from 0 to {highest} and ignores "
                f"{head.ignore_index}. Map the labels, or set ignore_index."
            )
        if highest == 1 and head.ignore_index == VOID and _is_0_255_mask(values):
            # Not an error: a batch with void pixels and no positive one looks the same.
            warnings.warn(
                f"A target of the binary head {head.name!r} holds only 0 and 255, and 255 is ignored. "
                "If 255 means positive, divide the masks by 255.",
                stacklevel=2,
            )


def _is_0_255_mask(values: Tensor) -> bool:
    zero, void = values == 0, values == VOID
    return bool(zero.any() & void.any() & (zero | void).all())


class Segmentation(_Classes):
    """One class for each pixel, trained by cross-entropy."""

    exclusive = True

    def loss(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        total = F.cross_entropy(prediction, torch.where(valid, target, NOTHING), reduction="sum")
        return total / valid.sum().clamp_min(1)

    def sampled_loss(self, prediction: Tensor) -> Tensor:
        probabilities, pixels = prediction.detach().softmax(1), prediction[:, :1]
        # The label is the number of classes whose running sum falls short of a uniform draw. In place, for speed.
        short = probabilities.cumsum(1).sub_(torch.rand_like(pixels)).floor_()  # −1 or 0
        labels = short.sum(1, keepdim=True).neg().long().clamp(0, prediction.shape[1] - 1)
        return (prediction * probabilities.scatter_add_(1, labels, torch.full_like(pixels, -1))).sum()

    def sums(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        labels = torch.where(valid, target, -1)
        return metrics.confusion_matrix(prediction.max(1).indices, labels, prediction.shape[1]).cpu()


class Classification(Segmentation):
    """One class for each image."""

    per_image = True

    def main_score(self, sums: Tensor) -> float:
        return metrics.accuracy(sums)


class Multilabel(_Classes):
    """A yes or a no for each channel, trained by binary cross-entropy."""

    def loss(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(prediction, target, reduction="none")
        return torch.where(valid, losses, 0).sum() / valid.sum().clamp_min(1)

    def sampled_loss(self, prediction: Tensor) -> Tensor:
        probabilities = prediction.detach().sigmoid()
        return (prediction * (probabilities - (torch.rand_like(prediction) < probabilities).to(prediction))).sum()

    def sums(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        channels = zip((prediction > 0).unbind(1), torch.where(valid, target > 0.5, -1).unbind(1), strict=True)
        return torch.stack([metrics.confusion_matrix(*each, 2) for each in channels]).cpu()
