"""The EWC penalty's value and gradient, added to gradients that are already there, as in a training step."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import densecl
from densecl_plugins.regularizers.ewc import EWC

from . import avalanche_peer
from .models import build, twin
from .timing import Comparison, Contender, Settings, check_same, race

STRENGTH = 300.0
FLOOR = "memory floor"


class GivenFisher(EWC):
    """The real penalty on made-up importances, none of them zero."""

    name = "ewc"
    needs_batches = False

    def __init__(self, next_importance: Callable[[], dict[str, Tensor]]) -> None:
        super().__init__(STRENGTH)
        self._next_importance = next_importance

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        return {f"model.{name}": values for name, values in self._next_importance().items()}


def compare(settings: Settings) -> Iterator[Comparison]:
    for name in settings.models:
        yield _compare(name, settings)


def _compare(name: str, settings: Settings) -> Comparison:
    title, model = build(name, settings.device)
    weights = list(model.parameters())
    many = 6 if settings.small else 50
    importance: dict[str, Tensor] = {}
    learners = {
        tasks: densecl.wrap(twin(model), regularizers=[GivenFisher(lambda: importance)]) for tasks in (1, 5, many)
    }
    avalanche = avalanche_peer.EWC(model, STRENGTH) if avalanche_peer.INSTALLED else None
    for task in range(many):
        if task < 5:
            importance = {key: torch.rand_like(weight) for key, weight in model.named_parameters()}
        if task == 0:
            first = list(importance.values()), [weight.detach().clone() for weight in weights]
        if task < 5 and avalanche:
            avalanche.end_task(importance)
        for tasks, cl in learners.items():
            if task < tasks:
                cl.consolidate()
        with torch.no_grad():
            for weight, step in zip(weights, importance.values(), strict=True):
                weight.add_(step, alpha=1e-3)

    one_task = {"densecl": _with_backward(learners[1].penalty)}
    one_task["plain PyTorch"] = _with_backward(_formula, weights, *first)
    one_task["torch.foreach"] = functools.partial(_foreach, weights, *first)
    if settings.compiled:
        one_task["torch.compile"] = _with_backward(torch.compile(_formula, dynamic=False), weights, *first)
    five_tasks = {"densecl, 5 tasks": _with_backward(learners[5].penalty)}
    if avalanche:
        one_task["Avalanche"] = _with_backward(avalanche.penalty, 1)
        five_tasks["Avalanche, 5 tasks"] = _with_backward(avalanche.penalty, 5)
    for group in (one_task, five_tasks):
        _check_agreement(group, weights)
    count = sum(weight.numel() for weight in weights)
    floors = _floors(count, settings.device)
    contenders = one_task | five_tasks | {f"densecl, {many} tasks": _with_backward(learners[many].penalty)} | floors

    comparison = race("penalty", f"{title}, {count / 1e6:.1f}M in {len(weights)} tensors", contenders, settings)
    comparison.results[FLOOR] = min(map(comparison.results.pop, floors), key=lambda result: result.best_ms)
    for peer in list(one_task)[1:]:
        comparison.time_ratio(peer, "densecl")
    comparison.time_ratio("Avalanche, 5 tasks", "densecl, 5 tasks")
    comparison.time_ratio(f"densecl, {many} tasks", "densecl")
    comparison.time_ratio("densecl", FLOOR)
    held = {
        tasks: sum(tensor.nbytes for tensor in cl.regularizers["ewc"].state_dict().values())
        for tasks, cl in learners.items()
    }
    comparison.ratios[f"state held, {many} tasks / 1 task"] = held[many] / held[1]
    return comparison


def _with_backward(penalty: Callable[..., Tensor], *arguments: object) -> Callable[[], Tensor]:
    def contender() -> Tensor:
        value = penalty(*arguments)
        value.backward()
        return value.detach()

    return contender


def _formula(weights: list[Tensor], importance: list[Tensor], anchors: list[Tensor]) -> Tensor:
    parts = zip(weights, importance, anchors, strict=True)
    return STRENGTH * torch.stack([(f * (weight - anchor).square()).sum() for weight, f, anchor in parts]).sum()


@torch.no_grad()
def _foreach(weights: Any, importance: list[Tensor], anchors: list[Tensor]) -> Tensor:
    """Outside autograd, so it ignores loss scaling: the least that multi-tensor torch operations can do."""
    offsets = torch.foreach.sub(weights, anchors)
    pulls = torch.foreach.mul(offsets, importance)
    torch.foreach.add_([weight.grad for weight in weights], pulls, alpha=2 * STRENGTH)
    if weights[0].is_cpu:  # where a dot product is quicker, and a norm of 100M floats is off by a tenth
        left, right = ([part for each in side for part in each.flatten().split(2**22)] for side in (offsets, pulls))
        return STRENGTH * torch.stack(list(map(torch.dot, left, right, strict=False))).sum()
    torch.foreach.mul_(offsets, pulls)
    return STRENGTH * torch.stack(torch.foreach.norm(offsets, ord=1)).sum()


def _check_agreement(contenders: dict[str, Callable[[], Tensor]], weights: list[nn.Parameter]) -> None:
    wanted: list[Tensor] = []
    for name, contender in contenders.items():
        gradients = [torch.zeros_like(weight) for weight in weights]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        found = [contender(), *gradients]
        wanted = wanted or found
        check_same(name, found, wanted)


def _floors(count: int, device: torch.device) -> dict[str, Contender]:
    """Ways to move 32 bytes a parameter through four flat arrays. The quickest is the floor."""
    # NumPy's memory has huge pages, which make the floor lower.
    a, b, c, d = (torch.from_numpy(np.full(count, 1e-3, np.float32)).to(device) for _ in range(4))
    return {
        "copy": lambda: (a.copy_(b), c.copy_(d), b.copy_(a), d.copy_(c)),
        "read": lambda: (a @ b, c @ d, a @ b, c @ d),
        "read and write": lambda: (a.addcmul_(b, c), d.addcmul_(b, c)),
    }
