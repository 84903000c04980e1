"""From a task's files to its samples."""

import dataclasses
import fnmatch
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

import densecl
from densecl import DenseCLError

from ..scenario import Recipe, Task
from ..storage import claimed, contents, fingerprint, made_from, replacing, stamp
from .cache import NeedsRange, Size, decoded
from .decoding import check_apart, in_threads
from .pictures import pixels
from .rasters import Span, extremes, value_range
from .readers import READERS, Split
from .samples import IGNORED, Samples, TaskData, held_out
from .shifts import shifted
from .targets import VOID, check_palettes

GAP = 3  # frames left out before the `last` ones
DOMAIN = {"files": "*", "last": None, "shift": None}  # the keys that make a domain of a data set, and their defaults


class _Read(NamedTuple):
    split: Split
    samples: Samples
    key: str
    sources: np.ndarray

    def images_by_digest(self, samples: Samples) -> dict[int, Path]:
        return {digest: self.split.images[number] for number, digest in self.sources[samples.rows].tolist()}


def load(
    task: Task,
    root: Path,
    recipe: Recipe,
    cache: Path,
    *,
    holdout: bool = False,
    memo: dict[Any, Any] | None = None,
    bands: int | None = 3,
) -> TaskData:
    """Read and check every file of a task. With `holdout`, a fifth of the training split stands in for val.

    Tasks that are given the same `memo` read their common files once. With `bands=None`, any number will do.
    """
    height, width = recipe.size
    uncropped = round(height / recipe.crop), round(width / recipe.crop)
    memo = {} if memo is None else memo
    reading = msgspec.structs.replace(task, name="", steps=1, epochs=None, keep=(), part=(1, 1), copy=None, angles=())
    reading = msgspec.structs.replace(reading, **DOMAIN)
    wanted = [(reading, "train", uncropped), (reading, "train" if holdout or task.last else "val", recipe.size)]
    if unread := [key for key in dict.fromkeys(wanted) if key not in memo]:
        memo.update({key: _split(root, cache, task.name, *key) for key in unread})
        check_palettes(list(dict.fromkeys(path for key in wanted for path in memo[key].split.indexed)))
    splits: list[_Read] = [memo[key] for key in wanted]
    train, val = (_chosen(each, task) for each in splits)
    _check_bands(task, splits, bands)
    if wanted[1][1] == "val" and task.reader != "views":
        check_apart(splits[0].images_by_digest(train), splits[1].images_by_digest(val))
    if task.last:
        earlier = slice(max(0, len(train) - task.last - GAP))
        train, val = train[earlier], val[earlier] if holdout else val[-task.last :]
    if holdout:
        examples, places = np.unique(splits[0].sources[train.rows, 0], return_inverse=True)
        aside = held_out(len(examples))[places]  # a volume's slices stay together
        train, val = train[~aside], val[aside]
    train = train[task.part[0] - 1 :: task.part[1]]
    train, val = (shifted(each, task.shift) if len(each) else each for each in (train, val))
    whole_val, names = val, splits[0].split.classes
    if task.kind != "regression":
        names, lookup = _classes(task, names)
        train, val = (_relabelled(each, lookup, task) for each in (train, val))
    _check(task, train, val)
    domain = [(key, getattr(task, key)) for key, usual in DOMAIN.items() if getattr(task, key) != usual]
    identity = fingerprint(splits[0].key, splits[1].key, holdout, task.keep, task.part, *task.angles, *domain)
    own = tuple(range(len(names)))
    return TaskData(
        task, task.name, names, own, len(names) or 1, train, val, identity, splits[0].split.classes, whole_val
    )


