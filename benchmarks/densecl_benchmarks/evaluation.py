"""A head's predictions and scores on some samples."""

import math

import msgspec
import torch
from torch import Tensor

import densecl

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
    device = next(cl.parameters()).device
    found = densecl.evaluate(cl, {head: (each.tensors(device) for each in samples.batches(batch))})[head]
    by_class = [None if math.isnan(iou) else 100 * iou for iou in found.pop("IoU", [])]
    found.pop("Dice", None)
    measures = {name: 100 * value if by_class else value for name, value in found.items()}
    return Score(measures[MEASURES[cl.heads[head].kind]], measures, by_class)
