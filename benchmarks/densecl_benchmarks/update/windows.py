"""Stored examples as batches of one size. Larger images are cut into windows, and smaller ones are padded."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.pictures import resized
from ..data.samples import IGNORED
from ..data.targets import VOID
from .preprocessing import Preprocessing
from .probe import Shape
from .store import Entry

ON_A_CLASS = 1 / 3  # the share of training windows that are put around a class, so that small ones are seen
Place = tuple[slice, ...]


@dataclass(frozen=True)
class Labelling:
    """What a data set's values mean to a head.

    Attributes:
        ids: Each value's class id, or `VOID`.
        count: The number of ids.
        first: For a head whose channels each say yes or no, the id of the first.
        background, hidden: A class that also stands for others, which these masks never name.
        ignored: The head's `ignore_index`.
    """

    kind: str
    ids: dict[int, int] = field(default_factory=dict)
    count: int = 0
    first: int | None = None
    background: int | None = None
    hidden: tuple[int, ...] = ()
    ignored: int = IGNORED

    def target(self, labels: Tensor) -> Tensor:
        """A batch of ids or depths, as `cl.loss` takes it."""
        if self.kind == "regression":
            return labels
        if self.first is None:
            return labels.masked_fill(labels == VOID, self.ignored)
        channels = [(labels == each).float() for each in range(self.first, self.count)]
        for each in self.hidden:  # only "yes" is known of them, and these masks never say it
            channels[each - self.first] = torch.full_like(channels[0], torch.nan)
        return torch.stack(channels, 1).masked_fill_((labels == VOID)[:, None], torch.nan)


@dataclass(frozen=True)
class Windows:
    store: Path
    entries: Sequence[Entry]
    window: Shape
    preprocessing: Preprocessing
    labelling: Labelling

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: np.ndarray) -> Windows:
        return self.of([self.entries[row] for row in index])

    def of(self, entries: Sequence[Entry]) -> Windows:
        return dataclasses.replace(self, entries=entries)

    def arrays(self, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
        """The stored image and target, mapped only for as long as they are held."""
        image, target = (np.load(self.store / f"{entry.file}-{each}.npy", "r") for each in ("image", "target"))
        if self.labelling.kind == "classification":
            return resized(np.asarray(image), target, self.window)
        return image, target if target.ndim else np.broadcast_to(target, entry.shape)

    def labels(self, entry: Entry, stored: np.ndarray) -> Tensor:
        if self.labelling.kind == "regression":
            return torch.tensor(np.asarray(stored), dtype=torch.float32)
        return torch.tensor(np.array([self.labelling.ids.get(value, VOID) for value in entry.values])[stored])

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """A random window of each, by torch's global generator."""
        cuts = []
        for entry in self.entries:
            arrays = self.arrays(entry)
            cuts.append(self._cut(entry, arrays, self._random_place(entry, arrays[1])))
        images, targets = self.stacked(cuts)
        return images.to(device), targets.to(device)

    def tiles(self, entry: Entry) -> Iterator[tuple[Place, Place, Tensor, Tensor]]:
        """Windows that cover an image: what each adds to it, where that lies in the window, its input and labels."""
        arrays = self.arrays(entry)
        starts = (range(0, side, step) for side, step in zip(arrays[0].shape, self.window, strict=False))
        for corner in itertools.product(*starts):
            sides = zip(corner, arrays[0].shape, self.window, strict=False)
            # The last window moves back into the image, and what it repeats does not count.
            ends = [(start, min(start + step, side), max(0, min(start, side - step))) for start, side, step in sides]
            inner = tuple(slice(start - moved, end - moved) for start, end, moved in ends)
            image, labels = self._cut(entry, arrays, tuple(slice(moved, end) for _, end, moved in ends))
            if labels.ndim:
                counted, labels = labels[inner], torch.full_like(labels, self._nothing)
                labels[inner] = counted
            yield tuple(slice(start, end) for start, end, _ in ends), inner, image, labels

    def tile_count(self) -> int:
        if self.labelling.kind == "classification":
            return len(self)
        return sum(math.prod(-(-a // b) for a, b in zip(e.shape, self.window, strict=True)) for e in self.entries)

    def batches(self, size: int) -> Batches:
        return Batches(self, size)

    @property
    def _nothing(self) -> float:
        return torch.nan if self.labelling.kind == "regression" else VOID

    def _random_place(self, entry: Entry, target: np.ndarray) -> Place:
        room = np.maximum(0, np.subtract(target.shape or self.window, self.window))
        corner = (torch.rand(len(room), dtype=torch.float64).numpy() * (room + 1)).astype(int)
        shown = [place for place, value in enumerate(entry.values) if self.labelling.ids.get(value, VOID) != VOID]
        if room.any() and len(shown) > 1 and torch.rand(()) < ON_A_CLASS:
            pixels = np.flatnonzero(target == shown[int(torch.randint(len(shown), ()))])
            pixel = np.unravel_index(pixels[int(torch.randint(len(pixels), ()))], target.shape)
            corner = np.clip(pixel - (torch.rand(len(room)).numpy() * self.window).astype(int), 0, room)
        return tuple(slice(start, start + side) for start, side in zip(corner, self.window, strict=True))

    def _cut(self, entry: Entry, arrays: tuple[np.ndarray, np.ndarray], place: Place) -> tuple[Tensor, Tensor]:
        values = torch.from_numpy(self.preprocessing.normalised(np.asarray(arrays[0][place]), entry.own))
        filled = tuple(map(slice, values.shape[:-1]))
        image = torch.zeros(values.shape[-1], *self.window)
        image[:, *filled] = values.movedim(-1, 0)
        if not arrays[1].ndim:
            return image, self.labels(entry, arrays[1])
        found = self.labels(entry, arrays[1][place])
        labels = found.new_full(self.window, self._nothing)
        labels[filled] = found
        return image, labels

    def stacked(self, cuts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        images, labels = map(torch.stack, zip(*cuts, strict=True))
        return images, self.labelling.target(labels)


@dataclass(frozen=True)
class Batches:
    """Every tile once, as a loader that can be read again."""

    windows: Windows
    size: int

    def __len__(self) -> int:
        return math.ceil(self.windows.tile_count() / self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        cuts = ((image, labels) for each in self.windows.entries for *_, image, labels in self.windows.tiles(each))
        yield from map(self.windows.stacked, itertools.batched(cuts, self.size, strict=False))
