"""A head's predictions and scores on some samples."""

import math

import msgspec
import torch
from torch import Tensor

import densecl

from . import metrics
from .data import Samples

MEASURES = {"segmentation": "mIoU", "classification": "accuracy", "regression": "relative error"}


class Score(msgspec.Struct):
    """`value` is the one of `measures` that stands for the task. IoU and accuracy are in percent."""

    value: float
    measures: dict[str, float]
    class_iou: list[float | None] = []


@torch.no_grad()
def predict(cl: densecl.Learner, head: str, samples: Samples) -> tuple[Tensor, Tensor]:
    """Class ids or depths for one batch, and the targets."""
    images, targets = samples.tensors(next(cl.parameters()).device)
    output = cl.eval()(images)[head]
    return output[:, 0] if cl.heads[head].kind == "regression" else output.max(1).indices, targets


def score(cl: densecl.Learner, head: str, samples: Samples, batch: int = 8) -> Score:
    info = cl.heads[head]
    pairs = (predict(cl, head, each) for each in samples.batches(batch))
    if info.kind == "regression":
        errors = metrics.depth_errors(sum((metrics.depth_sums(*pair) for pair in pairs), torch.tensor(0)))
        return Score(errors[MEASURES[info.kind]], errors)
    confusion = sum((metrics.confusion_matrix(*pair, info.channels or 0) for pair in pairs), torch.tensor(0))
    measures = {"mIoU": 100 * metrics.mean_iou(confusion), "accuracy": 100 * metrics.accuracy(confusion)}
    by_class = [None if math.isnan(iou) else 100 * iou for iou in metrics.class_iou(confusion).tolist()]
    return Score(measures[MEASURES[info.kind]], measures, by_class)
