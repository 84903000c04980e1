"""Generated scenes of balls and boxes on a ground plane, each with its mask and its depth."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .data import Samples

CLASSES = ("sky", "ground", "ball", "box", "cone")
HEIGHT, WIDTH = 48, 64
FAR = 10.0
DAY = torch.tensor([[0.55, 0.75, 0.95], [0.4, 0.6, 0.3], [0.8, 0.4, 0.3], [0.7, 0.55, 0.3], [0.7, 0.4, 0.5]])
NIGHT = torch.tensor([[0.1, 0.1, 0.25], [0.45, 0.35, 0.4], [0.4, 0.7, 0.8], [0.6, 0.5, 0.9], [0.5, 0.8, 0.6]])


class Scenes(NamedTuple):
    masks: Samples  # indices into CLASSES
    depth: Samples  # in metres


def generate(count: int, colours: Tensor, seed: int) -> Scenes:
    """`colours` holds each class's typical colour. Things that are further away are smaller, higher and hazier."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1, generator=generator)

    y, x = torch.arange(HEIGHT)[:, None] / HEIGHT, torch.arange(WIDTH) / HEIGHT
    horizon = uniform(0.25, 0.45)
    below = (y - horizon).expand(count, 1, HEIGHT, WIDTH)
    masks = (below > 0).long()
    depth = 1 / below.clamp_min(1 / FAR)
    images = colours[masks[:, 0]].permute(0, 3, 1, 2) + uniform(-0.1, 0.1, 3)
    for _ in range(4):
        distance, kind = uniform(1.8, 5), uniform(2, len(CLASSES)).long()
        radius = uniform(0.35, 0.55) / distance
        across, down = (x - uniform(0, WIDTH / HEIGHT)) / radius, (y - horizon - 1 / distance) / radius + 1
        ball, box = across**2 + down**2 < 1, torch.maximum(across.abs(), down.abs()) < 1
        shape = torch.where(kind == 2, ball, box & ((kind == 3) | (2 * across.abs() < down + 1)))
        visible = shape & (distance < depth)
        colour = colours[kind[:, 0]].permute(0, 3, 1, 2) + uniform(-0.15, 0.15, 3)
        images = torch.where(visible, colour * (1 - 0.15 * across), images)
        masks, depth = torch.where(visible, kind, masks), torch.where(visible, distance, depth)
    images = images.lerp(colours[0].view(3, 1, 1), 0.4 * depth / FAR)
    images += 0.03 * torch.randn(images.shape, generator=generator)
    pixels = (255 * images.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).numpy()
    return Scenes(*(Samples(pixels, targets[:, 0].numpy(), np.arange(count)) for targets in (masks, depth)))