def _split(root: Path, cache: Path, label: str, reading: Task, name: str, size: Size) -> _Read:
    folder, label = root / reading.folder, f"Reading {label} ({name})"
    split = READERS[reading.reader](folder, reading, name)
    if not split.examples:
        raise DenseCLError(f"The {name} split in {folder} is empty, or has neither a folder nor a {name}.txt.")
    try:
        how = {key: value for key, value in msgspec.structs.asdict(reading).items() if key not in DOMAIN}
        key = fingerprint(how, name, size, split.classes, [(ascii(f.parent.name), stamp(f)) for f in split.files])
        key = made_from(cache / key, contents(split.files, cache)).name  # a copy can keep a file's size and time
    except OSError as error:
        raise DenseCLError(f"Could not read {error.filename}: {error.strerror}.") from error
    try:
        arrays = decoded(split, size, cache / key, label)
    except NeedsRange:
        span = _range(READERS[reading.reader](folder, reading, "train"), cache) or _range(split, cache) or (0, 1)
        arrays = decoded(split, size, cache / (key := fingerprint(key, span)), label, span)
    return _Read(split, Samples(arrays.images, arrays.targets, np.arange(len(arrays.images))), key, arrays.sources)


def _range(split: Split, cache: Path) -> Span | None:
    """Of the images that have more than 8 bits."""
    note = cache / f"range-{contents(split.files, cache)}"
    if not note.exists():
        found = in_threads(lambda example: extremes(pixels(example()[0])), split.examples, "Finding the range")
        spans = [each for each in found if each]
        with claimed(cache), replacing(note) as partial:
            partial.write_bytes(msgspec.json.encode(value_range(spans) if spans else None))
    return msgspec.json.decode(note.read_bytes(), type=Span | None)  # type: ignore[no-any-return, call-overload]


def _check_bands(task: Task, reads: list[_Read], bands: int | None) -> None:
    for read in reads:
        if (count := read.samples.images.shape[-1]) != (bands := bands or count):
            raise DenseCLError(f"{read.split.images[0]} has {count} bands, but task {task.name!r} takes {bands}.")


def _chosen(read: _Read, task: Task) -> Samples:
    """The examples whose file names fit the task's `files` and `angles`."""

    def fits(stem: str) -> bool:
        ending = re.search(r"\d{1,3}$", stem)
        at_angle = not task.angles or (ending is not None and int(ending[0]) in task.angles)
        return at_angle and fnmatch.fnmatchcase(stem, task.files.removeprefix("!")) != task.files.startswith("!")

    stems = read.split.stems or [""] * len(read.split.examples)
    return read.samples[np.array(list(map(fits, stems)))[read.sources[:, 0]]]


def _classes(task: Task, names: list[str]) -> tuple[list[str], np.ndarray]:
    """The task's class names, and its class for each id. In a mask, the classes left out become class 0."""
    for each in task.keep:
        densecl.check_choice("class", each, range(len(names)) if isinstance(each, int) else names)
    kept = [each if isinstance(each, int) else names.index(each) for each in task.keep] or list(range(len(names)))
    other = ["other"] if task.keep and task.kind == "segmentation" else []
    lookup = np.full(len(names) + 1, 0 if other else VOID)
    lookup[kept], lookup[VOID] = len(other) + np.arange(len(kept)), IGNORED
    chosen = other + [names[index] for index in kept]
    if len(chosen) < 2 or (task.kind == "segmentation" and len(chosen) > IGNORED):
        raise DenseCLError(f"Task {task.name!r} has {len(chosen)} classes. Choose 2 to {IGNORED} with `keep`.")
    return chosen, lookup


def _relabelled(samples: Samples, lookup: np.ndarray, task: Task) -> Samples:
    """With `keep`, only the images that show one of the task's classes."""
    samples = dataclasses.replace(samples, lookup=lookup)
    if not task.keep:
        return samples
    wanted = np.append(lookup[:VOID] > (0 if task.kind == "segmentation" else VOID), False)
    return samples[samples.showing(wanted)]


def _check(task: Task, train: Samples, val: Samples) -> None:
    if len(train) < 2 or not len(val):
        raise DenseCLError(f"Task {task.name!r} has only {len(train)} training and {len(val)} validation images.")
    for name, samples in (("training", train), ("validation", val)):
        labels = (batch.labels() for batch in samples.batches(64))
        if task.kind == "regression" and all(np.isnan(each).all() for each in labels):
            raise DenseCLError(f"No {name} depth map of task {task.name!r} has a reading.")
        if task.kind == "segmentation" and all(np.isin(each, (0, IGNORED)).all() for each in labels):
            raise DenseCLError(
                f"The {name} masks of task {task.name!r} hold nothing but class 0 and void, which is 255 by default. "
                "For binary masks, set values = [0, 255]."
            )
