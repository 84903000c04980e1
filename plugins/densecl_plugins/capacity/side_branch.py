"""A new head's side branch: a small decoder of its own, which learns what the shared layers must not."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import densecl
from densecl import Features
from densecl.extend import Site, Update, is_noisy, widened

BUDGET = 0.02  # of the shared parameters
WIDTHS = range(64, 7, -8)
NARROWEST = 16  # for a fine level, unless all are narrower
# A branch starts from nothing while the rest is only tuned, and one learning rate serves both. Small weights
# before a normalisation make its steps count for more, and so does a bias that is the sum of many weights.
START, OFFSET_WEIGHTS = 0.1, 128
# Gradients from a new head are multiplied by this, so that the shared layers hardly move and the branch does most of
# the learning. Adam does not notice it within the branch. For SGD it offsets the gain on the branch's output.
DAMPING = 0.02
RATE = 10.0  # a fresh layer's learning rate, over that for fine-tuning
# With one image a batch, BatchNorm uses statistics over about so many images, and stores them over more.
BLENDED, REMEMBERED = 8, 32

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
        features = _useful_features(site)
        width = next((width for width in WIDTHS if _size(features, width) < BUDGET * site.shared), None)
        return None if width is None else {"width": width}

    def __init__(self, site: Site, width: int, maps: Any = None, context: int = 0, neck: str | None = None) -> None:
        """`maps`, `context` and `neck` are the fields of its `Features`. Left out, they are the site's."""
        features = _useful_features(site) if maps is None else Features(dict(maps), context, neck)
        super().__init__(
            site, width=width, maps=list(features.channels.items()), context=features.context, neck=features.neck
        )
        readout, widths = VALUES if site.kind.continuous else LOGITS, _widths(features, width)
        self.features, self.widths = features, widths
        self.head = site.head if features.neck is None else _without_upsampling(site.head, site.layout)
        self.lateral = nn.ModuleList(map(_block, features.channels.values(), widths, strict=False))
        self.context = nn.ModuleList(_block(width, width, 3) for _ in range(features.context))
        self.merge = nn.ModuleList(_block(each, each, 3) for each in widths)
        read = widths if readout.every_level else widths[-1:]
        self.corrections = nn.ModuleList(_correction(each, site.channels) for each in read)
        self.offset = nn.Conv2d(OFFSET_WEIGHTS, site.channels, 1, bias=False)
        self.register_buffer("head_gain", torch.tensor(readout.head_gain))  # the weights mean nothing without these
        self.register_buffer("gain", torch.tensor(readout.gain))
        self.scores = nn.Identity()  # marks the scores from before the last upsampling, which are cheaper to distil
        self.add_score_layers("offset", *(f"corrections.{level}.1" for level in range(len(read))))
        self.layout = dataclasses.replace(self.layout, scores="scores")

    def initialise(self) -> None:
        for block in [*self.lateral, *self.context, *self.merge]:
            block.get_parameter("0.weight").mul_(START)
        for path in self.layout.layers:
            for parameter in self.get_submodule(path).parameters():
                parameter.zero_()

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        return [(list(self.parameters()), RATE)]

    def forward(self, maps: Any, *args: Any) -> Tensor:
        """`maps` holds the encoder's maps under the keys of `features.channels`."""
        levels = self._decode([maps[key] for key in self.features.channels])
        correction: Any = None
        for level, block in zip(levels[-len(self.corrections) :], self.corrections, strict=True):
            correction = _plus(_through(block, level), correction)
        offset = self.offset(levels[0].new_ones(1, OFFSET_WEIGHTS, 1, 1))
        plain = self.head_gain * self.head(*args) + offset
        finer = [max(plain.shape[axis], levels[-1].shape[axis]) for axis in (-2, -1)]
        scores: Tensor = _plus(_resized(plain, finer), self.gain * correction)
        scores = self.scores(_with_gradient_times(DAMPING, scores) if self.learning else scores)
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


class SettledBranches(densecl.UpdateTransform):
    """Under SGD, multiplies a consolidated branch's gradient by DAMPING, as its own backward pass no longer does."""

    name, automatic = "settled-branches", True

    def transform_update(self, update: Update) -> None:
        heads = self.network.heads.values()
        old = [f"added.{head.name}." for head in heads if head.capacity == SideBranch.name and head.consolidated]
        weights = [each for name, each in update.parameters.items() if name.startswith(tuple(old))] if old else []
        gradients = [each.grad for each in weights if each.grad is not None]
        if gradients and not update.adaptive:
            torch.foreach.mul_(gradients, DAMPING)


