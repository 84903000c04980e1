"""Whole images' predictions, and their scores by class."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

import densecl
from densecl import metrics

from ..data.targets import VOID
from ..evaluation import MEASURES
from .probe import logits
from .store import Entry
from .windows import Labelling, Windows

AT_ONCE = 4  # windows of one image


def predict(cl: densecl.Learner, head: str, windows: Windows, entry: Entry) -> tuple[Tensor, Tensor]:
    """The ids or depths of a whole image, and its labels."""
    labels = windows.labels(entry, windows.arrays(entry)[1])
    found, first = torch.empty_like(labels), windows.labelling.first
    for tiles in itertools.batched(windows.tiles(entry), AT_ONCE, strict=False):
        values, ids = logits(cl, head, torch.stack([image for *_, image, _ in tiles])).max(1)
        if values.isnan().any():
            raise densecl.NotFinite(f"Head {head!r} predicts NaN for {entry.image}.")
        ids = torch.where(values > 0, ids + 1, 0) if first else ids
        for (place, inner, *_), each in zip(tiles, values if found.is_floating_point() else ids, strict=True):
            found[place if found.ndim else ()] = each[inner if found.ndim else ()].to(found)
    return found, labels


@dataclass
class Tally:
    """Sums over images. mIoU is the mean over the classes that their labels show, in percent."""

    labelling: Labelling
    sums: Tensor | None = None

    def add(self, found: Tensor, labels: Tensor) -> None:
        how = self.labelling
        if how.kind == "regression":
            part = metrics.depth_sums(found, labels)
        else:
            hidden = torch.isin(found, torch.tensor(how.hidden, dtype=found.dtype))
            found = found if how.background is None else found.masked_fill(hidden, how.background)
            part = metrics.confusion_matrix(found.flatten(), labels.flatten(), how.count)
        self.sums = part if self.sums is None else self.sums + part

    @property
    def measure(self) -> str:
        return MEASURES[self.labelling.kind]

    def by_class(self) -> dict[int, float]:
        """The IoU of each class that the labels show."""
        if self.sums is None or self.labelling.kind == "regression":
            return {}
        ious, shown = metrics.class_iou(self.sums).tolist(), self.sums.sum(1).nonzero().flatten().tolist()
        wanted = [each for each in shown if each >= (self.labelling.first or 0)] or shown
        return {each: 100 * ious[each] for each in wanted}

    def value(self) -> float:
        if self.sums is None or not self.sums.any():
            return math.nan
        if self.labelling.kind == "regression":
            return metrics.depth_errors(self.sums)[self.measure]
        ious = self.by_class().values()
        return 100 * metrics.accuracy(self.sums) if self.measure == "accuracy" else sum(ious) / len(ious)

    def merit(self) -> float:
        """Above 0, and more is better."""
        value = self.value()
        return 1.0 if math.isnan(value) else 1 / (value + 1e-9) if self.labelling.kind == "regression" else value + 1e-9


def score(cl: densecl.Learner, head: str, windows: Windows) -> Tally:
    tally = Tally(windows.labelling)
    for entry in windows.entries:
        tally.add(*predict(cl, head, windows, entry))
    return tally


def has_labels(windows: Windows, entry: Entry) -> bool:
    labelling = windows.labelling
    return any(labelling.kind == "regression" or labelling.ids.get(each, VOID) != VOID for each in entry.values)
