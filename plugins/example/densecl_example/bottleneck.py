"""A capacity."""

from typing import Any

from torch import Tensor, nn

import densecl
from densecl.extend import Site


class Bottleneck(densecl.Capacity):
    """A narrow residual block before the head, which adapts the shared features to the new task."""

    @classmethod
    def plan(cls, site: Site) -> dict[str, Any] | None:
        layers = [each for each in site.head.modules() if isinstance(each, nn.Conv2d)]
        return {"inputs": layers[0].in_channels, "width": 16} if len(layers) == 1 else None

    def __init__(self, site: Site, inputs: int, width: int) -> None:
        super().__init__(site, inputs=inputs, width=width)
        self.down, self.up = nn.Conv2d(inputs, width, 3, padding=1), nn.Conv2d(width, inputs, 1)

    def initialise(self) -> None:
        for parameter in self.up.parameters():
            parameter.zero_()

    def forward(self, maps: Any, features: Tensor) -> Any:
        return self.head(features + self.up(self.down(features).relu()))
