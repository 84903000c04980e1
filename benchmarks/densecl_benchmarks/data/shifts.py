"""New domains, made from a task's own images."""

import dataclasses

import numpy as np
from scipy.ndimage import gaussian_filter

from ..scenario import Shift
from .samples import Samples

FOG = 200.0  # its grey level
CAST = np.array([1.15, 0.8, 0.45])  # a sodium lamp's


def shifted(samples: Samples, shift: Shift | None) -> Samples:
    """Each image's change depends only on its row, so it is the same in every run."""
    if shift is None:
        return samples
    unit = 1 if samples.images.dtype == np.uint8 else 255
    changed = (_changed(unit * samples.images[row].astype(np.float32), shift, row) for row in samples.rows)
    images = np.stack([(each.round() if unit == 1 else each / unit).astype(samples.images.dtype) for each in changed])
    return dataclasses.replace(
        samples, images=images, targets=samples.targets[samples.rows], rows=np.arange(len(images))
    )


def _changed(image: np.ndarray, shift: Shift, seed: int) -> np.ndarray:
    match shift:
        case "fog":  # thicker towards the top, where a scene is further away
            clear = np.linspace(0.25, 0.6, len(image))[:, None, None]
            image = clear * image + (1 - clear) * FOG
        case "blur":
            image = gaussian_filter(image, len(image) / 64, axes=(0, 1))
        case "noise":
            image = image + np.random.default_rng(seed).normal(0, 25, image.shape)
        case "cast":
            image = image * np.resize(CAST, image.shape[-1])
    return image.clip(0, 255)
