"""Telling how much of `.grad` the quadratic penalties account for, when an optimizer is about to step."""

import abc
import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import queue_callback
from torch.optim import Optimizer

from densecl._common.late import Late
from densecl._common.optimizers import alive, parameter_ids
from densecl._common.tensors import sum_dtype
from densecl._compat import writes_grad
from densecl._distributed.shards import local
from densecl._importance.state import Named

SAMPLE = 64
_pulls: weakref.WeakKeyDictionary[Pull, None] = weakref.WeakKeyDictionary()
_in_step: weakref.WeakKeyDictionary[Optimizer, list[Pull]] = weakref.WeakKeyDictionary()


@dataclass
class _Backward:
    """One backward pass through a penalty, with a sample of `.grad` from before and after it."""

    scale: Tensor
    strength: float
    before: Tensor | None
    after: Tensor | None = None


class Spring(NamedTuple):
    """One weight penalty's part of one parameter's gradient: stiffness · importance · (weight − anchor).

    Attributes:
        stiffness: Twice the penalty's strength, times any loss scaling, accumulation and clipping since.
        importance, anchor: This rank's part of them or, with a `basis`, the whole of them.
        peak: The largest importance.
        basis: If the importance holds in a rotated basis, an object whose `turn` and `back` lead into it and out.
    """

    stiffness: float
    importance: Tensor
    anchor: Tensor
    peak: float
    basis: Any = None


class Pull(abc.ABC):
    """How strongly one quadratic penalty on `weights` is present in their `.grad`.

    A penalty with an autograd function of its own keeps one, so that the step limit and `task_gradient` know of it.
    Between `backward` and the step, gradients are accumulated, unscaled, clipped or dropped, all out of sight. Each of
    those multiplies them by one number, which a small sample of `.grad` gives away.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self._passes: collections.deque[_Backward] = collections.deque(maxlen=1024)
        self._at_step: Tensor | None = None
        self._served: set[int] = set()
        self._late = Late()
        if weights:
            self._witness = max(weights, key=torch.numel)
            spaced = torch.arange(SAMPLE, device=self._witness.device) * (local(self._witness).numel() - 1)
            shape = local(self._witness).shape
            self._places = torch.unravel_index(spaced // (SAMPLE - 1), shape) if shape.numel() else ()

    @abc.abstractmethod
    def springs(self, stiffness: float) -> list[Spring]:
        """One for each of its `weights`."""

    @abc.abstractmethod
    def add_to(self, gradients: dict[int, Tensor], factor: float) -> None:
        """Add factor · importance · (weight − anchor) to this rank's part of tensors, given by the weight's id."""

    def note_backward(self, scale: Tensor, strength: float) -> None:
        """Call it in the backward pass of scale · strength · Σ importance · (weight − anchor)²."""
        if not writes_grad():
            return
        if self._served:
            self._passes.clear()
            self._served.clear()
        backward = _Backward(scale.detach() * strength, strength, self._sample())
        if self._passes and self._passes[-1].after is None:  # penalty() was called twice for this pass
            backward.scale = backward.scale + self._passes.pop().scale
        self._passes.append(backward)
        _pulls[self] = None
        for optimizer in alive(_in_step):  # a step that raised leaves its entry
            if self in _in_step.get(optimizer, ()):
                end_step(optimizer)
        # Twice, to come after DDP's own callback, which writes the averaged gradients.
        queue_callback(lambda: queue_callback(lambda: setattr(backward, "after", self._sample())))

    def _sample(self) -> Tensor | None:
        grad = self._witness.grad
        return None if grad is None else local(grad).detach().to_dense()[self._places].flatten().clone()

    def _take(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer` is about to use gradients that this penalty is part of."""
        if id(optimizer) in self._served or not self._passes:
            return False
        if not self._served:
            self._at_step = self._sample()
        self._served.add(id(optimizer))
        return True

    def stiffness(self, loss_scale: float) -> Tensor:
        """The factor of F · (θ − anchor) in `.grad`. Where the samples do not tell, the penalty counts once."""
        passes = list(self._passes)
        total = local(self._witness).new_zeros((), dtype=sum_dtype(self._witness.dtype))
        for backward, later in zip(passes, [each.before for each in passes[1:]] + [self._at_step], strict=True):
            factor = _ratio(later, backward.after, total)
            total = torch.where(factor == 0, 0, (total + 2 * backward.scale.to(total)) * factor)
            total = torch.where(factor.isnan(), 2 * backward.strength * loss_scale, total)
        return total

    def recent_stiffness(self, loss_scale: float) -> float:
        """`stiffness` over `loss_scale`. On an accelerator it is that of the last step, which needs no waiting."""
        now = (self.stiffness(loss_scale) / loss_scale).nan_to_num(0, 0, 0).clamp_min(0)
        return (not now.is_cpu and self._late.swap(now)) or float(now)


def _ratio(later: Tensor | None, earlier: Tensor | None, like: Tensor) -> Tensor:
    """The number that `earlier` was multiplied by to give `later`, or NaN if that is not all that happened."""
    if later is None or earlier is None or not len(earlier):
        return torch.full_like(like, 0 if later is None else torch.nan)
    size = earlier.abs().max().to(like)  # in an unused layer it is 0, which gives NaN
    now, then = later.to(like) / size, earlier.to(like) / size
    factor = (now * then).sum() / then.square().sum()
    return torch.where((now - factor * then).norm() <= 0.02 * now.norm(), factor, torch.nan)


def pulls_in_step(optimizer: Optimizer) -> list[Pull]:
    """The penalties in the gradients that `optimizer` is about to use. The first call in a step samples `.grad`."""
    if optimizer not in _in_step:
        owned = parameter_ids(optimizer)
        concerned = (pull for pull in alive(_pulls) if any(id(each) in owned for each in pull.weights))
        if not (taken := [pull for pull in concerned if pull._take(optimizer)]):
            return []
        _in_step[optimizer] = taken
    return _in_step[optimizer]


def end_step(optimizer: Optimizer) -> None:
    _in_step.pop(optimizer, None)


@torch.no_grad()
def task_gradient(parameters: Named, optimizer: Optimizer, out: Named | None = None) -> dict[str, Tensor]:
    """In `before_step` or `transform_update`: each `.grad`, less what the weight penalties put there.

    Args:
        parameters: By name.
        optimizer: The one that is about to step.
        out: Tensors laid out like the parameters, to write to. Without them, the result may be `.grad` itself.

    Returns:
        The gradients of those parameters that have one, by name.
    """
    found = {name: weight.grad for name, weight in parameters.items() if weight.grad is not None}
    pulls = pulls_in_step(optimizer)
    if not found or not (pulls or out):
        return found
    copies = {name: out[name] if out else torch.empty_like(parameters[name]) for name in found}
    torch.foreach.copy_(list(map(local, copies.values())), [local(each).to_dense() for each in found.values()])
    for pull in pulls:
        gradients = {id(parameters[name]): local(each) for name, each in copies.items()}
        pull.add_to(gradients, -float(pull.stiffness(1.0)))
    return copies
