"""One reader for each layout on disk. A reader lists a split, and says how to decode each of its examples."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torchvision.datasets import Cityscapes
from torchvision.models.segmentation import FCN_ResNet50_Weights

from densecl import DenseCLError

from ..scenario import Task
from .listing import by_name, lines, listed, normal, paired, visible
from .pictures import VOID, class_ids, lined_up, metres, opened, packed, photo

Pairs = list[tuple[Path, Path]]
Decoded = tuple[Image.Image, np.ndarray]
SCALES, SMALLEST_SCALE = {"train": 15, "val": 5}, 0.6


@dataclass(frozen=True)
class Split:
    """`files` are all that the examples are read from. `stems` are the examples' file names, where each has a file."""

    classes: list[str]
    files: list[Path]
    examples: list[Callable[[], Decoded]]
    stems: Sequence[str] = ()


def masks(folder: Path, task: Task, split: str) -> Split:
    values = task.values or range(len(task.classes))
    table = {packed(255 if task.void is None else task.void): VOID}
    table |= {packed(value): index for index, value in enumerate(values)}
    if task.void is not None:
        table[packed(task.void)] = VOID  # a class may be named and still not count
    return _segmentation(_plain_pairs(folder, "masks", split), list(task.classes), table, task)


def depth(folder: Path, task: Task, split: str) -> Split:
    def convert(target: Image.Image, path: Path) -> np.ndarray:
        return metres(np.asarray(target.convert("RGB") if target.mode == "P" else target), task.scale or 1, path)

    return _dense(_plain_pairs(folder, "depth", split), [], convert, task)


def classes(folder: Path, task: Task, split: str) -> Split:
    def decode(path: Path, label: int) -> Decoded:
        return photo(ImageOps.exif_transpose(opened(path)), path), np.array(label, np.int16)

    names = [normal(path.name) for path in visible(folder / "train") if path.is_dir()]
    labelled = []
    for name, path in by_name(folder / split).items():
        if (label := name.partition("/")[0]) not in names:
            raise DenseCLError(f"{path} is not in a folder named like one of the classes in {folder / 'train'}.")
        labelled.append((path, names.index(label)))
    files = [path for path, _ in labelled]
    return Split(names, files, [functools.partial(decode, *each) for each in labelled], [path.stem for path in files])


def views(folder: Path, task: Task, split: str) -> Split:
    """CLASS/DEGREES.png, one object a class. The splits show the same views at different random scales."""

    def decode(path: Path, label: int, number: int) -> Decoded:
        image = photo(ImageOps.exif_transpose(opened(path)), path)
        scale = random.Random(f"{split} {label} {path.stem} {number}").uniform(SMALLEST_SCALE, 1)
        border = [round(side * (1 / scale - 1) / 2) for side in image.size]
        return ImageOps.expand(image, (border[0], border[1])), np.array(label, np.int16)

    found = [(name.partition("/")[0], path) for name, path in by_name(folder).items() if "/" in name]
    names = list(dict.fromkeys(label for label, _ in found))
    examples = [(path, names.index(label), number) for label, path in found for number in range(SCALES[split])]
    decoders: list[Callable[[], Decoded]] = [functools.partial(decode, *each) for each in examples]
    return Split(names, [path for _, path in found], decoders, [path.stem for path, _, _ in examples])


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
                return Image.fromarray(file["images"][row].T), metres(file["depths"][row].T, 1, frames)
        except (OSError, LookupError) as error:
            raise DenseCLError(f"Could not read {frames}: {error}") from error

    try:
        numbers = loadmat(str(splits))["trainNdxs" if split == "train" else "testNdxs"].ravel()
    except Exception as error:  # SciPy has many kinds
        raise DenseCLError(f"Could not read {splits}: {error}") from error
    return Split([], [frames, splits], [functools.partial(decode, int(number) - 1) for number in numbers])


READERS = {each.__name__: each for each in (masks, depth, classes, views, voc, context, cityscapes, ade20k, nyuv2)}


def _plain_pairs(folder: Path, targets: str, split: str) -> Pairs:
    if (folder / "images").is_dir():
        return paired(by_name(folder / "images"), by_name(folder / targets), listed(folder / f"{split}.txt"))
    return paired(by_name(folder / split / "images"), by_name(folder / split / targets))


def _segmentation(pairs: Pairs, names: list[str], table: dict[int, int], task: Task) -> Split:
    return _dense(pairs, names, lambda mask, path: class_ids(mask, table, path), task)


def _dense(pairs: Pairs, names: list[str], convert: Callable[[Image.Image, Path], np.ndarray], task: Task) -> Split:
    def decode(image_path: Path, target_path: Path) -> Decoded:
        image, target = lined_up(image_path, target_path, task.exif)
        return image, convert(target, target_path)

    files = [path for pair in pairs for path in pair]
    return Split(names, files, [functools.partial(decode, *pair) for pair in pairs], [path.stem for path in files[::2]])
