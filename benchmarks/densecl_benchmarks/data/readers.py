"""One reader for each layout on disk. A reader lists a split, and says how to decode each of its examples."""

import functools
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torchvision.datasets import Cityscapes
from torchvision.models.segmentation import FCN_ResNet50_Weights

from densecl import DenseCLError

from ..scenario import Task
from .layouts import inside, plain_pairs
from .listing import Pairs, by_name, lines, listed, normal, paired, stem, visible
from .pictures import Picture, lined_up, pixels, upright
from .targets import COLOUR, VOID, class_ids, metres, packed

Decoded = tuple[Picture, np.ndarray]
SCALES, SMALLEST_SCALE = {"train": 15, "val": 5}, 0.6


@dataclass(frozen=True)
class Split:
    """One split's examples, not yet decoded.

    Attributes:
        files: All that they are read from.
        images: Each one's image file. `stems` are the names that a task's `files` and `angles` are matched with.
        indexed: The masks in which a palette's indices would be the ids.
    """

    classes: list[str]
    files: list[Path]
    examples: list[Callable[[], Decoded]]
    images: Sequence[Path]
    stems: Sequence[str] = ()
    indexed: Sequence[Path] = ()


def masks(folder: Path, task: Task, split: str) -> Split:
    values = task.values or range(len(task.classes))
    table = {packed(255 if task.void is None else task.void): VOID}
    table |= {packed(value): index for index, value in enumerate(values)}
    if task.void is not None:
        table[packed(task.void)] = VOID  # a class may be named and still not count
    return _segmentation(plain_pairs(folder, "masks", split), list(task.classes), table, task)


def depth(folder: Path, task: Task, split: str) -> Split:
    pairs = plain_pairs(folder, "depth", split)
    return dense(pairs, [], lambda target, path: metres(target, task.scale or 1, path), task.exif)


def classes(folder: Path, task: Task, split: str) -> Split:
    train, own = inside(folder, "train") or folder / "train", inside(folder, split)
    names = [normal(path.name) for path in visible(train) if path.is_dir()]
    found = []
    for name, path in by_name(own).items() if own else ():
        if (label := name.partition("/")[0]) not in names:
            raise DenseCLError(f"{path} is not in a folder named like one of the classes in {train}.")
        found.append((path, names.index(label)))
    return labelled(found, names)


def labelled(found: list[tuple[Path, int]], names: list[str]) -> Split:
    """Images with one class each."""

    def decode(path: Path, label: int) -> Decoded:
        return upright(path), np.array(label, np.int16)

    files = [path for path, _ in found]
    return Split(names, files, [functools.partial(decode, *each) for each in found], files, list(map(stem, files)))


def views(folder: Path, task: Task, split: str) -> Split:
    """One object a class. The splits show the same views at different random scales."""

    def decode(label: str, angle: str, path: Path, number: int) -> Decoded:
        image = pixels(upright(path))
        scale = random.Random(f"{split} {names.index(label)} {angle} {number}").uniform(SMALLEST_SCALE, 1)
        borders = [(round(side * (1 / scale - 1) / 2),) * 2 for side in image.shape[:-1]]
        return np.pad(image, [*borders, (0, 0)]), np.array(names.index(label), np.int16)

    found = object_views(folder)
    names = list(dict.fromkeys(label for label, _, _ in found))
    examples = [(*view, number) for view in found for number in range(SCALES[split])]
    decoders: list[Callable[[], Decoded]] = [functools.partial(decode, *each) for each in examples]
    images, angles = [path for _, _, path, _ in examples], [angle for _, angle, _, _ in examples]
    return Split(names, [path for _, _, path in found], decoders, images, angles)


def object_views(folder: Path) -> list[tuple[str, str, Path]]:
    """Each view's class, angle and file, from CLASS/DEGREES.png or from COIL's own names, such as obj1__0.png."""
    files = by_name(folder)
    matches = ((re.fullmatch(r"obj(\d+)__(\d+)", stem(path)), path) for path in files.values())
    if coil := sorted((int(match[1]), int(match[2]), path) for match, path in matches if match):
        step = 5 if any(view % 5 for _, view, _ in coil) else 1  # COIL-20 counts its views, and COIL-100 degrees
        return [(f"obj{number:02}", f"{step * view:03}", path) for number, view, path in coil]
    return [(name.partition("/")[0], stem(path), path) for name, path in files.items() if "/" in name]


