"""Reading an image and its target as their makers meant them."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps

from densecl import DenseCLError

from .rasters import Raster, bands_last, oriented_like, read_raster

Picture = Image.Image | np.ndarray  # an image's array has its bands last


def opened(path: Path) -> Image.Image | Raster:
    try:
        if path.suffix.lower() == ".mat":
            return Image.fromarray(_matlab_labels(path))
        if raster := read_raster(path):
            if raster.values.dtype.kind not in "buif" or not 2 <= raster.values.ndim <= 4:
                raise ValueError(f"it holds {raster.values.dtype} in the shape {raster.values.shape}, and no image")
            return raster
        with Image.open(path) as picture:
            if picture.format in ("GIF", "PNG", "WEBP") and getattr(picture, "is_animated", False):
                raise ValueError("it has several frames. Save them one by one, or as a TIFF")
            picture.load()
            return picture
    except Exception as error:  # each decoder has errors of its own
        raise DenseCLError(f"Could not read {path}: {error}") from error


def _matlab_labels(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    contents = loadmat(path, simplify_cells=True)
    return np.asarray(contents["GTcls"]["Segmentation"] if "GTcls" in contents else contents["LabelMap"], np.uint16)


def upright(path: Path) -> Picture:
    """An image that has no target to line up with."""
    image = opened(path)
    if not isinstance(image, Raster):
        return ImageOps.exif_transpose(image)
    is_volume = image.values.ndim == 3 and image.band_axis is None and min(image.values.shape) > 16
    found = bands_last(image, image.values.shape if is_volume or image.affine is not None else None)
    return image.values if found is None else found


def pixels(image: Picture, bands: int | None = None) -> np.ndarray:
    """With its own values, and its bands last. Grey becomes colour and alpha goes, unless so many `bands` keep them."""
    if isinstance(image, Image.Image):
        if image.mode[0] in "IF":  # converting would clip it
            image = np.asarray(image)[..., None]
        elif bands == len(image.getbands()) and image.mode in ("LA", "RGBA"):
            return np.asarray(image)
        else:
            return np.atleast_3d(np.asarray(image.convert("L" if bands == 1 else "RGB")))
    if image.dtype == bool:
        image = 255 * image.astype(np.uint8)
    count = image.shape[-1]
    # A TIFF's tags often call an infrared band alpha, so only one that is opaque throughout is taken for that.
    if count in (2, 4) and count != bands and image.dtype.kind == "u":
        image = image[..., :-1] if (image[..., -1] == np.iinfo(image.dtype).max).all() else image
    if bands == 1 and count == 3 and (image == image[..., :1]).all():
        return image[..., :1]
    return image.repeat(3, -1) if image.shape[-1] == 1 and bands in (None, 3) else image


def lined_up(image_path: Path, target_path: Path, exif: str | None) -> tuple[Picture, Picture]:
    """An image and its target, pixel on pixel. The target's shape tells an image's pages from its bands."""
    image, target = opened(image_path), opened(target_path)
    if isinstance(target, Raster):
        if isinstance(image, Raster):
            target = oriented_like(target, image, target_path)
        labels: Picture = _as_picture(target, flat=not isinstance(image, Raster) or image.band_axis is not None)
    elif target.format in ("JPEG", "MPO"):
        raise DenseCLError(f"{target_path} is a JPEG, whose compression changes its values. Use PNG.")
    else:
        labels = ImageOps.exif_transpose(target)
    shape = labels.shape if isinstance(labels, np.ndarray) else labels.size[::-1]
    if isinstance(image, Raster):
        if (found := bands_last(image, shape)) is None:
            raise DenseCLError(f"{target_path} has the shape {shape}, but {image_path} has {image.values.shape}.")
        return found, labels
    turned = ImageOps.exif_transpose(image)
    if _is_turned(image) and (isinstance(target, Raster) or not _is_turned(target)):
        # Some labelling tools turn a photo as its EXIF tag says, and some do not.
        if exif is None and turned.size == image.size:
            raise DenseCLError(
                f"{image_path} has an EXIF orientation, and its target could fit either way. Set the task's "
                '`exif`, or --exif, to "upright" if it was labelled as viewers show it, or to "stored".'
            )
        if exif == "stored" or (exif is None and image.size == shape[::-1]):
            turned = image
    if turned.size != shape[::-1]:
        raise DenseCLError(f"{target_path} has the size {shape[::-1]}, but {image_path} has {turned.size}.")
    return turned, labels


def _as_picture(target: Raster, *, flat: bool) -> Picture:
    """A colour mask as a picture, and any other as its values. `flat` says that the image is no bare volume."""
    values = target.values
    if values.ndim == 3 and values.shape[2] in (3, 4) and (target.band_axis == 2 or (flat and target.affine is None)):
        if values.dtype == np.uint8:
            return Image.fromarray(values)
        if (values[..., :3] == values[..., :1]).all():
            return values[..., 0]
    return values


def _is_turned(picture: Image.Image) -> bool:
    return picture.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def resized(image: np.ndarray, target: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Bytes stay bytes, and other images become floats."""
    if image.shape[:-1] == size:
        return image, target
    if target.ndim:  # the pixel under each new pixel's centre
        places = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(target.shape, size, strict=True))
        target = target[np.ix_(*places)]
    if image.dtype == np.uint8 and image.shape[2:] == (3,):
        return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.BILINEAR)), target
    values, flat = torch.from_numpy(image.astype(np.float32)).movedim(-1, 0)[None], len(size) == 2
    values = F.interpolate(values, size, mode="bilinear" if flat else "trilinear", antialias=flat)[0].movedim(0, -1)
    return (values.round().byte() if image.dtype == np.uint8 else values).numpy(), target
