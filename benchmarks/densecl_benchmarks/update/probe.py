"""Running a learner's model, and finding out what it takes."""

import itertools
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import densecl
from densecl import DenseCLError
from densecl.extend import Network, evaluating, resized

Shape = tuple[int, ...]
LARGEST = {2: 512, 3: 96}  # the side of a window in an image or a volume that is too large to take whole
STRIDES = 1, 2, 4, 8, 16, 32, 14, 64, 128
FIXED_SIDES = 224, 256, 384, 448, 512, 518, 640


def network_of(cl: densecl.Learner) -> Network:
    if not cl.regularizers:
        raise DenseCLError("The checkpoint has no regularizers, so nothing would be protected. Give the bare weights.")
    return next(iter(cl.regularizers.values())).network


@torch.no_grad()
def logits(cl: densecl.Learner, head: str, images: Tensor) -> Tensor:
    """(N, C, ...) at the images' size and before any activation, however the model returns them."""
    network = network_of(cl)
    with evaluating(network.root):
        found = network.run(densecl.Inputs((images.to(network.weight.device, copy=True),)), [head]).logits(head)
    return resized(found, tuple(images.shape[2:]))


def bands_and_axes(cl: densecl.Learner) -> tuple[int, int]:
    if (example := network_of(cl).example()) and len(example.shape) - 2 in LARGEST:
        return example.shape[1], len(example.shape) - 2
    first = next((each for each in cl.model.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)), None)
    return (first.in_channels, len(first.kernel_size)) if first else (3, 2)


def choose_window(cl: densecl.Learner, bands: int, shapes: Sequence[Shape], *, whole: bool) -> Shape:
    """The images' usual size, or the next larger one that the model takes. Unless `whole`, large ones are cut up."""
    usual = tuple(map(statistics.median_high, zip(*shapes, strict=True)))
    largest = LARGEST[len(usual)]
    if not whole and math.prod(usual) > 1.6 * largest ** len(usual):
        usual = tuple(min(side, largest) for side in usual)
    bases = usual, tuple(max(side, 64) for side in usual), (max(usual),) * len(usual)
    rounded = (tuple(-(-side // stride) * stride for side in base) for base in bases for stride in STRIDES)
    fixed = [(side,) * 2 for side in FIXED_SIDES] if len(usual) == 2 else [(side,) * 3 for side in (32, 64, 96, 128)]
    network, failures = network_of(cl), []
    for window in dict.fromkeys(itertools.chain(rounded, fixed)):
        images = torch.zeros(1, bands, *window, device=network.weight.device)
        try:
            with torch.no_grad(), evaluating(network.root):
                network.model(images)
        except Exception as error:  # the user's code
            failures.append(f"{type(error).__name__}: {error}")
        else:
            return window
    raise DenseCLError(
        f"The model does not run on an image of {bands} bands and the size {usual}, nor on any near it: "
        f"{failures[0]}. Give the size that it takes with --size."
    )
