"""Decoding every example once, before any training, into arrays that are memory-mapped from then on."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.lib.format import open_memmap
from PIL import Image

from densecl import DenseCLError

from ..progress import shown
from ..storage import claimed, replacing
from .readers import Split

Size = tuple[int, int]


def decoded(split: Split, size: Size, folder: Path, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Images as (N, H, W, 3) bytes, and their targets."""
    paths = folder / "images.npy", folder / "targets.npy"
    with claimed(folder):
        if not all(path.exists() for path in paths):
            with replacing(paths[0]) as images, replacing(paths[1]) as targets:
                _fill((images, targets), split, size, label)
    return np.load(paths[0], mmap_mode="r"), np.load(paths[1], mmap_mode="r")


def _fill(paths: tuple[Path, Path], split: Split, size: Size, label: str) -> None:
    count, first = len(split.examples), _resized(*split.examples[0](), size)
    needed = count * sum(part.nbytes for part in first)
    if needed > shutil.disk_usage(paths[0].parent).free:  # a full disk would crash a write to mapped memory
        raise DenseCLError(f"{label} needs {needed / 1e9:.1f} GB of free space in {paths[0].parent}.")
    images, targets = (
        open_memmap(path, "w+", part.dtype, (count, *part.shape)) for path, part in zip(paths, first, strict=True)
    )

    def store(row: int) -> None:
        images[row], targets[row] = _resized(*split.examples[row](), size)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for _ in shown(pool.map(store, range(count)), label, count):
            pass
    images.flush()
    targets.flush()


def _resized(image: Image.Image, target: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
    if target.ndim:  # the pixel under each new pixel's centre
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(target.shape, size, strict=True)
        )
        target = target[np.ix_(rows, columns)]
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)), target
