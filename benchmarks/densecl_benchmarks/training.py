"""The training loop. Each step depends only on the seed and its number, so a resumed run repeats an unbroken one."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import densecl

from .data import Samples
from .data.augment import augmented
from .data.samples import IGNORED
from .progress import shown
from .scenario import OptimizerName, Recipe

MOMENTUM = 0.9


class Diverged(densecl.DenseCLError):
    """The loss is no longer finite."""


def make_optimizer(cl: densecl.Learner, name: OptimizerName, rate: float, decay: float | None = None) -> Optimizer:
    """An attached optimizer. Without `decay`, its weight decay is torch's default."""
    options = {} if decay is None else {"weight_decay": decay}
    create: Callable[..., Optimizer] = torch.optim.AdamW
    if name == "sgd":
        create = functools.partial(torch.optim.SGD, momentum=MOMENTUM)
    optimizer = create(cl.parameters(), rate, fused=True, **options)
    cl.attach(optimizer)
    return optimizer


def steps_an_epoch(samples: Samples, recipe: Recipe) -> int:
    return max(1, len(samples) // recipe.batch)


@dataclass
class Training:
    """Trains the last head in `data` for `steps`. Before each of its epochs, any other head gets an epoch too.

    Attributes:
        done: The steps taken so far, those of other heads included.
        loading: The seconds spent on making batches.
    """

    cl: densecl.Learner
    data: Mapping[str, Samples]
    optimizer: Optimizer
    steps: int
    recipe: Recipe
    seed: int = 0
    done: int = 0
    loading: float = 0.0

    def run(self, label: str, after_step: Callable[[], None] = lambda: None) -> None:
        plan = list(self._plan())
        head_only = round(self.recipe.warm_start * len(plan))
        self.cl.train()
        try:
            for head, rows in shown(plan[self.done :], label):
                self._train_only_the_head(self.done < head_only)
                for group in self.optimizer.param_groups:
                    group["lr"] = self.optimizer.defaults["lr"] * self._pace(len(plan))
                self._step(head, self.data[head][rows], label)
                self.done += 1
                after_step()
        finally:
            self._train_only_the_head(False)

    def _plan(self) -> Iterator[tuple[str, np.ndarray]]:
        *_, current = self.data
        random, batch, left = np.random.default_rng(self.seed), self.recipe.batch, self.steps
        for head, samples in itertools.cycle(self.data.items()):
            order, count = random.permutation(len(samples)), steps_an_epoch(samples, self.recipe)
            if head == current:
                count, left = min(count, left), left - count
            yield from ((head, order[step * batch : (step + 1) * batch]) for step in range(count))
            if left <= 0:
                return

    def _pace(self, total: int) -> float:
        """A warm-up over the first tenth, then a straight line down to zero."""
        if self.recipe.schedule == "constant":
            return 1.0
        return min((self.done + 1) / max(1, total // 10), 1 - self.done / total)

    def _train_only_the_head(self, only: bool) -> None:
        *_, current = self.data
        if self.recipe.warm_start and current in self.cl.added:
            self.cl.requires_grad_(not only)
            self.cl.added[current].requires_grad_()

    def _step(self, head: str, samples: Samples, label: str) -> None:
        device = next(self.cl.parameters()).device
        torch.manual_seed(int(np.random.SeedSequence([self.seed, self.done]).generate_state(1)[0]))
        start = time.perf_counter()
        images, targets = augmented(*samples.tensors(device), self.recipe)
        self.loading += time.perf_counter() - start
        with torch.autocast(device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16"):
            self.cl(images)
            loss = self.cl.loss(targets, head)
        if not loss.isfinite():
            raise Diverged(f"{label}: the loss is {loss.item()} at step {self.done + 1}. Lower the learning rate.")
        self.optimizer.zero_grad()
        (loss * _labelled_pixels(targets) if self.recipe.summed else loss).backward()
        self.optimizer.step()


def _labelled_pixels(targets: Tensor) -> Tensor:
    """Of one image, on average."""
    return (targets.isfinite() if targets.is_floating_point() else targets != IGNORED).sum() / len(targets)
