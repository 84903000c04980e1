"""A new head's side branch: a small decoder of its own, which learns what the shared layers must not."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import densecl
from densecl import Features
from densecl.extend import Site

from .layers import CONVOLUTIONS, block, pooled, scorer, through

BUDGET = 0.02  # of the shared parameters
SMALL_BUDGET, ENOUGH = 0.25, 250_000  # a small model's branch may have this share, up to so many weights
WIDTHS = range(64, 7, -8)
NARROWEST = 16  # for a fine level, unless all are narrower
# A branch starts from nothing while the rest is only tuned, and one learning rate serves both. Small weights
# before a normalisation make its steps count for more, and so does a bias that is the sum of many weights.
START, OFFSET_WEIGHTS = 0.1, 128
# The factors of its steps. Under Adam, fresh layers need a higher rate than tuned ones. SGD's steps grow with the
# square of the gain on the branch's output, so they need a lower one, and a still lower one beside a penalty.
ADAM_PACE, SGD_PACE, SETTLED_SGD_PACE = 6.0, 0.1, 0.02

fx.wrap("max")  # so that unwrap can trace it


class Readout(NamedTuple):
    """The factors of the head's own output and of the corrections, and whether every level gives a correction."""

    head_gain: float
    gain: float
    every_level: bool


# Logits must grow large, above all for rare classes. The gradient of an absolute error never fades, so there every
# quick path to the output stays noisy to the end.
LOGITS, VALUES = Readout(1.0, 16.0, every_level=True), Readout(0.25, 4.0, every_level=False)


