"""Decoding and checking every example once, into a file of its own, so that memory does not grow with their number."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from densecl import DenseCLError

from ..data.decoding import BLANK, check_apart, in_threads, pixel_digest
from ..data.pictures import pixels, resized
from ..data.rasters import Span, extremes, slices
from ..data.readers import Split
from ..data.samples import held_out
from ..data.targets import VOID, check_palettes
from ..storage import claimed, replacing
from .datasets import Listing
from .preprocessing import Preprocessing, Values

MOST_VALUES = 4096  # in one mask
MOST_HELD_OUT = 200


class Entry(msgspec.Struct, gc=False):
    """An image, a volume, or one slice of a volume.

    Attributes:
        file: The stem of its arrays in the store.
        image, target: The files that it came from.
        values: Those in its mask, whose stored array has their places. A depth map with a reading has (0,).
        own: The mean and the standard deviation of each band.
    """

    file: str
    image: str
    target: str
    slice: int | None
    shape: tuple[int, ...]
    values: tuple[int, ...]
    digest: int
    span: Span | None
    own: tuple[Values, Values]

    @property
    def label(self) -> str:
        return Path(self.image).name + ("" if self.slice is None else f", slice {self.slice}")


@dataclass(frozen=True)
class Data:
    """A decoded data set. `given` says whether the folder itself named the validation images."""

    folder: Path
    kind: str
    names: dict[int, str]
    raw: bool
    store: Path
    train: list[Entry]
    val: list[Entry]
    given: bool

    def values(self, *, training: bool = False) -> dict[int, str]:
        """Each value in the masks, with the first file that holds it."""
        entries = self.train if training else self.train + self.val
        return dict(sorted({value: entry.target for entry in reversed(entries) for value in entry.values}.items()))


@dataclass(frozen=True)
class Format:
    """What the model takes."""

    bands: int
    axes: int
    preprocessing: Preprocessing


def stored(listing: Listing, store: Path, form: Format, *, most: int | None = None) -> Data:
    """Of each split, at most so many evenly spaced examples are read."""
    splits = {"train": listing.train, "val": listing.val or Split([], [], [], [])}
    if not listing.train.examples:
        raise DenseCLError(f"{listing.folder} has no training images.")
    with claimed(store):
        if not (index := store / "index.json").exists():
            check_palettes([path for split in splits.values() for path in split.indexed])
            found = [_fill(split, name, listing, store, form, most) for name, split in splits.items()]
            with replacing(index) as partial:
                partial.write_bytes(msgspec.json.encode(found))
    train, val = msgspec.json.decode(index.read_bytes(), type=list[list[Entry]])
    check_apart(*({entry.digest: Path(entry.image) for entry in each} for each in (train, val)))
    data = Data(listing.folder, listing.kind, listing.names, listing.raw, store, train, val, given=bool(val))
    if not val and listing.kind != "unlabelled":
        train, val = set_aside(train)
    return dataclasses.replace(data, train=train, val=val)


def set_aside(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Those to train on, and about a fifth to score. An image's copies and slices all go the same way."""
    keys = [entry.image if entry.digest == BLANK else entry.digest for entry in entries]
    images = list(dict.fromkeys(keys))
    chosen = np.flatnonzero(held_out(len(images))) if len(images) > 1 else np.arange(0)
    aside = {images[place] for place in evenly(chosen.tolist(), MOST_HELD_OUT)}
    # A class that only those images show could not be learned.
    taught = {value for key, entry in zip(keys, entries, strict=True) if key not in aside for value in entry.values}
    for key, entry in zip(keys, entries, strict=True):
        if key in aside and not taught.issuperset(entry.values) and len(aside) > 1:
            aside.remove(key)
            taught.update(entry.values)
    train, val = ([e for key, e in zip(keys, entries, strict=True) if (key in aside) == side] for side in (False, True))
    return train, val


def evenly[Each](items: list[Each], most: int | None) -> list[Each]:
    return items if most is None or len(items) <= most else [items[each * len(items) // most] for each in range(most)]


def _fill(split: Split, name: str, listing: Listing, store: Path, form: Format, most: int | None) -> list[Entry]:
    paired = len(split.files) == 2 * len(split.images) and listing.kind != "classification"

    def write(number: int) -> list[Entry]:
        path, (picture, target) = split.images[number], split.examples[number]()
        image = _with_bands(pixels(picture, None if form.preprocessing.bands else form.bands), path, form)
        if listing.kind == "unlabelled" and image.ndim == 4:
            target = np.broadcast_to(target, image.shape[:-1])
        if image.ndim - 1 not in (form.axes, 3 if target.ndim else 2):
            raise DenseCLError(f"{path} has {image.ndim - 1} axes, but the model takes {form.axes}.")
        if image.ndim - 1 < form.axes:
            raise DenseCLError(f"{path} is a flat image, but the model takes volumes.")
        parts = slices(image, target, path) if form.axes == 2 else [(image, target)]
        files = [_printable(each) for each in (path, split.files[2 * number + 1] if paired else path)]
        facts, entries = (pixel_digest(image), extremes(image), _moments(image)), []
        for place, part in enumerate(parts):
            values, labels = resized(*part, form.preprocessing.size_for(part[0].shape[:-1]))
            found, labels = _indexed(labels, listing.kind, files[1])
            file, which = f"{name}-{number}-{place}", place if len(parts) > 1 else None
            np.save(store / f"{file}-image.npy", np.ascontiguousarray(values))
            np.save(store / f"{file}-target.npy", labels)
            entries.append(Entry(file, files[0], files[1], which, values.shape[:-1], found, *facts))
        return entries

    numbers = evenly(list(range(len(split.examples))), most)
    return [each for part in in_threads(write, numbers, f"Reading {listing.folder.name} ({name})") for each in part]


def _printable(path: Path) -> str:
    return str(path).encode(errors="replace").decode()


def _with_bands(image: np.ndarray, path: Path, form: Format) -> np.ndarray:
    count, chosen = image.shape[-1], form.preprocessing.bands
    if chosen and max(chosen) >= count:
        raise DenseCLError(f"{path} has {count} bands, so it has no band {max(chosen) + 1}.")
    if not chosen and count != form.bands:
        fix = " Choose some with --bands." if count > form.bands else ""
        raise DenseCLError(f"{path} has {count} bands, but the model takes {form.bands}.{fix}")
    return image[..., list(chosen)] if chosen else image


def _moments(image: np.ndarray) -> tuple[Values, Values]:
    bands = [band[np.isfinite(band)] for band in np.moveaxis(image, -1, 0)]
    moments = [(float(band.mean()), float(band.std()) or 1.0) if band.size else (0.0, 1.0) for band in bands]
    return tuple(mean for mean, _ in moments), tuple(std for _, std in moments)


def _indexed(target: np.ndarray, kind: str, file: str) -> tuple[tuple[int, ...], np.ndarray]:
    if kind == "regression":
        return (0,) if np.isfinite(target).any() else (), target
    if kind == "unlabelled":
        return (VOID,), np.array(0, np.uint8)
    values = np.unique(target)
    if len(values) > MOST_VALUES:
        raise DenseCLError(f"{file} holds {len(values)} different values, so it is no mask of classes.")
    return tuple(values.tolist()), np.asarray(np.searchsorted(values, target), np.min_scalar_type(len(values)))
