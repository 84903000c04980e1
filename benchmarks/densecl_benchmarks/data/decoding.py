"""Going through a split's files, a few at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash

from densecl import DenseCLError

from ..progress import shown

BLANK = 0


def in_threads[Each, Result](work: Callable[[Each], Result], items: Sequence[Each], label: str) -> Iterator[Result]:
    """The results in order. Only a few are held at once."""
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        yield from shown(pool.map(work, items, buffersize=2 * threads), label, len(items))


def pixel_digest(image: np.ndarray) -> int:
    """The same for the same pixels, whatever their file's name or format. Blank images are alike by chance."""
    first = image[(0,) * (image.ndim - 1)]
    if (image == first).all() or (image.dtype.kind == "f" and np.isnan(image).all()):
        return BLANK
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(image).data) >> 1


def check_apart(train: Mapping[int, Path], val: Mapping[int, Path]) -> None:
    """Takes each split's images by their `pixel_digest`."""
    if both := [digest for digest in val if digest in train and digest != BLANK]:
        first, second = train[both[0]], val[both[0]]
        which = f"{first} is" if first == second else f"{first} and {second} are the same image, which is"
        more = f" So are {len(both) - 1} more." if both[1:] else ""
        raise DenseCLError(
            f"{which} in the training and in the validation split.{more} Scores would be too high: keep it in one."
        )
