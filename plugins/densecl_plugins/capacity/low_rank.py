"""Capacity for a model whose feature maps cannot be found."""

from typing import Any

from torch import Tensor, nn

import densecl
from densecl.extend import Site

from .layers import CONVOLUTIONS
from .side_branch import ADAM_PACE

RANK = 32


class LowRank(densecl.Capacity):
    """A residual block of low rank before the head, which adapts the shared features to it. It starts at zero."""

    name, automatic, weak = "low-rank", True, True

    @classmethod
    def plan(cls, site: Site) -> dict[str, Any] | None:
        """For a head that starts with a convolution or a linear layer, on one argument."""
        layers = [each for each in site.head.modules() if not list(each.children())]
        in_a_row = all(type(each) is nn.Sequential for each in site.head.modules() if each not in layers)
        first: Any = next((each for each in layers if list(each.parameters())), None)
        if site.kind.per_image or not in_a_row or type(first) not in (nn.Linear, *CONVOLUTIONS.values()):
            return None
        inputs = first.in_features if isinstance(first, nn.Linear) else first.in_channels
        return {"axes": first.weight.ndim - 2, "inputs": inputs, "rank": min(RANK, inputs)}

    def __init__(self, site: Site, axes: int, inputs: int, rank: int) -> None:
        super().__init__(site, axes=axes, inputs=inputs, rank=rank)
        self.down = CONVOLUTIONS[axes](inputs, rank, 3, padding=1) if axes else nn.Linear(inputs, rank)
        self.up = CONVOLUTIONS[axes](rank, inputs, 1) if axes else nn.Linear(rank, inputs)

    def initialise(self) -> None:
        for parameter in self.up.parameters():
            parameter.zero_()

    def parameter_groups(self, adaptive: bool) -> list[tuple[list[nn.Parameter], float]]:
        return [(list(self.parameters()), ADAM_PACE if adaptive and self.learning else 1.0)]

    def forward(self, maps: Any, features: Tensor) -> Any:
        return self.head(features + self.up(self.down(features).relu()))
