"""Reading a small data set from a folder of images and a folder of masks or depth maps."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import TensorDataset
from torchvision.transforms.v2 import functional as transforms

from densecl import DenseCLError

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # ImageNet's
SUFFIXES = {".jpg", ".jpeg", ".png"}
Size = tuple[int, int]


def read_masks(folder: Path, size: Size, void: int = 255) -> TensorDataset:
    """`folder/images` with `folder/masks`, at (height, width). The id `void` becomes 255."""
    return _read(folder, "masks", size, lambda ids: torch.where(ids == void, 255, ids))


def read_depth(folder: Path, size: Size, steps_a_metre: float = 1000) -> TensorDataset:
    """`folder/images` with `folder/depth` in metres, at (height, width). Zero, for no reading, becomes NaN."""
    return _read(folder, "depth", size, lambda steps: torch.where(steps > 0, steps / steps_a_metre, torch.nan)[None])


def _read(folder: Path, kind: str, size: Size, convert: Callable[[Tensor], Tensor]) -> TensorDataset:
    targets = _files(folder / kind)
    pairs = []
    for stem, path in _files(folder / "images").items():
        if stem not in targets:
            raise DenseCLError(f"{path} has no file of the same name in {folder / kind}.")
        image, target = _open(path).convert("RGB"), _open(targets[stem])
        if image.size != target.size or len(target.getbands()) > 1:
            raise DenseCLError(f"{targets[stem]} must have one channel and the size of its image, {image.size}.")
        pixels = transforms.to_dtype(transforms.to_image(transforms.resize(image, list(size))), scale=True)
        values = np.array(target.resize(size[::-1], Image.Resampling.NEAREST), dtype=np.int64)
        pairs.append((transforms.normalize(pixels, MEAN, STD), convert(torch.from_numpy(values))))
    return TensorDataset(*(torch.stack(column).as_subclass(Tensor) for column in zip(*pairs, strict=True)))


def _files(folder: Path) -> dict[str, Path]:
    paths = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise DenseCLError(f"There are no JPEG or PNG files in {folder}.")
    files = {path.stem: path for path in paths}
    if twin := next((path for path in paths if files[path.stem] != path), None):
        raise DenseCLError(f"{twin} and {files[twin.stem].name} have the same name. Keep one.")
    return files


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            upright: Image.Image = ImageOps.exif_transpose(image)
            return upright
    except OSError as error:
        raise DenseCLError(f"Could not read {path}: {error}") from error
