"""From a file's pixels to the model's input, as the model's own configuration files describe it."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from densecl import DenseCLError

from ..data.rasters import Span
from ..data.samples import imagenet
from .options import Options

PROCESSOR, NESTED, ALBUMENTATIONS = "preprocessor_config.json", "processor_config.json", "albumentations_config.json"
IMAGENET, ENCODER = "ImageNet's", "that of the encoder's pretrained weights"
Values = tuple[float, ...]


class Preprocessing(msgspec.Struct, frozen=True):
    """Pixels are mapped from their range to 0–1, and then normalised.

    Attributes:
        origin: Whose normalisation it is.
        mean, std: One value, or one a band. Without them, each image has its own.
        span: The range of images that have more than 8 bits or, if `fixed`, of all.
        clipped: Whether values outside it are moved to its ends.
        size, shortest, longest: What images are resized to: a size, or the length of a side.
        bands: Those that the model takes, from 0.
    """

    origin: str = IMAGENET
    mean: Values = ()
    std: Values = ()
    span: Span | None = None
    fixed: bool = False
    clipped: bool = False
    size: tuple[int, ...] = ()
    shortest: int | None = None
    longest: int | None = None
    bands: tuple[int, ...] = ()

    @property
    def is_guess(self) -> bool:
        return self.origin in (IMAGENET, ENCODER)

    def size_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        limits = ((self.shortest, min(shape)), (self.longest, max(shape)))
        factor = min((wanted / side for wanted, side in limits if wanted), default=1)
        return self.size or tuple(max(1, round(side * factor)) for side in shape)

    def normalised(self, pixels: np.ndarray, own: tuple[Values, Values]) -> np.ndarray:
        """`own` are the mean and the spread of the whole image. A pixel without a value becomes the mean."""
        values = pixels.astype(np.float32)
        low, high = self.span if self.span and (self.fixed or pixels.dtype != np.uint8) else (0, 255)
        if self.clipped:
            values = values.clip(low, high)
        if self.mean:
            values = ((values - low) / (high - low) - np.array(self.mean, "f")) / np.array(self.std, "f")
        else:
            values = (values - np.array(own[0], "f")) / np.array(own[1], "f")
        return np.nan_to_num(values, posinf=0, neginf=0)

    def __str__(self) -> str:
        if not self.mean:
            return f"{self.origin}: each image's own mean and standard deviation"
        low, high = self.span or (0, 255)
        mean, std = (", ".join(f"{each:.4g}" for each in values) for values in (self.mean, self.std))
        return f"{self.origin}: {low:g} to {high:g} become 0 to 1, then mean {mean} and standard deviation {std}"


def usual(bands: int) -> Preprocessing:
    mean, std = (tuple(round(value / 255, 4) for value in each.flatten().tolist()) for each in imagenet(bands))
    return Preprocessing(IMAGENET, mean, std)


def processor_of(files: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a transformers model's image processor."""
    return dict(files.get(PROCESSOR) or files.get(NESTED, {}).get("image_processor") or {})


def configured(files: Mapping[str, Any], otherwise: Preprocessing) -> Preprocessing:
    """`files` has the contents of the model's configuration files, by name."""
    name = next((name for name in (PROCESSOR, NESTED, ALBUMENTATIONS) if name in files), None)
    try:
        if settings := processor_of(files):
            found = _from_processor(settings, otherwise, f"that of {name}")
        elif ALBUMENTATIONS in files:
            found = _from_albumentations(files[ALBUMENTATIONS]["transform"], otherwise)
        else:
            return otherwise
        return msgspec.convert(msgspec.structs.asdict(found), Preprocessing, strict=False)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, msgspec.ValidationError) as error:
        raise DenseCLError(f"The model's {name} has a setting that cannot be read: {error!r}") from error


def _values(given: Any) -> Values:
    return tuple(map(float, np.ravel(given)))


