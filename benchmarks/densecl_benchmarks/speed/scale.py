"""Whether costs stay flat over many tasks and steps, and grow no faster than the data."""

import functools
import gc
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import densecl

from ..demo import SmallUNet
from .models import CLASSES, batch
from .timing import Comparison, Result, Settings, race, resident_mb

METHODS = ("distill", "ewc", "si", "replay")
EARLY = 4  # the task to compare the last with: by then the memory of images is full


def compare(settings: Settings) -> Iterator[Comparison]:
    yield _long_run(*((6, 3) if settings.small else (50, 100)), settings)
    count, side = (2, 16) if settings.small else (16, 96)
    sizes = {"usual": (count, side), "10× the images": (10 * count, side), "10× the area": (count, side)}
    data = {name: batch(*size, settings.device) for name, size in sizes.items()}
    data["10× the area"] = tuple(each.tile(2, 5) for each in data["usual"])  # type: ignore[assignment]
    tasks = {name: functools.partial(_task, *pair) for name, pair in data.items()}
    comparison = race("scale", f"consolidate, record, an epoch and evaluate, from {count}×{side}²", tasks, settings)
    for name in list(tasks)[1:]:
        comparison.time_ratio(name, "usual")
        comparison.memory_ratio(name, "usual")
    yield comparison


def _learner(device: torch.device, methods: Any) -> tuple[densecl.Learner, torch.optim.Optimizer]:
    cl = densecl.wrap(SmallUNet(CLASSES).to(device), {"main": "head"}, methods)
    cl.attach(optimizer := torch.optim.AdamW(cl.parameters(), 1e-4, fused=True))
    return cl, optimizer


def _step(cl: densecl.Learner, optimizer: torch.optim.Optimizer, images: Tensor, masks: Tensor) -> float:
    start = time.perf_counter()
    cl(images)
    optimizer.zero_grad()
    cl.loss(masks).backward()
    optimizer.step()
    torch.get_device_module(images.device).synchronize()
    return 1e3 * (time.perf_counter() - start)


def _task(images: Tensor, masks: Tensor) -> None:
    cl, optimizer = _learner(images.device, ("distill", "ewc", "replay"))
    batches = list(zip(images.split(8), masks.split(8), strict=True))
    cl.consolidate(batches)
    cl.record(batches)
    for pair in batches:
        _step(cl, optimizer, *pair)
    densecl.evaluate(cl, {"main": batches})


def _long_run(tasks: int, steps: int, settings: Settings) -> Comparison:
    device, results, held = settings.device, {}, []
    cl, optimizer = _learner(device, METHODS)
    for task in range(1, tasks + 1):
        times = [_step(cl, optimizer, *batch(2, 16, device)) for _ in range(steps)]
        cl.consolidate([batch(32, 16, device)])
        if task in (EARLY + 1, tasks):
            gc.collect()
            results[f"a step of task {task}"] = Result(min(times), statistics.median(times), None)
            in_use = torch.cuda.memory_allocated() / 1e6 if device.type == "cuda" else resident_mb()
            held.append((sum(each.nbytes for each in cl.state_dict().values()), in_use))
    comparison = Comparison("scale", f"{tasks} tasks of {steps} steps, {'+'.join(METHODS)}", device.type, results)
    comparison.time_ratio(*reversed(results))
    for name, early, late in zip(("state", "memory in use"), *held, strict=True):
        if early and late:
            comparison.ratios[f"{name}, last task / task {EARLY + 1}"] = late / early
    return comparison
