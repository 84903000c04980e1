"""Scores over a whole data set, and measures of continual learning over a table of scores."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

Matrix = Sequence[Sequence[float]]


def confusion_matrix(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """Counts by (true class, predicted class), to be summed over batches. Targets that are no class id are void."""
    predicted, target = predicted.long(), target.long()
    labelled = (target >= 0) & (target < classes)
    pairs = target[labelled] * classes + predicted[labelled]
    return torch.bincount(pairs, minlength=classes**2).view(classes, classes)


def class_iou(confusion: Tensor) -> Tensor:
    """Each class's intersection over union; NaN if it is neither present nor predicted."""
    hits = confusion.diagonal().double()
    return hits / (confusion.sum(0) + confusion.sum(1) - hits)


def class_dice(confusion: Tensor) -> Tensor:
    """Each class's Dice coefficient; NaN if it is neither present nor predicted."""
    return 2 * confusion.diagonal().double() / (confusion.sum(0) + confusion.sum(1))


def mean_iou(confusion: Tensor) -> float:
    """The mean over the classes that have an IoU, background included."""
    return float(class_iou(confusion).nanmean())


def accuracy(confusion: Tensor) -> float:
    """The share of pixels whose class is right."""
    return float(confusion.trace().double() / confusion.sum())


def depth_sums(predicted: Tensor, depth: Tensor) -> Tensor:
    """What `depth_errors` needs, to be summed over batches. Only positive, finite depths count."""
    valid = depth.isfinite() & (depth > 0)
    found, wanted = predicted.reshape(depth.shape)[valid].double(), depth[valid].double()
    error, close = found - wanted, (found < 1.25 * wanted) & (wanted < 1.25 * found)
    return torch.stack([valid.sum(), (error.abs() / wanted).sum(), error.square().sum(), close.sum()])


def depth_errors(sums: Tensor) -> dict[str, float]:
    """The mean of |y − y*| / y*, the root mean squared error, and the share of pixels within a factor of 1.25."""
    relative, squared, close = (sums[1:] / sums[0]).tolist()
    return {"relative error": relative, "RMSE": squared**0.5, "δ<1.25": close}


def ratio(score: float, reference: float, *, error: bool = False) -> float:
    """`score` over `reference`, inverted for an error, so that more is always better. NaN if that divides by 0."""
    over, under = (reference, score) if error else (score, reference)
    return over / under if under else float("nan")


def backward_transfer(matrix: Matrix) -> float:
    """The mean over old tasks of the last score less the score when the task was learned.

    `matrix[i][j]` is task j's score after learning task i, and more is better.
    """
    return statistics.fmean(matrix[-1][task] - matrix[task][task] for task in range(len(matrix) - 1))


def forgetting(matrix: Matrix) -> float:
    """The mean over old tasks of the best earlier score less the last one. `matrix` is as for `backward_transfer`."""
    old = range(len(matrix) - 1)
    return statistics.fmean(max(row[task] for row in matrix[task:-1]) - matrix[-1][task] for task in old)


def forward_transfer(matrix: Matrix, alone: Sequence[float]) -> float:
    """The mean over later tasks of the score when the task was learned less that of a network trained on it alone."""
    return statistics.fmean(matrix[task][task] - alone[task] for task in range(1, len(matrix)))
