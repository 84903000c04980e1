"""Decoding every example once, before any training, into arrays that are memory-mapped from then on."""

import contextlib
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0

from densecl import DenseCLError

from ..storage import claimed, replacing
from .decoding import in_threads, pixel_digest
from .pictures import pixels, resized
from .rasters import Span, slices
from .readers import Split

Size = tuple[int, int]


class Arrays(NamedTuple):
    """Each has a row for a picture, or for a slice of a volume.

    Attributes:
        images: (N, H, W, bands), as bytes or from 0 to 1.
        sources: The number of the row's example, and that example's `pixel_digest`.
    """

    images: np.ndarray
    targets: np.ndarray
    sources: np.ndarray


class NeedsRange(Exception):
    """An image has more than 8 bits."""


def decoded(split: Split, size: Size, folder: Path, label: str, span: Span | None = None) -> Arrays:
    """`span` has the values of black and white in images of more than 8 bits."""
    paths = [folder / f"{name}.npy" for name in Arrays._fields]
    with claimed(folder), contextlib.ExitStack() as stack:
        if not all(path.exists() for path in paths):
            # The last file to be put in place says that the others are whole.
            partials = [stack.enter_context(replacing(path)) for path in reversed(paths)][::-1]
            _fill([stack.enter_context(each.open("wb")) for each in partials], split, size, label, span)
    return Arrays(*(np.load(path, mmap_mode="r") for path in paths))


def _fill(files: list[BinaryIO], split: Split, size: Size, label: str, span: Span | None) -> None:
    def rows_of(number: int) -> list[tuple[np.ndarray, ...]]:
        picture, target = split.examples[number]()
        image = pixels(picture)
        source = np.array([number, pixel_digest(image)], np.int64)
        if span:
            low, high = (0, 255) if image.dtype == np.uint8 else span
            image = np.nan_to_num((image.astype(np.float32) - low) / (high - low), posinf=1, neginf=0)
        elif image.dtype != np.uint8:
            raise NeedsRange
        if image.ndim != max(3, target.ndim + 1):
            raise DenseCLError(f"{split.images[number]} is a volume, and class folders take flat images.")
        return [(*resized(*each, size), source) for each in slices(image, target, split.images[number])]

    first, count = rows_of(0)[0], 0
    needed, folder = len(split.examples) * sum(part.nbytes for part in first), Path(files[0].name).parent
    if needed > shutil.disk_usage(folder).free:
        raise DenseCLError(f"{label} needs {needed / 1e9:.1f} GB of free space in {folder}.")
    _write_headers(files, first, count)
    for path, rows in zip(split.images, in_threads(rows_of, range(len(split.examples)), label), strict=True):
        if (bands := rows[0][0].shape[-1]) != first[0].shape[-1]:
            raise DenseCLError(f"{path} has {bands} bands, but {split.images[0]} has {first[0].shape[-1]}.")
        count += len(rows)
        for row in rows:
            for file, part in zip(files, row, strict=True):
                file.write(part.tobytes())
    _write_headers(files, first, count)


def _write_headers(files: list[BinaryIO], row: tuple[np.ndarray, ...], count: int) -> None:
    """NumPy leaves room in a header for its count to grow."""
    for file, part in zip(files, row, strict=True):
        file.seek(0)
        header = {"descr": dtype_to_descr(part.dtype), "fortran_order": False, "shape": (count, *part.shape)}
        write_array_header_1_0(file, header)