class SideBranch(densecl.Capacity):
    """A head, plus corrections that a top-down decoder makes from the encoder's maps. All start at zero."""

    name, automatic = "side-branch", True
    features: Features
    head_gain: Tensor
    gain: Tensor

    @classmethod
    def plan(cls, site: Site) -> dict[str, Any] | None:
        """The most channels within the budget. None if the model's maps are unknown, or if it is too small."""
        if site.features is None or site.kind.per_image:
            return None
        features, budget = _useful_features(site), BUDGET * site.shared
        if features.output:  # found by a run, in a model that may be small
            budget = max(budget, min(SMALL_BUDGET * site.shared, ENOUGH))
        width = next((width for width in WIDTHS if _size(features, width) < budget), None)
        return None if width is None else {"width": width}

    def __init__(self, site: Site, width: int, features: dict[str, Any] | None = None) -> None:
        """`features` has the fields of its `Features`, with `channels` as pairs. Left out, they are the site's."""
        saved: Any = features and features | {"channels": dict(features["channels"])}
        read = Features(**saved) if saved else _useful_features(site)
        super().__init__(site, width=width, features=vars(read) | {"channels": list(read.channels.items())})
        readout, widths, axes = VALUES if site.kind.continuous else LOGITS, _widths(read, width), read.axes
        self.features, self.widths = read, widths
        self.head = site.head if read.neck is None else _without_upsampling(site.head, site.layout)
        pairs = zip(read.channels.values(), widths, strict=True)
        self.lateral = nn.ModuleList(block(axes, inputs, outputs) for inputs, outputs in pairs)
        self.context = nn.ModuleList(block(axes, width, width, 3) for _ in range(read.context))
        self.merge = nn.ModuleList(block(axes, each, each, 3) for each in widths)
        scored, rows = widths if readout.every_level else widths[-1:], site.layout.size(site.channels)
        self.corrections = nn.ModuleList(scorer(axes, each, rows) for each in scored)
        self.offset = CONVOLUTIONS[axes](OFFSET_WEIGHTS, rows, 1, bias=False)
        self.register_buffer("head_gain", torch.tensor(readout.head_gain))  # the weights mean nothing without these
        self.register_buffer("gain", torch.tensor(readout.gain))
        self.scores = nn.Identity()  # marks the scores from before the last upsampling, which are cheaper to distil
        self.add_score_layers("offset", *(f"corrections.{level}.1" for level in range(len(scored))))
        self.layout = dataclasses.replace(self.layout, scores="scores")

    def initialise(self) -> None:
        for each in [*self.lateral, *self.context, *self.merge]:
            each.get_parameter("0.weight").mul_(START)
        for path in self.layout.layers:
            for parameter in self.get_submodule(path).parameters():
                parameter.zero_()

    def parameter_groups(self, adaptive: bool) -> list[tuple[list[nn.Parameter], float]]:
        paces = (ADAM_PACE, SGD_PACE) if self.learning else (1.0, SETTLED_SGD_PACE)
        return [(list(self.parameters()), paces[not adaptive])]

    def forward(self, maps: Any, *args: Any) -> Any:
        features, levels = self.features, self._decode(self.features.read(maps))
        correction: Any = None
        for level, scores in zip(levels[-len(self.corrections) :], self.corrections, strict=True):
            correction = self._plus(through(scores, level), correction)
        correction = self.gain * correction + self.offset(levels[0].new_ones(1, OFFSET_WEIGHTS, *[1] * features.axes))
        plain, axes = self.head_gain * self.head(*args), range(2, 2 + features.axes)
        match features.output:
            case "first":
                return self.scores(self._plus(plain, correction))
            case "last":
                return self.scores(self._plus(plain.movedim(-1, 1), correction).movedim(1, -1))
            case "tokens":
                tokens = correction.flatten(2).transpose(1, 2)
                return self.scores(plain + F.pad(tokens, (0, 0, plain.shape[1] - tokens.shape[1], 0)))
        finer = self._resized(plain, [max(plain.shape[axis], correction.shape[axis]) for axis in axes])
        scores = self.scores(self._plus(finer, correction))
        return scores if features.neck is None else self._resized(scores, maps[0].shape[2:])

    def _decode(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for each, width, lateral, merge in zip(maps, self.widths, self.lateral, self.merge, strict=True):
            level = through(lateral, each)
            levels.append(
                through(merge, self._plus(level, levels[-1][:, :width]) if levels else self._in_context(level))
            )
        return levels

    def _in_context(self, level: Tensor) -> Tensor:
        coarser = level
        for each in self.context:
            coarser = through(each, pooled(coarser, self.features.axes))
            level = self._plus(level, coarser)
        return level

    def _plus(self, values: Tensor, other: Tensor | None) -> Tensor:
        return values if other is None else values + self._resized(other, values.shape[2:])

    def _resized(self, values: Tensor, size: Sequence[int]) -> Tensor:
        return F.interpolate(values, size, mode=("linear", "bilinear", "trilinear")[self.features.axes - 1])


def _useful_features(site: Site) -> Features:
    """A deep encoder's last map is about its old classes. For regression, pooling the one before it does better."""
    if (features := site.features) is None:
        raise densecl.DenseCLError("The feature maps that this model's side branch reads were not found.")
    if not site.kind.continuous or len(features.channels) < 4 or features.output:
        return features
    channels: Any = dict(list(features.channels.items())[1:])
    return dataclasses.replace(features, channels=channels, context=max(1, features.context))


def _size(features: Features, width: int) -> int:
    """The branch's weights, but for those with a row for each output channel."""
    levels = zip(features.channels.values(), _widths(features, width), strict=True)
    kernel = 3**features.axes
    return sum(own * (read + kernel * own + 4) for read, own in levels) + features.context * width * (
        kernel * width + 2
    )


def _widths(features: Features, width: int) -> list[int]:
    """The two finest levels are narrower, as they have most of the pixels."""
    count = len(features.channels)
    divisors = [1] * max(1, count - 2) + [2, 4]
    return [max(min(width, NARROWEST), width // divisor) for divisor in divisors[:count]]


def _without_upsampling(head: nn.Module, layout: densecl.HeadLayout) -> nn.Module:
    children = [name for name, _ in head.named_children()]
    if isinstance(head, nn.Sequential) and layout.scores in children:
        return nn.Sequential(*list(head)[: children.index(layout.scores) + 1])
    return head
