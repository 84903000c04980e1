"""Two networks of a user's own making, which no adapter knows."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from densecl.extend import needs_extra

LAYERS: dict[int, Any] = {2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d), 3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d)}


class PlainUNet(nn.Module):
    """Ronneberger's design with BatchNorm, at half the width. It has no pretrained weights."""

    def __init__(self, channels: int, axes: int = 2) -> None:
        super().__init__()
        widths, block = [32, 64, 128, 256], functools.partial(_two_convolutions, axes)
        self.down = nn.ModuleList(map(block, [3, *widths], [*widths, widths[-1]], strict=True))
        self.up = nn.ModuleList(block(2 * width, max(32, width // 2)) for width in reversed(widths))
        self.pool, self.head = LAYERS[axes][2](2), LAYERS[axes][0](widths[0], channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.down[0](images)]
        for block in self.down[1:]:
            maps.append(block(self.pool(maps[-1])))
        features = maps.pop()
        for block, skip in zip(self.up, reversed(maps), strict=True):
            features = block(torch.cat([F.interpolate(features, skip.shape[2:]), skip], 1))
        scores: Tensor = self.head(features)
        return scores


def _two_convolutions(axes: int, inputs: int, outputs: int) -> nn.Module:
    convolution, norm, _ = LAYERS[axes]
    layers: list[nn.Module] = []
    for each in (inputs, outputs):
        layers += [convolution(each, outputs, 3, padding=1, bias=False), norm(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Dinov2(nn.Module):
    """DINOv2-small with a linear head. Images are enlarged so that a token stands for 8×8 of their pixels."""

    def __init__(self, channels: int, pretrained: bool) -> None:
        super().__init__()
        with needs_extra("transformers", "The dinov2 network"):
            from transformers import Dinov2Config, Dinov2Model

        config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        self.trunk = Dinov2Model.from_pretrained("facebook/dinov2-small") if pretrained else Dinov2Model(config)
        self.head = nn.Conv2d(config.hidden_size, channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        height, width, patch = images.shape[2] // 8, images.shape[3] // 8, self.trunk.config.patch_size
        tokens = self.trunk(F.interpolate(images, (height * patch, width * patch), mode="bilinear")).last_hidden_state
        scores = self.head(tokens[:, 1:].mT.unflatten(2, (height, width)))
        return F.interpolate(scores, images.shape[2:], mode="bilinear")
