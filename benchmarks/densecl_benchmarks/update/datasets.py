"""Telling which layout a folder has, and listing it with the readers."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from densecl import DenseCLError

from ..data.class_lists import ClassList, find_class_list, read_class_list
from ..data.layouts import inside, plain_pairs, role_folder
from ..data.listing import by_name, stem, visible
from ..data.pictures import Picture, upright
from ..data.readers import READERS, Decoded, Split, dense, labelled, object_views
from ..data.targets import COLOUR, VOID, class_ids, metres, spelled, stored_values
from ..scenario import Task

Kind = Literal["segmentation", "regression", "classification", "unlabelled"]
SIGNS = {
    "cityscapes": "leftImg8bit",
    "voc": "SegmentationClass",
    "context": "trainval",
    "ade20k": "objectInfo150.txt",
    "nyuv2": "nyu_depth_v2_labeled.mat",
}


@dataclass(frozen=True)
class Listing:
    """A data set before it is decoded.

    Attributes:
        names: The classes by their value in the decoded targets, if anything names them.
        raw: Whether those values are the files' own, and not a published data set's ids.
        class_list: The file that `names` are from.
    """

    folder: Path
    kind: Kind
    train: Split
    val: Split | None = None
    names: dict[int, str] = dataclasses.field(default_factory=dict)
    raw: bool = False
    class_list: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [*self.train.files, *(self.val.files if self.val else ()), *filter(None, [self.class_list])]


@dataclass(frozen=True)
class Reading:
    """How to read a folder. `wanted` settles it where the folder has targets of several kinds."""

    wanted: str
    exif: str | None
    scale: float | None
    class_list: Path | None = None


def list_folder(folder: Path, how: Reading) -> Listing:
    visible(folder)
    below = [each for each in (*folder.glob("VOCdevkit/VOC*"), *folder.glob("VOC2*")) if each.is_dir()]
    folder = below[0] if len(below) == 1 else folder
    for reader, sign in SIGNS.items():
        if (folder / sign).exists() and _is_the_published_one(folder, reader):
            return _published(folder, reader, how)
    if images := role_folder(folder, "images", "train"):
        roles = ("depth", "masks") if how.wanted == "regression" else ("masks", "depth")
        role = next((role for role in roles if role_folder(folder, role, "train")), None)
        return _unlabelled(folder, images) if role is None else (_masks if role == "masks" else _depth)(folder, how)
    if how.wanted != "classification":
        return _unlabelled(folder, folder)
    if inside(folder, "train"):
        return _published(folder, "classes", how)
    views = object_views(folder)
    names = list(dict.fromkeys(name for name, _, _ in views))
    split = labelled([(path, names.index(name)) for name, _, path in views], names)
    return (
        Listing(folder, "classification", split, names=dict(enumerate(names))) if views else _unlabelled(folder, folder)
    )


def _is_the_published_one(folder: Path, reader: str) -> bool:
    """Labelling tools export any classes in VOC's layout."""
    if reader == "voc":
        return re.fullmatch(r"VOC20\d\d", folder.resolve().name) is not None and not find_class_list(folder)
    return reader != "context" or (folder / "JPEGImages").exists()


def _published(folder: Path, reader: str, how: Reading) -> Listing:
    task = Task("data", reader, steps=1, exif=how.exif)  # type: ignore[arg-type]
    train, val = (READERS[reader](folder, task, split) for split in ("train", "val"))
    return Listing(folder, task.kind, train, val, dict(enumerate(train.classes)))


def _both(folder: Path, role: str, convert: Callable[[Picture, Path], np.ndarray], how: Reading) -> list[Split]:
    return [
        dense(plain_pairs(folder, role, each), [], convert, how.exif, ids=role == "masks") for each in ("train", "val")
    ]


def _masks(folder: Path, how: Reading) -> Listing:
    images = role_folder(folder, "images", "train") or folder
    path = how.class_list or find_class_list(folder, images.parent)
    known = read_class_list(path) if path else ClassList({}, {})
    greys = all((colour - COLOUR) % 0x010101 == 0 for colour in known.ids)

    def convert(mask: Picture, file: Path) -> np.ndarray:
        if known.ids and isinstance(mask, Image.Image) and (greys or mask.mode in ("P", "RGB", "RGBA")):
            if strays := sorted(set(np.unique(stored_values(mask, file, colours=True)).tolist()) - known.ids.keys()):
                raise DenseCLError(f"{file} holds {spelled(strays)}, which {path} gives to no class.")
            return class_ids(mask, known.ids, file)
        return stored_values(mask, file, colours=False)

    train, val = _both(folder, "masks", convert, how)
    if known.ids:
        train, val = (dataclasses.replace(each, indexed=()) for each in (train, val))
    return Listing(folder, "segmentation", train, val, known.names, raw=True, class_list=path)


def _depth(folder: Path, how: Reading) -> Listing:
    def convert(depth: Picture, path: Path) -> np.ndarray:
        stored = np.asarray(depth)
        found = metres(depth, how.scale or 1, path)
        if how.scale is None and stored.dtype.kind != "f":
            raise DenseCLError(f"{path} holds whole numbers. Give the value of one metre, such as --scale 1000.")
        return np.where(stored == 65535, np.float32("nan"), found)

    train, val = _both(folder, "depth", convert, how)
    return Listing(folder, "regression", train, val)


def _unlabelled(folder: Path, images: Path) -> Listing:
    def decode(path: Path) -> Decoded:
        return upright(path), np.array(VOID)

    if images == folder and (masks := role_folder(folder, "masks", "train")):
        raise DenseCLError(f"There is no folder 'images' beside {masks}.")
    files = list(by_name(images).values())
    if masks := next((path for path in files if "mask" in stem(path).lower() + path.parent.name.lower()), None):
        raise DenseCLError(f"{masks} looks like a mask. Put images and masks in two folders, 'images' and 'masks'.")
    examples: list[Callable[[], Decoded]] = [lambda path=path: decode(path) for path in files]  # type: ignore[misc]
    return Listing(folder, "unlabelled", Split([], files, examples, files))
