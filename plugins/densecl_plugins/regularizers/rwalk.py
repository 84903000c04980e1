"""Riemannian walk (Chaudhry, Dokania, Ajanthan and Torr)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import densecl

from .si import SI


class RWalk(SI):
    """Holds each weight by a running Fisher F plus a score s, each scaled so that its largest value is 1.

    Every `interval` steps, s grows by the loss that the weight took off over ½ F Δθ² + damping. When a task ends,
    its s is averaged with that of the earlier ones, which so fade.

    Args:
        alpha: The share of each step's squared gradient in F.
    """

    def __init__(self, strength: float = 50.0, alpha: float = 0.1, interval: int = 10, **options: Any) -> None:
        super().__init__(strength, **options)
        densecl.check_number("alpha", alpha, 1e-9, 1)
        densecl.check_number("interval", interval, 1, whole=True)
        self.alpha, self.interval, self.decay = alpha, interval, 0.0
        self.fisher, self.score, self.earlier = densecl.PerWeight(), densecl.PerWeight(), densecl.PerWeight()

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        slopes = list(self.path.gradient.values())
        fisher = self.fisher.cover(self.path.gradient)
        torch.foreach.mul_(fisher, 1 - self.alpha)
        torch.foreach.addcmul_(fisher, slopes, slopes, value=self.alpha)

    def after_step(self) -> None:
        super().after_step()
        if self.path.steps >= self.interval:
            self._add_to_score(self.score)

    def _add_to_score(self, score: densecl.PerWeight) -> None:
        parameters = self.network.parameters
        self.fisher.follow(parameters)
        for name, (gain, moved) in self.path.finish(parameters).items():
            distance = moved.square_().mul_(self.fisher[name]).mul_(0.5).add_(self.damping)
            score.cover({name: parameters[name]})[0].addcdiv_(gain, distance)

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        self.check_watched(bool(self.path or self.score))
        parameters, total = self.network.parameters, densecl.PerWeight()
        total.load_state_dict({name: values.clone() for name, values in self.score.items()})  # should this fail
        self._add_to_score(total)
        for each in (total, self.earlier):
            each.follow(parameters)
        score = _at_most_one({name: values.clamp_min(0) for name, values in total.whole().items()})
        score |= {name: (old + score.get(name, 0)) / 2 for name, old in self.earlier.whole().items()}
        self.score, self.earlier = densecl.PerWeight(), densecl.PerWeight()
        self.earlier.load_state_dict(score)
        self.earlier.follow(parameters)
        return {name: values + score[name] for name, values in _at_most_one(self.fisher.whole()).items()}


def _at_most_one(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    largest = max(float(each.max()) for each in values.values() if each.numel())
    return {name: each / (largest or 1) for name, each in values.items()}
