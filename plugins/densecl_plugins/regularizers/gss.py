"""Greedy gradient-based sample selection (Aljundi, Lin, Goujaud and Bengio)."""

import dataclasses
import random
import warnings
from typing import Any

import torch
from torch import Tensor

import densecl

from .examples import Example
from .replay import Replay
from .vectors import inner_products

PATIENCE = 20  # steps


class GSS(Replay):
    """Replay from a memory that fills as training goes, with images whose gradients differ. It needs no task ends.

    An image's score is 1 plus its gradient's greatest cosine with those of some batches from the memory. Once that
    is full, an image that scores c < 1 may take the place of one drawn by its score C, with chance C / (C + c).

    Args:
        comparisons: The batches from the memory.
        interval: Every so many steps, the images given to `cl.loss` are candidates.
    """

    task_free = watches_training = True
    shardable = rests = False

    def __init__(self, strength: float = 1.0, comparisons: int = 3, interval: int = 4, **options: Any) -> None:
        super().__init__(strength, **options)
        densecl.check_number("comparisons", comparisons, 1, whole=True)
        densecl.check_number("interval", interval, 1, whole=True)
        self.comparisons, self.interval = comparisons, interval
        self.last_offer = torch.tensor(-1, device="cpu")  # a step's number, or -1 before the task's first

    @property
    def needs_batches(self) -> bool:  # type: ignore[override]
        return bool(self.last_offer < 0)

    def task_end(self, task: densecl.Task) -> None:
        if self.needs_batches:  # the task was trained out of sight, so sample it as replay does
            super().task_end(task)
        self.last_offer = torch.tensor(-1, device="cpu")

    def penalty(self) -> Tensor | None:
        if self.network.steps == PATIENCE and not self.memory:
            warnings.warn("gss has seen no labels, so its memory is empty. Train with cl.loss(target).", stacklevel=2)
        return super().penalty()

    def supervised_loss(self, forward: densecl.Forward, head: densecl.HeadInfo, target: Tensor) -> None:
        step, last = self.network.steps, int(self.last_offer)
        if not torch.is_grad_enabled() or 0 <= last < step < last + self.interval:
            return
        self.last_offer = torch.tensor(step, device="cpu")
        memory, known = self.memory, {each.key for each in self.memory.examples}
        candidates = {each.key: each for each in memory.offered(forward, head, target) if each.key not in known}
        turns = range(1, self.comparisons + 1) if memory and candidates else ()
        others = [self._gradient(memory.draw(self.network, max(1, self.batch // 2), turn=turn)) for turn in turns]
        lengths = torch.tensor([_length(each) for each in others], device="cpu")
        for candidate in candidates.values():
            score = 1.0
            if others:
                own = self._gradient([candidate])
                cosines = inner_products(others, [own])[:, 0] / (lengths * _length(own))
                score += float(cosines.nan_to_num(0, 0, 0).clamp(-1, 1).max())
            self._consider(dataclasses.replace(candidate, score=max(score, 1e-6)))

    def _gradient(self, examples: list[Example]) -> dict[str, Tensor]:
        weights = {name: each for name, each in self.network.parameters.items() if each.requires_grad}
        return self.memory.gradient(self.network, examples, weights)

    def _consider(self, candidate: Example) -> None:
        kept, chance = list(self.memory.examples), random.Random(f"{self.network.steps} {candidate.key}")
        if len(kept) < self.memory.capacity:
            kept.append(candidate)
        elif candidate.score < 1:
            [place] = chance.choices(range(len(kept)), [each.score for each in kept])
            if chance.random() < kept[place].score / (kept[place].score + candidate.score):
                kept[place] = candidate
        self.memory.examples = kept


def _length(gradient: dict[str, Tensor]) -> float:
    return float(inner_products([gradient], [gradient]).sqrt())
