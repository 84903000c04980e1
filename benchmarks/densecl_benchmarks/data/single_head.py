"""Tasks that all train one head, which gains each task's new classes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from densecl import DenseCLError

from ..storage import fingerprint
from .samples import IGNORED, Samples, TaskData
from .targets import VOID


def on_one_head(tasks: Sequence[TaskData], *, disjoint: bool) -> list[TaskData]:
    """With `disjoint`, a task loses the training images that show a later task's class."""
    classes = list(dict.fromkeys(name for data in tasks for name in data.classes))
    if tasks[0].task.kind == "segmentation" and len(classes) > IGNORED:
        raise DenseCLError(f"The tasks have {len(classes)} classes in all, and one head takes {IGNORED} at most.")
    joined: list[TaskData] = []
    known = 0
    for data in tasks:
        places = [classes.index(name) for name in data.classes]
        channels = max(known, max(places, default=0) + 1)
        own = tuple(place for place in places if place >= known) or tuple(places)
        train, val = data.train, data.val
        if classes:
            train = _with_lookup(train, _renumbered(train.lookup, places))
            val = _with_lookup(val, train.lookup)
        complete = None
        if data.has_background:
            complete = np.array([*(classes.index(name) if name in classes else 0 for name in data.stored), IGNORED])
            val = _with_lookup(data.whole_val, complete)
            if disjoint:
                train = train[~train.showing((complete >= channels) & (complete != IGNORED))]
                if len(train) < 2:
                    raise DenseCLError(f"Nearly all images of task {data.task.name!r} show a later task's class.")
        changes = {"head": tasks[0].head, "classes": classes, "own": own, "channels": channels, "complete": complete}
        key = fingerprint(data.fingerprint, tasks[0].head, classes, channels, disjoint)
        joined.append(dataclasses.replace(data, train=train, val=val, fingerprint=key, **changes))  # type: ignore[arg-type]
        known = channels
    return joined


def as_known(samples: Samples, data: TaskData, channels: int) -> Samples:
    """With labels for all of the head's first `channels` classes, and not only for the task's own."""
    if data.complete is None:
        return samples
    return _with_lookup(samples, np.where((data.complete >= channels) & (data.complete != IGNORED), 0, data.complete))


def _renumbered(lookup: np.ndarray | None, places: list[int]) -> np.ndarray:
    assert lookup is not None
    inner = [place if place == VOID else places[place] for place in lookup[:-1]]
    return np.array([*inner, IGNORED])


def _with_lookup(samples: Samples, lookup: np.ndarray | None) -> Samples:
    return dataclasses.replace(samples, lookup=lookup)
