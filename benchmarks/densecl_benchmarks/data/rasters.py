"""Files that are more than a photo: many bands, many pages, volumes, and pixels of more than 8 bits."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imagecodecs
import nibabel
import numpy as np
import tifffile

from densecl import DenseCLError

from .listing import suffix

NIFTI = ".nii", ".nii.gz"
DEPTHS = 8, 10, 12, 14, 16  # the bits that sensors have
Span = tuple[float, float]


@dataclass(frozen=True)
class Raster:
    """A file's values, without axes of length 1.

    Attributes:
        band_axis: Set if the file says which axis holds its bands.
        affine: From a voxel's index to its place, if the file gives one.
        no_data: The value that the file gives for pixels without a reading.
    """

    values: np.ndarray
    band_axis: int | None = None
    affine: np.ndarray | None = None
    no_data: float | None = None


def read_raster(path: Path) -> Raster | None:
    """None for a picture that Pillow reads whole."""
    kind = suffix(path)
    if kind in (".tif", ".tiff"):
        return _tiff(path)
    if kind in NIFTI:
        volume: Any = nibabel.load(path, mmap=False)
        placed = volume.header["sform_code"] or volume.header["qform_code"]
        affine = volume.affine if placed and not np.array_equal(volume.affine, np.eye(4)) else None
        values = np.asarray(volume.dataobj)
        affine = affine if 1 not in values.shape[:3] and values.ndim > 2 else None
        return Raster(values.squeeze(), 3 if values.squeeze().ndim == 4 else None, affine)
    if kind == ".npy":
        return Raster(np.load(path, allow_pickle=False).squeeze())
    if kind == ".png":
        with path.open("rb") as file:
            header = file.read(26)
        if header.startswith(b"\x89PNG") and header[24:] in (b"\x10\2", b"\x10\4", b"\x10\6"):  # 16 bits, and not grey
            return Raster(imagecodecs.png_decode(path.read_bytes()), 2)
    return None


def _tiff(path: Path) -> Raster | None:
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page: Any = series.keyframe
        alike = [each for each in file.series if each.shape == series.shape]  # pages that were appended one by one
        colours = {"RGB": 3, "YCBCR": 3, "SEPARATED": 4}.get(page.photometric.name, 1)
        one_page = len(alike) == 1 and series.size == page.size
        if one_page and page.bitspersample <= 8 and page.sampleformat == 1 and page.samplesperpixel == colours:
            return None
        if page.tags.valueof("Orientation", 1) != 1:
            raise ValueError("it has an orientation tag, so it could fit its partner either way. Save it upright")
        values = np.stack([each.asarray() for each in alike])
        axes = [axis for axis, length in zip("I" + series.axes, values.shape, strict=True) if length > 1]
        band_axis = next((axes.index(axis) for axis in "SC" if axis in axes), None)
        no_data = page.tags.valueof("GDAL_NODATA")
        return Raster(values.squeeze(), band_axis, no_data=None if no_data is None else float(no_data))


def oriented_like(target: Raster, image: Raster, path: Path) -> Raster:
    """Some tools save a label volume with its axes in another order or direction than the scan's."""
    if target.affine is None or image.affine is None:
        return target
    orientations = nibabel.orientations
    turn = orientations.ornt_transform(*map(orientations.io_orientation, (target.affine, image.affine)))
    affine = target.affine @ orientations.inv_ornt_aff(turn, target.values.shape)
    in_voxels = np.linalg.solve(image.affine, affine) - np.eye(4)
    if np.abs(in_voxels[:3, :3]).max() > 0.01 or np.abs(in_voxels[:3, 3]).max() > 0.5:
        raise DenseCLError(f"{path} lies elsewhere in space than its image, by its affine. Resample it to the image.")
    return replace(target, values=orientations.apply_orientation(target.values, turn))


def bands_last(image: Raster, shape: tuple[int, ...] | None = None) -> np.ndarray | None:
    """The values as (*shape, bands), or None if they are of another shape. Without a target's `shape`, any fits."""
    values = image.values
    if image.no_data is not None and values.dtype != np.uint8:
        values = np.where(values == image.no_data, np.float32("nan"), values)
    if values.shape == shape or (shape is None and values.ndim == 2):
        return values[..., None]
    for axis in sorted(range(values.ndim), key=lambda axis: (axis != image.band_axis, values.shape[axis], -axis)):
        if shape in (None, (moved := np.moveaxis(values, axis, -1)).shape[:-1]):
            return moved
    return None


def slices(image: np.ndarray, target: np.ndarray, path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """A volume as pictures: along a NIfTI file's third axis, or else along the first."""
    if target.ndim < 3:
        return [(image, target)]
    axis = 2 if suffix(path) in NIFTI else 0
    return list(zip(np.moveaxis(image, axis, 0), np.moveaxis(target, axis, 0), strict=True))


def extremes(pixels: np.ndarray) -> Span | None:
    """The lowest and the highest value, but for a few hot pixels. None for 8 bits, whose range is known."""
    if pixels.dtype == np.uint8 or not (finite := pixels[np.isfinite(pixels)]).size:
        return None
    low, high = np.quantile(finite, [0.001, 0.999], method="nearest")
    return float(low), float(high)


def value_range(spans: list[Span]) -> Span:
    """The values that stand for black and white in images with these `extremes`, such as 0 and 4095 for 12 bits."""
    low, high = min(low for low, _ in spans), max(high for _, high in spans)
    if low < -0.05 * high:
        return low, max(high, low + 1e-6)
    if high < 64:  # reflectances go a little over 1
        return 0.0, 1.0 if high < 2 else high
    return 0.0, next((2.0**bits - 1 for bits in DEPTHS if high < 2**bits), high)
