"""The labels of the new and of the old data, as the options and the model's own predictions settle them."""

import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from densecl import DenseCLError

from ..data.samples import IGNORED
from ..data.targets import VOID
from .background import with_background
from .job import Job, targets_of
from .matching import Matched, Matcher, for_new_head
from .preprocessing import Preprocessing
from .probe import Shape
from .scoring import has_labels, predict
from .store import Data, evenly
from .windows import Labelling, Windows

LOOKED_AT = 16  # images on which the old model's predictions settle a doubt
NO_CLASS = -100  # the ignore_index where 255 is a class


@dataclass(frozen=True)
class Labeller:
    """`channels` are those that the job's head has now."""

    job: Job
    channels: int
    window: Shape
    preprocessing: Preprocessing

    def windows(self, data: Data, split: str, labelling: Labelling) -> Windows:
        """Without the images that are void throughout."""
        windows = Windows(data.store, getattr(data, split), self.window, self.preprocessing, labelling)
        if data.kind == "unlabelled":
            return windows
        if not (entries := [entry for entry in windows.entries if has_labels(windows, entry)]):
            raise DenseCLError(f"No {split} image in {data.folder} has a label that counts: all are void.")
        return windows.of(entries)

    def new(self, data: Data) -> Matched:
        options = self.job.options
        if data.kind == "regression":
            return Matched(Labelling(data.kind), {}, added=int(bool(options.new_head)))
        if options.new_head:
            voids = _voids(data, IGNORED, options.void)
            return _ignoring(for_new_head(data, voids, reduced=bool(options.reduce_labels)), None)
        void = self.job.notes.void if options.void is None else options.void
        strays = "Give --new-classes to grow the head, --new-head NAME to add one, or --void {value} to ignore it."
        matcher = dataclasses.replace(self._matcher(data, strays, void), grows=options.new_classes)
        matched = matcher.match(options.reduce_labels)
        count, files = matched.labelling.count, data.values()
        if options.void is None and void in files and count - matched.added <= void < count:
            raise DenseCLError(
                f"{files[void]} holds {void}, which was void so far. Give --void {void} if it still is, "
                "or --void 255 if it is a new class."
            )
        if set(matched.labelling.ids.values()) <= {0} and data.kind == "segmentation":
            raise DenseCLError(f"The masks in {data.folder} hold nothing but class 0 and void.")
        matched.labelling = with_background(matched, matcher, options.background)
        return _ignoring(matched, self.job.cl.heads[self.job.head].ignore_index)

    def old(self, data: Data, later: int) -> Matched:
        """The head is about to get `later` classes more."""
        options = self.job.options
        if data.kind in ("regression", "unlabelled"):
            return Matched(Labelling(targets_of(self.job.notes.kind)), self.job.notes.names)
        void = options.void if options.old_void is None else options.old_void
        if options.new_head and options.old_void is None and void in range(self.channels):
            void = None  # the new head's void is one of this head's classes
        strays = "Give --old-void {value} to ignore it, or --head if these images are for another head."
        matcher = dataclasses.replace(self._matcher(data, strays, self.job.notes.void, void), later=later)
        matched = matcher.match(None if options.new_head else options.reduce_labels)
        return _ignoring(matched, self.job.cl.heads[self.job.head].ignore_index, known=self.channels)

    def _matcher(self, data: Data, strays: str, *voids: int | None) -> Matcher:
        voids += (IGNORED,) if self.channels <= IGNORED else ()
        evidence = functools.cache(lambda: self._evidence(data))
        return Matcher(data, self.job.notes, self.channels, _voids(data, *voids), evidence, strays)

    def _evidence(self, data: Data) -> dict[int, Tensor]:
        first, values = int(self.job.notes.kind == "multilabel"), list(data.values())
        raw = Labelling(data.kind, {value: place for place, value in enumerate(values)}, first=first or None)
        windows = Windows(data.store, evenly(data.train, LOOKED_AT), self.window, self.preprocessing, raw)
        counts = torch.zeros(len(values), self.channels + 1, dtype=torch.long)
        for entry in windows.entries:
            found, labels = predict(self.job.cl, self.job.head, windows, entry)
            counts.index_put_((labels.flatten(), found.flatten() - first), torch.tensor(1), accumulate=True)
        return dict(zip(values, counts, strict=True))


def _voids(data: Data, *values: int | None) -> frozenset[int]:
    """A published data set's reader has marked its own."""
    return frozenset([VOID, *(each for each in values if each is not None and data.raw)])


def _ignoring(matched: Matched, index: int | None, known: int | None = None) -> Matched:
    """With the head's ignore `index`, unless it has none or a new class takes that id."""
    count = known or matched.labelling.count
    if index is None or index in range(count - matched.added, count):
        index = IGNORED if count <= IGNORED else NO_CLASS
    matched.labelling = dataclasses.replace(matched.labelling, ignored=index)
    return matched