def _from_processor(settings: dict[str, Any], found: Preprocessing, origin: str) -> Preprocessing:
    flags = {key: value for key, value in settings.items() if key.startswith("do_") and value is not None}
    flags = msgspec.convert(flags, dict[str, bool], strict=False)
    if not flags.get("do_normalize", "do_flip_channel_order" not in flags):
        found = Preprocessing(origin, (0.0,), (1.0,))
    elif settings.get("image_mean") is not None:
        found = Preprocessing(origin, _values(settings["image_mean"]), _values(settings["image_std"]))
    white = 1 / float(settings.get("rescale_factor") or 1 / 255) if flags.get("do_rescale", True) else 1.0
    # Without rescaling, a processor is usually given images from 0 to 1. Only its mean tells.
    if round(white) != 255 and (white != 1 or max(found.mean + found.std) > 1 or found.std == (1.0,)):
        found = replace(found, span=(0.0, white), fixed=True)
    if flags.get("do_flip_channel_order"):
        found = replace(found, bands=(2, 1, 0))
    size = settings.get("size") if flags.get("do_resize", True) else None
    if isinstance(size, dict) and size.get("height"):
        return replace(found, size=(size["height"], size["width"]))
    if isinstance(size, dict):
        return replace(found, shortest=size.get("shortest_edge"), longest=size.get("longest_edge"))
    return replace(found, size=tuple(size) if isinstance(size, list) else (size, size)) if size else found


def _from_albumentations(step: dict[str, Any], found: Preprocessing) -> Preprocessing:
    match step["__class_fullname__"].rpartition(".")[2].strip():
        case "Compose" | "Sequential":
            for each in step["transforms"]:
                found = _from_albumentations(each, found)
        case "Resize":
            return replace(found, size=(step["height"], step["width"]))
        case "LongestMaxSize":
            return replace(found, longest=int(np.max(step["max_size"])))
        case "SmallestMaxSize":
            return replace(found, shortest=int(np.max(step["max_size"])))
        case "Normalize":
            origin, how = f"that of {ALBUMENTATIONS}", step.get("normalization", "standard")
            if how == "image_per_channel":
                return replace(found, origin=origin, mean=(), std=())
            if how != "standard":
                raise ValueError(f"normalization is {how}")
            found = replace(found, origin=origin, mean=_values(step["mean"]), std=_values(step["std"]))
            if (white := float(step.get("max_pixel_value", 255))) != 255:
                return replace(found, span=(0.0, white), fixed=True)
    return found


def with_options(found: Preprocessing, options: Options, bands: int, axes: int) -> Preprocessing:
    """What the command says counts for more than any file."""
    if options.mean and options.std:
        found = replace(found, origin="yours", mean=tuple(options.mean), std=tuple(options.std), fixed=False)
        if max(found.mean + found.std) > 1:  # in the files' own units
            found = replace(found, span=(0.0, 1.0), fixed=True, clipped=False)
    if options.standardise:
        found = replace(found, origin="yours", mean=(), std=())
    if options.value_range:
        found = replace(found, span=options.value_range, fixed=True, clipped=True)
    if options.size:
        found = replace(found, size=tuple(options.size) * (axes if len(options.size) == 1 else 1))
    if options.bands:
        found = replace(found, bands=tuple(band - 1 for band in options.bands))
    if len(found.size) not in (0, axes) or min((*found.size, found.shortest or 1, found.longest or 1)) < 1:
        raise DenseCLError(f"Cannot resize to {found.size}: the model takes {axes} axes. Give --size.")
    if len(found.bands) not in (0, bands):
        raise DenseCLError(f"--bands names {len(found.bands)} bands, but the model takes {bands}.")
    if found.mean and ({len(found.mean), len(found.std)} - {1, bands} or min(found.std) <= 0):
        raise DenseCLError(
            f"The normalisation ({found}) does not fit the model's {bands} bands. Give --mean and --std."
        )
    return found


def alternatives(found: Preprocessing) -> Iterator[Preprocessing]:
    """Other normalisations that models are often trained with."""
    guess = replace(found, origin="the usual one that suits the old images best")
    yield replace(guess, mean=(), std=())
    whites = [] if found.fixed or not found.span else [4095.0, 10000.0, 65535.0]
    for span in [found.span, *((0.0, white) for white in whites)]:
        for mean, std in ((found.mean, found.std), ((0.0,), (1.0,)), ((0.5,), (0.5,))):
            yield replace(guess, mean=mean, std=std, span=span)
    if not found.fixed:
        yield replace(guess, mean=(0.0,), std=(1.0,), span=(0.0, 1.0), fixed=True)
