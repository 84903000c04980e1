"""Whether costs stay flat over many tasks and steps, and grow no faster than the data."""

import copy
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import densecl

from ..demo import SmallUNet
from .models import CLASSES, batch
from .timing import Comparison, Settings, race, resident_mb

PLAIN = "an epoch without densecl"
METHODS = ("distill", "ewc", "si", "replay")
EARLY = 5  # the task to compare the last with: by then the memory of images is full


def compare(settings: Settings) -> Iterator[Comparison]:
    yield _long_run(*((6, 3) if settings.small else (50, 100)), settings)
    count, side = (2, 16) if settings.small else (8, 96)
    sizes = {"usual": (count, side), "10× the images": (10 * count, side), "10× the area": (count, side)}
    data = {name: batch(*size, settings.device) for name, size in sizes.items()}
    data["10× the area"] = tuple(each.tile(2, 5) for each in data["usual"])  # type: ignore[assignment]
    tasks = {name: functools.partial(_task, *pair) for name, pair in data.items()}
    model = SmallUNet(CLASSES).to(settings.device)
    tasks |= {f"{PLAIN}, {name}": functools.partial(_plain_epoch, model, *pair) for name, pair in data.items()}
    comparison = race("scale", f"consolidate, record, an epoch and evaluate, from {count}×{side}²", tasks, settings)
    for name in list(data)[1:]:
        comparison.time_ratio(f"{PLAIN}, {name}", f"{PLAIN}, usual")
        comparison.time_ratio(name, "usual")
        comparison.memory_ratio(name, "usual")
    yield comparison


def _learner(device: torch.device, methods: Any) -> tuple[densecl.Learner, torch.optim.Optimizer]:
    cl = densecl.wrap(SmallUNet(CLASSES).to(device), {"main": "head"}, methods, trained=False)
    return cl, _attached(cl)


def _attached(cl: densecl.Learner) -> torch.optim.Optimizer:
    cl.attach(optimizer := torch.optim.AdamW(cl.parameters(), 1e-4, fused=True))
    return optimizer


def _step(cl: densecl.Learner, optimizer: torch.optim.Optimizer, images: Tensor, masks: Tensor) -> None:
    cl(images)
    optimizer.zero_grad()
    cl.loss(masks).backward()
    optimizer.step()


def _task(images: Tensor, masks: Tensor) -> None:
    cl, optimizer = _learner(images.device, ("distill", "ewc", "replay"))
    batches = list(zip(images.split(8), masks.split(8), strict=True))
    cl.consolidate(batches)
    cl.record(batches)
    for pair in batches:
        _step(cl, optimizer, *pair)
    densecl.evaluate(cl, {"main": batches})


def _plain_epoch(model: nn.Module, images: Tensor, masks: Tensor) -> None:
    for part, target in zip(images.split(8), masks.split(8), strict=True):
        F.cross_entropy(model(part), target).backward()


def _long_run(tasks: int, steps: int, settings: Settings) -> Comparison:
    """A copy of the learner waits at an early task, so that the two are timed side by side."""
    device, learners, held = settings.device, {}, []
    cl, optimizer = _learner(device, METHODS)
    for task in range(1, tasks + 1):
        for _ in range(steps):
            _step(cl, optimizer, *batch(2, 16, device))
        cl.consolidate([batch(32, 16, device)])
        if task in (EARLY, tasks):
            learners[f"a step after task {task}"] = copy.deepcopy(cl) if task == EARLY else cl
            gc.collect()
            in_use = torch.cuda.memory_allocated() / 1e6 if device.type == "cuda" else resident_mb()
            held.append((sum(each.nbytes for each in cl.state_dict().values()), in_use))
    pair = {
        name: functools.partial(_step, each, _attached(each), *batch(2, 16, device)) for name, each in learners.items()
    }
    comparison = race("scale", f"{tasks} tasks of {steps} steps, {'+'.join(METHODS)}", pair, settings)
    comparison.time_ratio(*reversed(pair))
    for name, early, late in zip(("state", "memory in use"), *held, strict=True):
        if early and late:
            comparison.ratios[f"{name}, last task / task {EARLY}"] = late / early
    return comparison
