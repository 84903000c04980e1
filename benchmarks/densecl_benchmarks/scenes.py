"""Generated scenes of balls, boxes and cones on a ground plane, each with its mask and its depth."""

from typing import NamedTuple

import torch
from torch import Tensor

CLASSES = ("sky", "ground", "ball", "box", "cone")
HEIGHT, WIDTH = 48, 64
FAR = 10.0
DAY, DUSK = (1.0, 1.0, 1.0), (0.78, 0.53, 0.72)  # the light's red, green and blue
# They run from blue to orange, so no day scene has dusk's purple tint, and the day model has weights to spare for it.
COLOURS = torch.tensor([[0.55, 0.75, 0.95], [0.72, 0.62, 0.5], [0.95, 0.55, 0.15], [0.1, 0.4, 0.7], [0.12, 0.12, 0.12]])


class Scenes(NamedTuple):
    images: Tensor  # (N, 3, H, W), from -1 to 1
    masks: Tensor  # (N, H, W) indices into CLASSES
    depth: Tensor  # (N, 1, H, W) in metres


def generate(count: int, light: tuple[float, float, float], seed: int) -> Scenes:
    """Things that are further away are smaller, higher and hazier."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, 1, 1, 1, generator=generator)

    y, x = torch.arange(HEIGHT)[:, None] / HEIGHT, torch.arange(WIDTH) / HEIGHT
    horizon = uniform(0.25, 0.45)
    below = (y - horizon).expand(count, 1, HEIGHT, WIDTH)
    masks = (below > 0).long()
    depth = 1 / below.clamp_min(1 / FAR)
    images = COLOURS[masks[:, 0]].permute(0, 3, 1, 2) + uniform(-0.06, 0.06)
    for _ in range(3):
        distance, kind = uniform(1.8, 4), uniform(2, len(CLASSES)).long()
        radius = uniform(0.5, 0.7) / distance
        across, down = (x - uniform(0, WIDTH / HEIGHT)) / radius, (y - horizon - 1 / distance) / radius + 1
        ball, box = across**2 + down**2 < 1, torch.maximum(across.abs(), down.abs()) < 1
        shape = torch.where(kind == 2, ball, box & ((kind == 3) | (2 * across.abs() < down + 1)))
        visible = shape & (distance < depth)
        colour = COLOURS[kind[:, 0]].permute(0, 3, 1, 2) + uniform(-0.08, 0.08)
        images = torch.where(visible, colour * (1 - 0.15 * across), images)
        masks, depth = torch.where(visible, kind, masks), torch.where(visible, distance, depth)
    images = torch.tensor(light).view(3, 1, 1) * images.lerp(COLOURS[0].view(3, 1, 1), 0.4 * depth / FAR)
    images += 0.02 * torch.randn(depth.shape, generator=generator)
    return Scenes(2 * images.clamp(0, 1) - 1, masks[:, 0], depth)
