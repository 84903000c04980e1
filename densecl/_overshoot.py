"""Keeping SGD from being thrown past the anchor by a stiff quadratic penalty.

The penalty's gradient is k · (θ − anchor), with k = 2 · strength · F. Where learning rate · k > 1, an SGD step
crosses the anchor, and a little beyond that training diverges. So just before the step, on just those
coordinates, a gradient that would cross the anchor is cut to the one that lands on it. Until then `.grad` is
the plain formula's. Adam and its kin are left alone: their steps do not grow with the gradient.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import ASGD, SGD, Optimizer

from ._kernels import Term, portable
from ._steps import Observer, observe

SAMPLE = 64


@dataclass
class _Backward:
    """One backward pass through a penalty, with a sample of `.grad` from before and after it."""

    scale: Tensor
    strength: float
    before: Tensor | None
    after: Tensor | None = None


class Pull:
    """How strongly one quadratic is present in its parameters' `.grad`.

    Between `backward` and the step, gradients are accumulated, unscaled, clipped or dropped, all out of sight.
    Each of those multiplies them by one number, which a small sample of `.grad` gives away.
    """

    def __init__(self, terms: list[Term]) -> None:
        self.terms = terms
        self._passes: collections.deque[_Backward] = collections.deque(maxlen=1024)
        self._at_step: Tensor | None = None
        self._served: set[int] = set()
        if terms:
            self._witness = max((term.weight for term in terms), key=torch.numel)
            spaced = torch.arange(SAMPLE, device=self._witness.device) * (self._witness.numel() - 1)
            self._places = spaced // (SAMPLE - 1)

    def begin(self, scale: Tensor, strength: float) -> Callable[[], None]:
        """Note a backward pass. Gives the function to call once it is over."""
        if self._served:
            self._passes.clear()
            self._served.clear()
        backward = _Backward(scale * strength, strength, self._sample())
        if self._passes and self._passes[-1].after is None:  # penalty() was called twice for this pass
            backward.scale = backward.scale + self._passes.pop().scale
        self._passes.append(backward)
        _limiter.pulls[self] = None
        observe(_limiter)
        return lambda: setattr(backward, "after", self._sample())

    def _sample(self) -> Tensor | None:
        grad = self._witness.grad
        return None if grad is None else grad.detach().to_dense().take(self._places)

    def take(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer` is about to use gradients that this penalty is part of."""
        if id(optimizer) in self._served or not self._passes:
            return False
        if not self._served:
            self._at_step = self._sample()
        self._served.add(id(optimizer))
        return True

    def stiffness(self, loss_scale: float) -> float:
        """The factor of F · (θ − anchor) in `.grad`. Where the samples do not tell, the penalty counts once."""
        passes = list(self._passes)
        total = 0.0
        for backward, later in zip(passes, [each.before for each in passes[1:]] + [self._at_step], strict=True):
            factor = _ratio(later, backward.after)
            total += 2 * float(backward.scale)
            total = 2 * backward.strength * loss_scale if factor is None else factor and total * factor
        return total

    @functools.cached_property
    def peaks(self) -> list[float]:
        return [1.0 if term.importance is None else float(term.importance.max()) for term in self.terms]


def _ratio(later: Tensor | None, earlier: Tensor | None) -> float | None:
    """The number that `earlier` was multiplied by to give `later`, if that is all that happened."""
    if later is None:
        return 0.0
    if earlier is None or not earlier.any():  # an unused layer, say
        return None
    if not later.any():
        return 0.0
    now, then = later.cpu().double(), earlier.cpu().double()
    factor = float(now @ then / (then @ then))
    return factor if (now - factor * then).norm() <= 0.02 * now.norm() else None


class _Limiter(Observer):
    def __init__(self) -> None:
        self.pulls: weakref.WeakKeyDictionary[Pull, None] = weakref.WeakKeyDictionary()

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        pulls = [
            pull for pull in self.pulls if any(id(term.weight) in owned for term in pull.terms) and pull.take(optimizer)
        ]
        if not pulls or not (isinstance(optimizer, (SGD, ASGD)) or "SGD" in type(optimizer).__name__):
            return
        loss_scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales the gradients itself
        loss_scale = 1.0 if loss_scale is None else float(loss_scale)
        springs = collections.defaultdict(list)
        for pull in pulls:
            stiffness = max(0.0, pull.stiffness(loss_scale))
            for term, peak in zip(pull.terms, pull.peaks, strict=True):
                springs[id(term.weight)].append((stiffness, term, peak))
        for group in optimizer.param_groups:
            rate = float(group["lr"]) * (1 + group["momentum"] if group.get("nesterov") else 1) / loss_scale
            for weight in group["params"]:
                found = springs.get(id(weight), [])
                if weight.grad is not None and rate * sum(stiffness * peak for stiffness, _, peak in found) > 1:
                    _limit(weight, weight.grad, [(stiffness, term) for stiffness, term, _ in found], rate)


def _limit(weight: Tensor, grad: Tensor, springs: list[tuple[float, Term]], rate: float) -> None:
    """Several penalties on one weight act as one, anchored at their weighted mean."""
    state = [tensor for _, term in springs for tensor in (portable.importance_of(term), term.anchor)]
    for now, gradient, *parts in portable.blocks(weight, grad, *state):
        each = [importance * spring[0] for spring, importance in zip(springs, parts[::2], strict=True)]
        total = functools.reduce(Tensor.add, each)
        if total.is_cpu and total.max() * rate <= 1:
            continue
        offsets = [stiffness / total * (now - anchor) for stiffness, anchor in zip(each, parts[1::2], strict=True)]
        landing = functools.reduce(Tensor.add, offsets) / rate
        overshoots = (total * rate > 1) & ((gradient - landing) * landing.sign() > 0)
        gradient.copy_(torch.where(overshoots, landing, gradient))


_limiter = _Limiter()
