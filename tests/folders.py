"""Tiny data sets on disk."""

import numpy as np
from PIL import Image

SIDE = 32


def save(path, pixels, **options):
    """A validation image gets one pixel changed, since a copy of a training image is refused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.parent.parts[-2:] == ("val", "images") and isinstance(pixels, np.ndarray):
        pixels = pixels.copy()
        pixels[-1, -1] ^= 1
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def stripes(*values, dtype=np.uint8, width=SIDE):
    """Equal vertical stripes."""
    return np.array(values, dtype)[np.arange(width) * len(values) // width][None].repeat(SIDE, 0)


def paletted(ids):
    mask = Image.fromarray(ids)
    mask.putpalette([(37 * index) % 256 for index in range(768)])
    return mask


def photo(seed=0, width=SIDE):
    return np.random.default_rng(seed).integers(256, size=(SIDE, width, 3), dtype=np.uint8)


def plain(root, target, kind="masks", count=2):
    for split in ("train", "val"):
        for index in range(count):
            save(root / split / "images" / f"{index}.png", photo(index))
            save(root / split / kind / f"{index}.png", target)


def learnable(root, count=8):
    """Masks and depths that follow from the colours."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for index in range(count):
            ids = random.integers(3, size=(2, 2), dtype=np.uint8).repeat(SIDE // 2, 0).repeat(SIDE // 2, 1)
            save(root / split / "images" / f"{index}.png", 255 * np.eye(3, dtype=np.uint8)[ids])
            save(root / split / "masks" / f"{index}.png", ids)
            save(root / split / "depth" / f"{index}.png", 1000 + 500 * ids.astype(np.uint16))
