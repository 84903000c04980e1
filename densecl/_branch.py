"""A new head's side branch: a small decoder of its own, which learns what the shared layers must not."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ._heads import Features, HeadLayout

BUDGET = 0.02  # of the shared parameters
WIDTHS = range(64, 7, -8)
# A branch starts from nothing while the rest is only tuned, and one learning rate serves both. Small weights
# before a normalisation, and a factor after the last layer, make its steps count for more.
START, GAIN = 0.1, 16.0
# The share of its gradient that such a head hands back. Adam does not notice it within the head, and for SGD,
# whose steps grow with the square of those factors, it undoes most of them.
DAMPING = 0.02

fx.wrap("max")  # so that unwrap can trace it


def affordable_width(features: Features, shared: int) -> int:
    """The most channels within the budget; 0 if the model is too small for a branch."""

    def size(width: int) -> int:
        levels = sum(width * (channels + 9 * width + 4) for channels in features.channels.values())
        return levels + features.context * width * (9 * width + 2)

    return next((width for width in WIDTHS if size(width) < BUDGET * shared), 0)


class Branched(nn.Module):
    """A head, plus a correction that starts at zero and is decoded from the encoder's maps."""

    def __init__(self, head: nn.Module, layout: HeadLayout, features: Features, width: int, channels: int) -> None:
        super().__init__()
        self.features, self.width = features, width
        self.head = head if features.image is None else _without_upsampling(head, layout)
        self.lateral = nn.ModuleList(_block(each, width, 1) for each in features.channels.values())
        self.context = nn.ModuleList(_block(width, width, 3) for _ in range(features.context))
        self.merge = nn.ModuleList(_block(width, width, 3) for _ in features.channels)
        self.correction = nn.Conv2d(width, channels, 1)
        self.gain: Tensor
        self.register_buffer("gain", torch.tensor(GAIN))  # saved, as the weights mean nothing without it
        self.scores = nn.Identity()  # for a hook
        self.layout = dataclasses.replace(
            layout,
            layers=(*(f"head.{path}".rstrip(".") for path in layout.layers), "correction"),
            mixers=tuple(f"head.{path}" for path in layout.mixers),
            scores="scores",
            initialise=functools.partial(_initialise, layout),
        )
        _initialise(layout, self)

    def forward(self, maps: Sequence[Tensor], *args: Any) -> Tensor:
        decoded = None
        for position, lateral, merge in zip(self.features.channels, self.lateral, self.merge, strict=True):
            level = _through(lateral, maps[position])
            level = self._in_context(level) if decoded is None else level + _resized(decoded, level.shape[-2:])
            decoded = _through(merge, level)
        plain, correction = self.head(*args), self.gain * self.correction(decoded)
        finer = [max(plain.shape[axis], correction.shape[axis]) for axis in (-2, -1)]
        scores: Tensor = self.scores(_resized(plain, finer) + _resized(correction, finer))
        return scores if self.features.image is None else _resized(scores, maps[self.features.image].shape[-2:])

    def _in_context(self, level: Tensor) -> Tensor:
        coarser = level
        for block in self.context:
            coarser = _through(block, F.avg_pool2d(coarser, 3, 2, 1, count_include_pad=False))
            level = level + _resized(coarser, level.shape[-2:])
        return level


def with_gradient_times(factor: float, tensor: Tensor) -> Tensor:
    """The same values, which hand on a multiple of their gradient."""
    if not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda gradient: None if gradient is None else gradient * factor)
    return alias


def _block(inputs: int, outputs: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _through(block: nn.Module, values: Tensor) -> Any:
    if not block.training or values[:, 0].numel() > 1:
        return block(values)
    try:  # one image's 1×1 map has no statistics of its own
        return block.eval()(values)
    finally:
        block.train()


def _resized(values: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(values, size, mode="bilinear")


def _without_upsampling(head: nn.Module, layout: HeadLayout) -> nn.Module:
    children = list(head._modules)
    if isinstance(head, nn.Sequential) and layout.scores in children:
        return nn.Sequential(*list(head)[: children.index(layout.scores) + 1])
    return head


@torch.no_grad()
def _initialise(layout: HeadLayout, module: Any) -> None:
    if layout.initialise:
        layout.initialise(module.head)
    for block in [*module.lateral, *module.context, *module.merge]:
        block[0].weight *= START
    for parameter in module.correction.parameters():
        parameter.zero_()
