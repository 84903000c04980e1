"""A whole training step on a grown head, with each installed method."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import densecl

from .models import CLASSES, batch, build
from .timing import Comparison, Contender, Settings, race

PLAIN = "fine-tuning"
CASES = {"unet": (8, 96), "deeplab": (4, 128), "pspnet": (8, 128)}
STEPS = 4  # at a time, since gss does not do the same at each


def compare(settings: Settings) -> Iterator[Comparison]:
    for name in filter(CASES.__contains__, settings.models):
        title, model = build(name, settings.device)
        count, side = (2, 32) if settings.small else CASES[name]
        for method in densecl.regularizers():  # one at a time, for the memory's sake
            pair = {label: _steps(model, label, count, side) for label in (PLAIN, method)}
            comparison = race(
                "methods", f"{title}, {STEPS} steps of {count}×{side}², {method}", pair, settings, quick=True
            )
            comparison.time_ratio(method, PLAIN)
            yield comparison


def _steps(model: nn.Module, method: str, count: int, side: int) -> Contender:
    head = {"main": densecl.Head("segmentation_head", background=0)}
    cl = densecl.wrap(copy.deepcopy(model), head, [] if method == PLAIN else [method], trained=False)
    optimizer, device = torch.optim.AdamW(cl.parameters(), 1e-6, fused=True), next(model.parameters()).device
    cl.attach(optimizer)

    def step(images: Tensor, masks: Tensor) -> None:
        cl(images)
        optimizer.zero_grad()
        cl.loss(masks).backward()
        optimizer.step()

    def steps(number: int) -> None:
        for _ in range(number):
            step(*batch(count, side, device))  # new images, since gss passes over those that it holds

    steps(1)
    cl.consolidate([batch(count, side, device)])
    cl.add_classes("main", CLASSES // 4)
    return functools.partial(steps, STEPS)
