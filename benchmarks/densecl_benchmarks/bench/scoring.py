"""Each task's score at one point of a run."""

import statistics
from collections.abc import Sequence

import densecl

from ..data import TaskData
from ..data.single_head import as_known
from ..evaluation import Score, score

ALL = "mIoU of all classes"
PIXELS = 2**17  # in a batch: small images go many at once


def scores(cl: densecl.Learner, tasks: Sequence[TaskData], batch: int) -> list[Score]:
    found: dict[object, Score] = {}
    result = []
    for data in tasks:
        val = as_known(data.val, data, cl.heads[data.head].channels or 0)
        key = data.head, id(val.images), val.rows.tobytes()  # class-incremental tasks share their images
        if key not in found:
            found[key] = score(cl, data.head, val, max(batch, PIXELS // val.images[0, ..., 0].size))
        result.append(
            _of_own_classes(found[key], data, empty_background=val.lookup is not None and 0 not in val.lookup)
        )
    return result


def _of_own_classes(whole: Score, data: TaskData, *, empty_background: bool) -> Score:
    if not whole.class_iou:
        return whole
    if data.complete is None:
        return Score(whole.value, whole.measures, [whole.class_iou[place] for place in data.own])
    # Once every class has been taught, nothing is background any more.
    by_class = [None if empty_background else whole.class_iou[0], *whole.class_iou[1:]]
    own = [by_class[place] for place in data.own]
    return Score(mean(own), {"mIoU": mean(own), ALL: mean(by_class), "accuracy": whole.measures["accuracy"]}, own)


def mean(ious: Sequence[float | None]) -> float:
    return statistics.fmean([iou for iou in ious if iou is not None] or [0])