@densecl.hookimpl
def densecl_capacities() -> list[type[densecl.Capacity]]:
    return [SideBranch]


@densecl.hookimpl
def densecl_regularizers() -> list[type[densecl.Regularizer]]:
    return [SettledBranches]


@densecl.hookimpl
def densecl_eval_layers(heads: list[densecl.HeadInfo], old_layers: list[nn.Module]) -> list[nn.Module] | None:
    """The teacher has no dropout, so distillation would otherwise drive the shared layers away from its weights."""
    return list(filter(is_noisy, old_layers)) if only_branches_learn(heads) else None


def only_branches_learn(heads: Iterable[densecl.HeadInfo]) -> bool:
    """Whether every head that is being learned is a new one with a side branch, so the shared layers hardly move."""
    pending = [head for head in heads if head.pending]
    return bool(pending) and all(head.capacity == SideBranch.name and not head.consolidated for head in pending)


def _useful_features(site: Site) -> Features:
    """A deep encoder's last map is about its old classes. For regression, pooling the one before it does better."""
    if (features := site.features) is None:
        raise densecl.DenseCLError("No adapter describes this model's feature maps, which its side branch reads.")
    if not site.kind.continuous or len(features.channels) < 4:
        return features
    channels: Any = dict(list(features.channels.items())[1:])
    return dataclasses.replace(features, channels=channels, context=max(1, features.context))


def _size(features: Features, width: int) -> int:
    """The branch's weights, but for those with a row for each output channel."""
    levels = zip(features.channels.values(), _widths(features, width), strict=True)
    return sum(own * (read + 9 * own + 4) for read, own in levels) + features.context * width * (9 * width + 2)


def _with_gradient_times(factor: float, tensor: Tensor) -> Tensor:
    """The same values, which pass on a multiple of their gradient."""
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


def _through(block: Any, values: Tensor) -> Any:
    if not block.training or len(values) > 1:
        return block(values)
    if values[0, 0].numel() == 1:  # one image's 1×1 map has no statistics of its own
        try:
            return block.eval()(values)
        finally:
            block.train()
    for layer in block:
        values = _renormalised(layer, values) if isinstance(layer, nn.BatchNorm2d) else layer(values)
    return values


def _renormalised(norm: Any, image: Tensor) -> Tensor:
    """Batch renormalisation (Ioffe). One image's own statistics would erase what tells it from other images."""
    values = widened(image)
    variance, mean = torch.var_mean(values, (0, 2, 3), correction=0)
    with torch.no_grad():
        count, gap = norm.num_batches_tracked.add_(1), mean - norm.running_mean

        def blended(images: int) -> tuple[Tensor, Tensor]:
            share = 1 / count.clamp_max(images)
            return norm.running_mean + share * gap, (1 - share) * (norm.running_var + share * gap**2) + share * variance

        (usual_mean, usual_variance), running = blended(BLENDED), blended(REMEMBERED)
        unit = (usual_variance + norm.eps).rsqrt()
        scale, shift = (variance + norm.eps).sqrt() * unit, (mean - usual_mean) * unit
        torch.foreach.copy_([norm.running_mean, norm.running_var], list(running))
    scale = scale * (variance + norm.eps).rsqrt()
    shift = shift - mean * scale
    if norm.affine:
        scale, shift = scale * norm.weight, shift * norm.weight + norm.bias
    return torch.addcmul(shift[:, None, None], values, scale[:, None, None]).to(image.dtype)


def _plus(values: Tensor, other: Tensor | None) -> Tensor:
    return values if other is None else values + _resized(other, values.shape[-2:])


def _resized(values: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(values, size, mode="bilinear")


def _without_upsampling(head: nn.Module, layout: densecl.HeadLayout) -> nn.Module:
    children = [name for name, _ in head.named_children()]
    if isinstance(head, nn.Sequential) and layout.scores in children:
        return nn.Sequential(*list(head)[: children.index(layout.scores) + 1])
    return head
