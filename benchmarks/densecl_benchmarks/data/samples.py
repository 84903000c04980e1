"""A task's examples, ready to be cut into batches."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..scenario import Task

IGNORED = 255
HELD_OUT = 5  # one in so many
MEAN, STD = (255 * torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def imagenet(bands: int) -> tuple[Tensor, Tensor]:
    """ImageNet's mean and standard deviation, from 0 to 255. Bands that are not its colours get their average."""
    mean, std = (torch.cat([each[: 3 * (bands >= 3)], each.mean().expand(bands, 1, 1)])[:bands] for each in (MEAN, STD))
    return mean, std


@dataclass(frozen=True)
class Samples:
    """Some rows of decoded arrays.

    Attributes:
        images: (N, H, W, bands), as bytes or from 0 to 1.
        targets: Class ids, or depth in metres.
        rows: The rows that belong to these samples.
        lookup: The task's class for each id. Its last entry is for void.
    """

    images: np.ndarray
    targets: np.ndarray
    rows: np.ndarray
    lookup: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> Samples:
        return dataclasses.replace(self, rows=self.rows[index])

    def labels(self) -> np.ndarray:
        targets = self.targets[self.rows]
        return targets if self.lookup is None else self.lookup[targets]

    def tensors(self, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Images with ImageNet's normalisation, and targets."""
        images = torch.from_numpy(self.images[self.rows]).to(device).permute(0, 3, 1, 2).contiguous().float()
        mean, std = (each.to(device) for each in imagenet(images.shape[1]))
        images = images if self.images.dtype == np.uint8 else images.mul_(255)
        return images.sub_(mean).div_(std), torch.from_numpy(self.labels()).to(device)

    def showing(self, wanted: np.ndarray) -> np.ndarray:
        """For each sample, whether its target holds an id that is True in `wanted`."""
        return np.array([wanted[self.targets[row]].any() for row in self.rows], bool)

    def batches(self, size: int) -> Iterator[Samples]:
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class TaskData:
    """A task, as it meets its head.

    Attributes:
        classes: The head's, once it has learned every task. `own` are the places of this task's.
        channels: The head's, once it has learned this task.
        fingerprint: Changes with the files and with the way they are read.
        stored: The classes by their id in the arrays.
        whole_val: With the images that show none of the task's classes.
        complete: In a class-incremental scenario, the `lookup` that labels the classes of all tasks.
    """

    task: Task
    head: str
    classes: list[str]
    own: tuple[int, ...]
    channels: int
    train: Samples
    val: Samples
    fingerprint: str
    stored: list[str]
    whole_val: Samples
    complete: np.ndarray | None = None

    @property
    def bands(self) -> int:
        return int(self.train.images.shape[-1])

    @property
    def has_background(self) -> bool:
        return bool(self.task.keep) and self.task.kind == "segmentation"


def held_out(count: int) -> np.ndarray:
    """Which of so many examples to set aside: in ten runs, since neighbouring files are often frames of one video."""
    return np.arange(count) * min(10 * HELD_OUT, count) // max(1, count) % HELD_OUT == 0


def normalisation() -> list[float]:
    """What `tensors` makes of a black and a white pixel."""
    pixels = np.array([0, 255], np.uint8).repeat(3).reshape(1, 1, 2, 3)
    return Samples(pixels, np.zeros(1, np.uint8), np.arange(1)).tensors(torch.device("cpu"))[0].flatten().tolist()
