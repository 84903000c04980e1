"""The training loop. Each step depends only on the seed and its number, so a resumed run repeats an unbroken one."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import densecl
from densecl.extend import Criterion, add_up, place

from .data.augment import augmented
from .data.samples import IGNORED
from .progress import shown
from .scenario import OptimizerName, Recipe

MOMENTUM = 0.9


class Diverged(densecl.DenseCLError):
    """The loss is no longer finite."""


class Examples(Protocol):
    """What the loop needs of a task's data."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: np.ndarray) -> Self: ...

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor]: ...


def make_optimizer(cl: densecl.Learner, name: OptimizerName, rate: float, decay: float | None = None) -> Optimizer:
    """An attached optimizer. Without `decay`, its weight decay is torch's default."""
    options = {} if decay is None else {"weight_decay": decay}
    create: Callable[..., Optimizer] = torch.optim.AdamW
    if name == "sgd":
        create = functools.partial(torch.optim.SGD, momentum=MOMENTUM)
    optimizer = create(cl.parameters(), rate, fused=True, **options)
    cl.attach(optimizer)
    return optimizer


def steps_an_epoch(samples: Examples, recipe: Recipe) -> int:
    return max(1, len(samples) // recipe.batch)


@dataclass
class Training:
    """Trains the last task in `data` for `steps`. Before each of its epochs, any other task gets an epoch too.

    Attributes:
        heads: Each task's head, where that has another name.
        pooled: Draw every batch from all tasks' images instead, with no penalty.
        criterion: As for `cl.loss`.
        parallel: The learner inside DistributedDataParallel. Each rank then takes its part of every batch.
        done: The steps taken so far, those of other heads included.
        loading: The seconds spent on making batches.
    """

    cl: densecl.Learner
    data: Mapping[str, Examples]
    optimizer: Optimizer
    steps: int
    recipe: Recipe
    seed: int = 0
    heads: Mapping[str, str] = field(default_factory=dict)
    pooled: bool = False
    criterion: Criterion | None = None
    parallel: torch.nn.Module | None = None
    done: int = 0
    loading: float = 0.0

    def run(self, label: str, after_step: Callable[[], None] = lambda: None) -> None:
        plan = list(self._pooled_plan() if self.pooled else self._plan())
        head_only = round(self.recipe.warm_start * len(plan))
        self.cl.train()
        try:
            for batch in shown(plan[self.done :], label):
                self._train_only_the_head(self.done < head_only)
                for group in self.optimizer.param_groups:
                    group["lr"] = self.optimizer.defaults["lr"] * self._pace(len(plan))
                self._step({task: self.data[task][self._own(rows)] for task, rows in batch.items()}, label)
                self.done += 1
                after_step()
        finally:
            self._train_only_the_head(False)

    def _plan(self) -> Iterator[dict[str, np.ndarray]]:
        *_, current = self.data
        random, batch, left = np.random.default_rng(self.seed), self.recipe.batch, self.steps
        for task, samples in itertools.cycle(self.data.items()):
            order, count = random.permutation(len(samples)), steps_an_epoch(samples, self.recipe)
            if task == current:
                count, left = min(count, left), left - count
            yield from ({task: order[step * batch : (step + 1) * batch]} for step in range(count))
            if left <= 0:
                return

    def _pooled_plan(self) -> Iterator[dict[str, np.ndarray]]:
        pool = np.array([(task, row) for task, each in enumerate(self.data.values()) for row in range(len(each))])
        random, size = np.random.default_rng(self.seed), self.steps * self.recipe.batch
        order = np.concatenate([random.permutation(pool) for _ in range(size // len(pool) + 1)])[:size]
        for batch in np.split(order, self.steps):
            rows = {name: batch[batch[:, 0] == task, 1] for task, name in enumerate(self.data)}
            yield {name: each for name, each in rows.items() if len(each)}

    def _own(self, rows: np.ndarray) -> np.ndarray:
        rank, ranks = place() if self.parallel else (0, 1)
        return np.resize(rows, max(len(rows), ranks))[rank::ranks]

    def _pace(self, total: int) -> float:
        """A warm-up over the first tenth, then a straight line down to zero."""
        if self.recipe.schedule == "constant":
            return 1.0
        return min((self.done + 1) / max(1, total // 10), 1 - self.done / total)

    def _train_only_the_head(self, only: bool) -> None:
        *_, task = self.data
        cl, head = self.cl, self.heads.get(task, task)
        if self.recipe.warm_start and any(each.consolidated for each in cl.heads.values()):
            cl.requires_grad_(not only)
            (cl.added[head] if head in cl.added else cl.model.get_submodule(cl.heads[head].path)).requires_grad_()

    def _step(self, batch: Mapping[str, Examples], label: str) -> None:
        cl, device = self.cl, next(self.cl.parameters()).device
        rank = place()[0] if self.parallel else 0
        torch.manual_seed(int(np.random.SeedSequence([self.seed, self.done]).generate_state(rank + 1)[rank]))
        start = time.perf_counter()
        images, targets = zip(*(augmented(*each.tensors(device), self.recipe) for each in batch.values()), strict=True)
        self.loading += time.perf_counter() - start
        heads = [cl.heads[self.heads.get(task, task)] for task in batch]
        with torch.autocast(device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16"):
            outputs = (self.parallel or cl)(torch.cat(images))
            if self.pooled:
                loss = _pooled_loss(outputs, heads, targets)
            else:
                loss = cl.loss(targets[0], heads[0].name, criterion=self.criterion)
        if not (add_up(loss.detach().clone()) if self.parallel else loss).isfinite():  # all ranks stop together
            raise Diverged(f"{label}: the loss is {loss.item()} at step {self.done + 1}. Lower the learning rate.")
        self.optimizer.zero_grad()
        (loss * _labelled_pixels(targets[0]) if self.recipe.summed else loss).backward()
        self.optimizer.step()


def _pooled_loss(outputs: Mapping[str, Tensor], heads: Sequence[densecl.HeadInfo], targets: Sequence[Tensor]) -> Tensor:
    counts = list(map(len, targets))
    losses = [
        len(target) * densecl.supervised_loss(head, outputs[head.name].split(counts)[part], target)
        for part, (head, target) in enumerate(zip(heads, targets, strict=True))
    ]
    return torch.stack(losses).sum() / sum(counts)


def _labelled_pixels(targets: Tensor) -> Tensor:
    """Of one image, on average."""
    return (targets.isfinite() if targets.is_floating_point() else targets != IGNORED).sum() / len(targets)
