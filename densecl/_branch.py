"""A new head's side branch: a small decoder of its own, which learns what the shared layers must not."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ._heads import Features, HeadLayout, Kind

BUDGET = 0.02  # of the shared parameters
WIDTHS = range(64, 7, -8)
NARROWEST = 16  # for a fine level, unless all are narrower
# A branch starts from nothing while the rest is only tuned, and one learning rate serves both. Small weights
# before a normalisation make its steps count for more, and so does a bias that is the sum of many weights.
START, OFFSET_WEIGHTS = 0.1, 128
# The share of its gradient that such a head hands back. Adam does not notice it within the head, and for SGD,
# whose steps grow with the square of a gain, it undoes most of that.
DAMPING = 0.02

fx.wrap("max")  # so that unwrap can trace it


class Readout(NamedTuple):
    """The factors of the head's own output and of the corrections, and whether every level gives a correction."""

    head_gain: float
    gain: float
    every_level: bool


# Logits must grow large, above all for rare classes. The gradient of an absolute error never fades, so there every
# quick path to the output stays noisy to the end.
LOGITS, VALUES = Readout(1.0, 16.0, every_level=True), Readout(0.25, 4.0, every_level=False)


def useful_features(features: Features, kind: Kind) -> Features:
    """A deep encoder's last map is about its old classes. For regression, pooling the one before it does better."""
    if kind != "regression" or len(features.channels) < 4:
        return features
    channels: Any = dict(list(features.channels.items())[1:])
    return dataclasses.replace(features, channels=channels, context=max(1, features.context))


def affordable_width(features: Features, shared: int) -> int:
    """The most channels within the budget; 0 if the model is too small for a branch."""

    def size(width: int) -> int:
        levels = zip(features.channels.values(), _widths(features, width), strict=True)
        return sum(own * (read + 9 * own + 4) for read, own in levels) + features.context * width * (9 * width + 2)

    return next((width for width in WIDTHS if size(width) < BUDGET * shared), 0)


class Branched(nn.Module):
    """A head, plus corrections that are decoded from the encoder's maps. All start at zero."""

    head_gain: Tensor
    gain: Tensor

    def __init__(
        self, head: nn.Module, layout: HeadLayout, features: Features, width: int, channels: int, kind: Kind
    ) -> None:
        super().__init__()
        readout, widths = VALUES if kind == "regression" else LOGITS, _widths(features, width)
        self.features, self.width, self.widths = features, width, widths
        self.head = head if features.neck is None else _without_upsampling(head, layout)
        self.lateral = nn.ModuleList(map(_block, features.channels.values(), widths, strict=False))
        self.context = nn.ModuleList(_block(width, width, 3) for _ in range(features.context))
        self.merge = nn.ModuleList(_block(each, each, 3) for each in widths)
        read = widths if readout.every_level else widths[-1:]
        self.corrections = nn.ModuleList(_correction(each, channels) for each in read)
        self.offset = nn.Conv2d(OFFSET_WEIGHTS, channels, 1, bias=False)
        self.register_buffer("head_gain", torch.tensor(readout.head_gain))  # the weights mean nothing without these
        self.register_buffer("gain", torch.tensor(readout.gain))
        self.scores = nn.Identity()  # for a hook
        layers = [f"head.{path}".rstrip(".") for path in layout.layers]
        layers += ["offset", *(f"corrections.{level}.1" for level in range(len(read)))]
        self.layout = dataclasses.replace(
            layout,
            layers=tuple(layers),
            mixers=tuple(f"head.{path}" for path in layout.mixers),
            scores="scores",
            initialise=functools.partial(_initialise, layout),
        )
        _initialise(layout, self)

    def forward(self, maps: Any, *args: Any) -> Tensor:
        """`maps` holds the encoder's maps under the keys of `features.channels`."""
        levels = self._decode([maps[key] for key in self.features.channels])
        correction: Any = None
        for level, block in zip(levels[-len(self.corrections) :], self.corrections, strict=True):
            correction = _plus(_through(block, level), correction)
        offset = self.offset(levels[0].new_ones(1, OFFSET_WEIGHTS, 1, 1))
        plain = self.head_gain * self.head(*args) + offset
        finer = [max(plain.shape[axis], levels[-1].shape[axis]) for axis in (-2, -1)]
        scores: Tensor = self.scores(_plus(_resized(plain, finer), self.gain * correction))
        return scores if self.features.neck is None else _resized(scores, maps[0].shape[-2:])

    def _decode(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for each, width, lateral, merge in zip(maps, self.widths, self.lateral, self.merge, strict=True):
            level = _through(lateral, each)
            levels.append(_through(merge, _plus(level, levels[-1][:, :width]) if levels else self._in_context(level)))
        return levels

    def _in_context(self, level: Tensor) -> Tensor:
        coarser = level
        for block in self.context:
            coarser = _through(block, F.avg_pool2d(coarser, 3, 2, 1, count_include_pad=False))
            level = _plus(level, coarser)
        return level


def with_gradient_times(factor: float, tensor: Tensor) -> Tensor:
    """The same values, which hand on a multiple of their gradient."""
    if not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda gradient: None if gradient is None else gradient * factor)
    return alias


def _widths(features: Features, width: int) -> list[int]:
    """The two finest levels are narrower, as they have most of the pixels."""
    count = len(features.channels)
    divisors = [1] * max(1, count - 2) + [2, 4]
    return [max(min(width, NARROWEST), width // divisor) for divisor in divisors[:count]]


def _block(inputs: int, outputs: int, kernel: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _correction(inputs: int, channels: int) -> nn.Module:
    """Centred, or the mean that a ReLU leaves would take up most of every step."""
    return nn.Sequential(nn.BatchNorm2d(inputs, affine=False), nn.Conv2d(inputs, channels, 1, bias=False))


def _through(block: nn.Module, values: Tensor) -> Any:
    if not block.training or values[:, 0].numel() > 1:
        return block(values)
    try:  # one image's 1×1 map has no statistics of its own
        return block.eval()(values)
    finally:
        block.train()


def _plus(values: Tensor, other: Tensor | None) -> Tensor:
    return values if other is None else values + _resized(other, values.shape[-2:])


def _resized(values: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(values, size, mode="bilinear")


def _without_upsampling(head: nn.Module, layout: HeadLayout) -> nn.Module:
    children = [name for name, _ in head.named_children()]
    if isinstance(head, nn.Sequential) and layout.scores in children:
        return nn.Sequential(*list(head)[: children.index(layout.scores) + 1])
    return head


@torch.no_grad()
def _initialise(layout: HeadLayout, module: Any) -> None:
    if layout.initialise:
        layout.initialise(module.head)
    for block in [*module.lateral, *module.context, *module.merge]:
        block[0].weight *= START
    for path in module.layout.layers:
        for parameter in module.get_submodule(path).parameters():
            parameter.zero_()
