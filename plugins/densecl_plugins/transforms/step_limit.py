"""Keeping SGD from being thrown past the anchor by a stiff quadratic penalty."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import densecl
from densecl.extend import Spring, Update, blocks, from_whole, gathered, local, whole


class StepLimit(densecl.UpdateTransform):
    """Cuts a gradient that would carry a weight past its anchor to the one that lands on it.

    A weight penalty's gradient is k · (θ − anchor), with k = 2 · strength · F. Where learning rate · k > 1, an SGD step
    crosses the anchor, and a little beyond that training diverges. Only those weights are limited. Adam and its known
    kin are left alone: their steps do not grow with the gradient.
    """

    name, automatic = "step-limit", True

    def __init__(self) -> None:
        self._rates: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()

    @densecl.hookimpl(trylast=True)  # other transforms see the plain formula's gradient
    def transform_update(self, update: Update) -> Callable[[], None] | None:
        if update.adaptive:
            return None
        optimizer, springs = update.optimizer, update.springs()
        for group in optimizer.param_groups:
            rate = float(group.get("lr", self._rates.get(optimizer, 0))) / update.loss_scale
            rate *= 1 + group.get("momentum", 0) if group.get("nesterov") else 1
            for weight in group["params"]:
                own = springs.get(weight, []) if weight.grad is not None else []
                stiff = rate * sum(each.stiffness * each.peak for each in own) > 1
                rotated = next((each for each in own if each.basis), None)
                # Gathering a shard takes every rank, so that must not depend on what one of them has measured.
                if rotated and (stiff or local(weight) is not weight):
                    _limit_rotated(weight, rotated, [each for each in own if each is not rotated], rate)
                elif stiff:
                    _limit(local(weight), local(weight.grad), own, rate)
        stated = all("lr" in group for group in optimizer.param_groups)
        if stated or optimizer in self._rates or not any(springs.values()):
            return None
        before = [(each, each.detach().clone(), each.grad.clone()) for each in springs if each.grad is not None]
        return functools.partial(self._measure_rate, weakref.ref(optimizer), before)

    @torch.no_grad()
    def _measure_rate(self, optimizer: Any, steps: list[Any]) -> None:
        """An optimizer that does not state its learning rate shows it in its first step."""
        if length := sum(float(slope.square().sum()) for _, _, slope in steps):
            self._rates[optimizer()] = sum(float(((old - new) * slope).sum()) for new, old, slope in steps) / length


@torch.no_grad()
def _limit_rotated(weight: Any, spring: Spring, others: list[Spring], rate: float) -> None:
    """A stiff direction's gradient is divided by rate · k. Other penalties count everywhere as at their stiffest."""
    besides = sum(each.stiffness * each.peak for each in others)
    besides = max(gathered(besides)) if others and local(weight) is not weight else besides
    excess = (spring.importance * (rate * spring.stiffness)).add_(rate * besides).clamp_min_(1)
    gradient = spring.basis.back(spring.basis.turn(whole(weight.grad).to(excess.dtype)) / excess)
    local(weight.grad).copy_(local(from_whole(gradient, weight)))


@torch.no_grad()
def _limit(weight: Tensor, grad: Tensor, springs: list[Spring], rate: float) -> None:
    """Several penalties on one weight act as one, anchored at their weighted mean."""
    state = [tensor for spring in springs for tensor in (spring.importance, spring.anchor)]
    for now, gradient, *parts in blocks(weight, grad, *state):
        each = [importance * spring.stiffness for spring, importance in zip(springs, parts[::2], strict=True)]
        total = functools.reduce(Tensor.add, each)
        if not total.numel() or (total.is_cpu and total.max() * rate <= 1):
            continue
        offsets = [stiffness / total * (now - anchor) for stiffness, anchor in zip(each, parts[1::2], strict=True)]
        landing = functools.reduce(Tensor.add, offsets) / rate
        overshoots = (total * rate > 1) & ((gradient - landing) * landing.sign() > 0)
        gradient.copy_(torch.where(overshoots, landing, gradient))
