"""What the values in masks and depth maps stand for."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from densecl import DenseCLError

from .pictures import Picture, opened

VOID = -1
COLOUR = 1 << 24  # set in a packed colour, which tells black from the id 0
GIVE_COLOURS = 'Give each class its colour: values = ["#000000", ...] in a scenario, or a classes.csv for update.'


def packed(value: int | str) -> int:
    """An id, or a colour such as "#804080", as one number."""
    return value if isinstance(value, int) else COLOUR | int(value[1:], 16)


def spelled(values: Sequence[int]) -> str:
    """Some packed values, for a message."""
    shown = ", ".join(f"#{value - COLOUR:06x}" if value >= COLOUR else str(value) for value in values[:12])
    return shown + " and more" * (len(values) > 12)


def class_ids(mask: Picture, table: Mapping[int, int], path: Path) -> np.ndarray:
    """Each pixel's class, through a `table` from packed values."""
    stored = stored_values(mask, path, colours=max(table) >= COLOUR)
    found = np.unique(stored)
    if strays := [value for value in found.tolist() if value not in table]:
        raise DenseCLError(
            f"{path} holds {spelled(strays)}, which belong to none of the task's classes. "
            'Check `classes`, `values` and `void`. For Cityscapes\' labelIds, use reader = "cityscapes".'
        )
    return np.array([table[value] for value in found.tolist()], np.int16)[np.searchsorted(found, stored)]


def stored_values(mask: Picture, path: Path, *, colours: bool) -> np.ndarray:
    """Each pixel's id or, with `colours`, its packed colour."""
    if isinstance(mask, np.ndarray) or mask.mode[0] in "IF":
        return _whole_numbers(np.asarray(mask), path)
    if not colours and len(mask.getbands()) == 1:
        _check_not_shrunk(mask, path)
        return np.asarray(mask).astype(np.int32)  # a palette's indices are the ids
    red, green, blue = np.asarray(mask.convert("RGB"), np.int32).transpose(2, 0, 1)
    if colours:
        return COLOUR | red << 16 | green << 8 | blue
    if (red != green).any() or (red != blue).any():
        raise DenseCLError(f"{path} is a colour mask. {GIVE_COLOURS}")
    return red


def _whole_numbers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind == "f":  # a NIfTI file's scaling leaves ids a little off
        wrong = ~np.isclose(values, values.round(), rtol=0, atol=1e-3) | np.isinf(values)
        if wrong.any():
            raise DenseCLError(
                f"{path} holds {values[wrong][0]:g}, which is no class id. Save masks as whole numbers, and resize "
                "them by nearest neighbour only."
            )
        values = values.round()
    if not -COLOUR < int(values.min()) <= int(values.max()) < COLOUR:
        raise DenseCLError(f"{path} holds values from {values.min()} to {values.max()}, which are no class ids.")
    return values.astype(np.int32)


def _palette(mask: Image.Image) -> list[int]:
    red, green, blue = np.reshape(mask.getpalette() or [], (-1, 3)).T
    return [COLOUR | int(each) for each in red * 2**16 + green * 2**8 + blue]


def _check_not_shrunk(mask: Image.Image, path: Path) -> None:
    """A PNG optimiser turns a grey mask into a short palette of its dark greys, and then those are the ids."""
    palette = [each - COLOUR for each in _palette(mask)] if mask.mode == "P" else []
    greys = [each // 0x010101 for each in palette if each % 0x010101 == 0 and not 64 <= each // 0x010101 < 255]
    if len(set(greys)) == len(palette) and any(grey not in (0, index, 255) for index, grey in enumerate(greys)):
        raise DenseCLError(
            f"{path} has a palette of the greys {spelled(greys)}, and its ids could be those or their places. "
            f"Save it without a palette. Or: {GIVE_COLOURS}"
        )


def check_palettes(paths: Sequence[Path]) -> None:
    """A palette's indices are ids only if each stands for one colour in all masks."""
    palettes = {path: header for path in paths if (header := _stored_palette(path))}
    if len(set(palettes.values())) < 2:
        return
    seen: dict[tuple[int, int], Path] = {}
    for path in palettes:
        mask = opened(path)
        if not isinstance(mask, Image.Image):
            continue
        palette = dict(enumerate(_palette(mask)))
        used = {index: palette.get(index, COLOUR) for index in np.unique(np.asarray(mask)).tolist()}
        for (index, colour), other in seen.items():
            if palette.get(index) != colour and (index in used or colour in used.values()):
                raise DenseCLError(
                    f"The palettes of {path} and {other} differ: {spelled([colour])} is entry {index} only in the "
                    f"second, so their entries are no class ids. {GIVE_COLOURS}"
                )
        seen = dict.fromkeys(used.items(), path) | seen


def _stored_palette(path: Path) -> bytes | None:
    """From the header alone."""
    try:
        with Image.open(path) as mask:
            return bytes(mask.palette.palette) if mask.mode == "P" and mask.palette else None
    except Exception:  # no picture, or a damaged one, which decoding it reports
        return None


def metres(depth: Picture, scale: float, path: Path) -> np.ndarray:
    """Depth, with NaN where there is no reading."""
    if isinstance(depth, Image.Image) and (depth.mode == "P" or len(depth.getbands()) > 1):
        raise DenseCLError(f"{path} is in colour, but a depth map has one channel.")
    stored = np.asarray(depth)
    return np.where(np.isfinite(stored) & (stored > 0), stored / scale, np.nan).astype(np.float32)
