"""The layers that read the input, and how they widen."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import nn

from densecl._common.inputs import Inputs
from densecl._heads.info import HeadLayout
from densecl._heads.surgery import resize_vector, set_counts

BAND_COUNTS = ("in_channels", "in_chans", "num_channels", "n_channels", "input_channels")  # attributes of modules


@dataclass(frozen=True)
class Stem:
    """The layers that read the input's bands. Subclass it for layers that are no convolutions.

    Attributes:
        layers: The paths of the convolutions whose input channels are the bands.
        bandwise: The parameters and buffers with one value for each band, such as a mean to subtract.
        axis: Where the input has its bands.
    """

    layers: tuple[str, ...]
    bandwise: tuple[str, ...] = ()
    axis: int = 1

    def bands(self, model: nn.Module) -> int:
        """How many `model` takes now."""
        layer: Any = model.get_submodule(self.layers[0])
        return int(layer.in_channels)

    def resize(self, model: nn.Module, bands: int) -> None:
        """Make `model` take so many bands, of which new ones have no effect.

        Assign new parameters that start with the old values. To rebuild a teacher, it is also called with fewer bands.
        """
        before = self.bands(model)
        for name in self.bandwise:
            resize_vector(model, name, HeadLayout(), before, bands)
        for path in self.layers:
            layer: Any = model.get_submodule(path)
            old = layer.weight
            new = old.new_zeros(len(old), bands, *old.shape[2:])
            new[:, :before] = old[:, :bands]
            layer.weight, layer.in_channels = nn.Parameter(new, old.requires_grad), bands
        set_counts(model, HeadLayout(self.layers), before, bands, BAND_COUNTS)


@dataclass(frozen=True)
class Bands:
    """An input that has been widened.

    Attributes:
        count: The bands that the network takes.
        widths: All the numbers of bands that the input has had.
    """

    stem: Stem
    count: int
    widths: tuple[int, ...]

    def fitted(self, inputs: Inputs) -> Inputs:
        """Images of an earlier width get zeros for the bands that they lack. For a teacher, later bands are dropped."""
        axis, shape = self.stem.axis, inputs.shape
        if len(shape) < 2 or shape[axis] == self.count or shape[axis] not in self.widths:
            return inputs
        padding = [0, 0] * (len(shape) - 1 - axis % len(shape)) + [0, self.count - shape[axis]]
        images = inputs.images
        return inputs.map(lambda each: F.pad(each, padding) if each is images else each)
