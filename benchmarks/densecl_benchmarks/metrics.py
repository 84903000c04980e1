"""Scores over a whole data set."""

import torch
from torch import Tensor


def confusion_matrix(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """Pixel counts by (true class, predicted class). Targets that are no class id are void."""
    predicted, target = predicted.long(), target.long()
    labelled = (target >= 0) & (target < classes)
    pairs = target[labelled] * classes + predicted[labelled]
    return torch.bincount(pairs, minlength=classes**2).view(classes, classes)


def mean_iou(confusion: Tensor) -> float:
    """The mean intersection over union of the classes that occur, background included."""
    hits = confusion.diagonal().double()
    return float((hits / (confusion.sum(0) + confusion.sum(1) - hits)).nanmean())


def relative_error(predicted: Tensor, depth: Tensor) -> float:
    """The mean of |predicted − depth| / depth over the pixels whose depth is positive and finite."""
    valid = depth.isfinite() & (depth > 0)
    return float(((predicted - depth).abs() / depth)[valid].double().mean())