def voc(folder: Path, task: Task, split: str) -> Split:
    lists = folder / "ImageSets" / "Segmentation"
    images, targets = by_name(folder / "JPEGImages"), by_name(folder / "SegmentationClass")
    names = listed(lists / f"{split}.txt")
    if task.sbd and split == "train":
        sbd = folder / task.sbd
        extra = by_name(sbd / "cls", suffixes={".mat"})
        images, targets = by_name(sbd / "img") | images, extra | targets
        names = sorted({*names, *extra} - set(listed(lists / "val.txt")))  # SBD holds most of VOC's val images
    categories = ["background", *FCN_ResNet50_Weights.DEFAULT.meta["categories"][1:]]
    table = {index: index for index in range(len(categories))} | {255: VOID}
    return _segmentation(paired(images, targets, names), categories, table, task)


def context(folder: Path, task: Task, split: str) -> Split:
    entries = [line.partition(":") for line in lines(folder / "labels.txt")]
    if not all(value.isdecimal() and name for value, _, name in entries):
        raise DenseCLError(f"Each line of {folder / 'labels.txt'} must be like '2: aeroplane'.")
    table = {0: VOID} | {int(value): index for index, (value, _, _) in enumerate(entries)}
    names = listed(folder / "ImageSets" / "Main" / f"{split}.txt")
    pairs = paired(by_name(folder / "JPEGImages"), by_name(folder / "trainval", suffixes={".mat"}), names)
    return _segmentation(pairs, [name.strip() for _, _, name in entries], table, task)


def cityscapes(folder: Path, task: Task, split: str) -> Split:
    images = by_name(folder / "leftImg8bit" / split, "_leftImg8bit")
    pairs = paired(images, by_name(folder / "gtFine" / split, "_gtFine_labelIds"))
    table = {each.id: VOID if each.ignore_in_eval else each.train_id for each in Cityscapes.classes}
    return _segmentation(pairs, [each.name for each in Cityscapes.classes if not each.ignore_in_eval], table, task)


def ade20k(folder: Path, task: Task, split: str) -> Split:
    part = {"train": "training", "val": "validation"}[split]
    pairs = paired(by_name(folder / "images" / part), by_name(folder / "annotations" / part))
    names = [line.rpartition("\t")[2].strip() for line in lines(folder / "objectInfo150.txt")[1:]]
    return _segmentation(pairs, names, {0: VOID} | {index + 1: index for index in range(len(names))}, task)


def nyuv2(folder: Path, task: Task, split: str) -> Split:
    from scipy.io import loadmat

    try:
        import h5py
    except ImportError as error:
        raise DenseCLError(
            "NYUv2's .mat file needs h5py, which has no build for Python 3.15. "
            'On Python 3.14, run pip install ".[h5py]" in the clone.'
        ) from error

    frames, splits = folder / "nyu_depth_v2_labeled.mat", folder / "splits.mat"

    def decode(row: int) -> Decoded:
        try:
            with h5py.File(frames) as file:  # MATLAB's axes are reversed
                return file["images"][row].T, metres(file["depths"][row].T, 1, frames)
        except (OSError, LookupError) as error:
            raise DenseCLError(f"Could not read {frames}: {error}") from error

    try:
        numbers = loadmat(str(splits))["trainNdxs" if split == "train" else "testNdxs"].ravel()
    except Exception as error:  # SciPy has many kinds
        raise DenseCLError(f"Could not read {splits}: {error}") from error
    examples: list[Callable[[], Decoded]] = [functools.partial(decode, int(number) - 1) for number in numbers]
    return Split([], [frames, splits], examples, [frames / f"frame {number}" for number in numbers])


READERS = {each.__name__: each for each in (masks, depth, classes, views, voc, context, cityscapes, ade20k, nyuv2)}


def _segmentation(pairs: Pairs, names: list[str], table: dict[int, int], task: Task) -> Split:
    return dense(pairs, names, lambda mask, path: class_ids(mask, table, path), task.exif, ids=max(table) < COLOUR)


def dense(
    pairs: Pairs,
    names: list[str],
    convert: Callable[[Picture, Path], np.ndarray],
    exif: str | None,
    *,
    ids: bool = False,
) -> Split:
    """Images with a target for each pixel. `ids` says that the targets are masks, and not read by their colours."""

    def decode(image_path: Path, target_path: Path) -> Decoded:
        image, target = lined_up(image_path, target_path, exif)
        return image, convert(target, target_path)

    files = [path for pair in pairs for path in pair]
    examples: list[Callable[[], Decoded]] = [functools.partial(decode, *pair) for pair in pairs]
    return Split(names, files, examples, files[::2], list(map(stem, files[::2])), files[1::2] if ids else ())
