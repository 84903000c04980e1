"""Reading photos, masks and depth maps as their makers meant them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from densecl import DenseCLError

VOID = -1
COLOUR = 1 << 24  # set in a packed colour, which tells black from the id 0


def opened(path: Path) -> Image.Image:
    try:
        if path.suffix.lower() == ".mat":
            return Image.fromarray(_matlab_labels(path))
        with Image.open(path) as picture:
            picture.load()
            return picture
    except Exception as error:  # each decoder has errors of its own
        raise DenseCLError(f"Could not read {path}: {error}") from error


def _matlab_labels(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    contents = loadmat(path, simplify_cells=True)
    return np.asarray(contents["GTcls"]["Segmentation"] if "GTcls" in contents else contents["LabelMap"], np.uint16)


def photo(picture: Image.Image, path: Path) -> Image.Image:
    if picture.mode.startswith("I;16"):  # converting would clip it
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise DenseCLError(f"{path} has 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
    return picture.convert("RGB")


def lined_up(image_path: Path, target_path: Path, exif: str | None) -> tuple[Image.Image, Image.Image]:
    """A photo and its target. Some labelling tools turn a photo as its EXIF tag says, and some do not."""
    stored, target = opened(image_path), opened(target_path)
    if target.format in ("JPEG", "MPO"):
        raise DenseCLError(f"{target_path} is a JPEG, whose compression changes its values. Use PNG.")
    image = ImageOps.exif_transpose(stored)
    if _is_turned(target):
        target = ImageOps.exif_transpose(target)
    elif _is_turned(stored):
        if exif is None and stored.size == image.size:
            raise DenseCLError(
                f"{image_path} has an EXIF orientation, and its target could fit either way. Set the task's "
                '`exif` to "upright" if it was labelled as viewers show it, or to "stored".'
            )
        if exif == "stored" or (exif is None and stored.size == target.size):
            image = stored
    if image.size != target.size:
        raise DenseCLError(f"{target_path} has the size {target.size}, but {image_path} has {image.size}.")
    return photo(image, image_path), target


def _is_turned(picture: Image.Image) -> bool:
    return picture.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def packed(value: int | str) -> int:
    """An id, or a colour such as "#804080", as one number."""
    return value if isinstance(value, int) else COLOUR | int(value[1:], 16)


def class_ids(mask: Image.Image, table: Mapping[int, int], path: Path) -> np.ndarray:
    """Each pixel's class, through a `table` from packed values."""
    stored = _stored_values(mask, path, colours=max(table) >= COLOUR)
    found = np.unique(stored)
    if strays := [value for value in found.tolist() if value not in table]:
        shown = ", ".join(f"#{value - COLOUR:06x}" if value >= COLOUR else str(value) for value in strays[:12])
        raise DenseCLError(
            f"{path} holds {shown}{' and more' * (len(strays) > 12)}, which belong to none of the task's classes. "
            'Check `classes`, `values` and `void`. For Cityscapes\' labelIds, use reader = "cityscapes".'
        )
    return np.array([table[value] for value in found.tolist()], np.int16)[np.searchsorted(found, stored)]


def _stored_values(mask: Image.Image, path: Path, *, colours: bool) -> np.ndarray:
    if not colours and len(mask.getbands()) == 1:
        return np.asarray(mask).astype(np.int32)  # a palette's indices are the ids
    red, green, blue = np.asarray(mask.convert("RGB"), np.int32).transpose(2, 0, 1)
    if colours:
        return COLOUR | red << 16 | green << 8 | blue
    if (red != green).any() or (red != blue).any():
        raise DenseCLError(f'{path} is a colour mask. Give each class its colour: values = ["#000000", ...].')
    return red


def metres(stored: np.ndarray, scale: float, path: Path) -> np.ndarray:
    """Depth, with NaN where there is no reading."""
    if stored.ndim != 2:
        raise DenseCLError(f"{path} is in colour, but a depth map has one channel.")
    return np.where(np.isfinite(stored) & (stored > 0), stored / scale, np.nan).astype(np.float32)
