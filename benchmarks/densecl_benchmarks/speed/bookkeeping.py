"""What step-wise methods add to a step, without the forward and backward passes that any implementation makes."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import densecl

from . import avalanche_peer
from .models import build
from .timing import Comparison, Contender, Settings, race

METHODS = {"si": 1, "mas": 1, "gem": 3, "agem": 3}  # and the number of old tasks
BARE = "the passes alone"


class StandIn(nn.Module):
    """Holds a real network's modules and weights, but its passes cost next to nothing: the gradients are made up.

    An image's first value says which task it is from. Each old task's gradient opposes the new one's, so that GEM
    has to project at every step.
    """

    def __init__(self, body: nn.Module, gradients: list[list[Tensor]]) -> None:
        super().__init__()
        self.body, self.head, self.gradients = copy.deepcopy(body), nn.Linear(1, 2), gradients

    def forward(self, images: Tensor) -> Tensor:
        task = int(images[0, 0])
        scores: Tensor = self.head(_Given.apply(images, self.gradients[task], task == 0, *self.body.parameters()))
        return scores


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, gradients: list[Tensor], fresh: bool, *weights: Tensor) -> Tensor:
        ctx.gradients, ctx.fresh = gradients, fresh
        return images.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # Methods change the new task's gradient in place, so that one is a copy.
        return None, None, None, *(each.clone() if ctx.fresh else each.detach() for each in ctx.gradients)


def compare(settings: Settings) -> Iterator[Comparison]:
    for name in settings.models:
        title, body = build(name, settings.device)
        new = [1e-2 * torch.randn_like(weight) for weight in body.parameters()]
        gradients = [new, *([1e-2 * torch.randn_like(each) - each for each in new] for _ in range(3))]
        for method, tasks in METHODS.items():
            create = functools.partial(StandIn, body, gradients)
            yield _compare(f"{title}, {method}, {tasks} old task{'s' * (tasks > 1)}", method, create, tasks, settings)


def _compare(case: str, method: str, create: Callable[[], StandIn], tasks: int, settings: Settings) -> Comparison:
    device = settings.device
    data = [
        (torch.full((2, 1), float(task), device=device), torch.arange(2, device=device)) for task in range(tasks + 1)
    ]
    bare, cl = create().to(device), densecl.wrap(create().to(device), {"main": "head"}, method, trained=False)
    extra = {"gem": data[1:], "agem": data[1:2]}.get(method, [])
    contenders: dict[str, Contender] = {
        BARE: functools.partial(_step, bare, _optimizer(bare), data[0], functools.partial(_passes, bare, extra)),
        "densecl": functools.partial(_step, cl.model, optimizer := _optimizer(cl), data[0], cl.penalty),
    }
    cl.attach(optimizer)
    for old in data[1:]:
        contenders["densecl"]()
        cl.consolidate([old])
    if avalanche_peer.INSTALLED:
        peer = create().to(device)
        contenders["Avalanche"] = avalanche_peer.stepper(method, peer, _optimizer(peer), data[0], data[1:])
    comparison = race("bookkeeping", case, contenders, settings)
    added = {name: result.best_ms - comparison.results[BARE].best_ms for name, result in comparison.results.items()}
    if "Avalanche" in added:
        comparison.ratios["time added, densecl / Avalanche"] = added["densecl"] / added["Avalanche"]
    return comparison


def _passes(model: nn.Module, batches: list[Any]) -> int:
    """What is left of the passes on the memory, which the peers must make too. It adds nothing to the loss."""
    for images, labels in batches:
        torch.autograd.grad(F.cross_entropy(model(images), labels), list(model.parameters()))
    return 0


def _optimizer(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(module.parameters(), 1e-4, fused=True)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any, penalty: Callable[[], Any]) -> None:
    optimizer.zero_grad()
    (F.cross_entropy(model(batch[0]), batch[1]) + penalty()).backward()
    optimizer.step()
