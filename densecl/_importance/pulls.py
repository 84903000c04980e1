"""Telling how much of `.grad` the quadratic penalties account for, when an optimizer is about to step."""

import collections
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from densecl._common.optimizers import alive, parameter_ids
from densecl._distributed.shards import local
from densecl._importance.state import Named
from densecl._kernels import QuadraticKernel, Term, portable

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


class Pull:
    """How strongly one quadratic is present in its parameters' `.grad`.

    Between `backward` and the step, gradients are accumulated, unscaled, clipped or dropped, all out of sight.
    Each of those multiplies them by one number, which a small sample of `.grad` gives away.
    """

    def __init__(self, groups: list[tuple[list[Term], QuadraticKernel]]) -> None:
        self._groups = groups
        self.terms = terms = [term for members, _ in groups for term in members]
        self._passes: collections.deque[_Backward] = collections.deque(maxlen=1024)
        self._at_step: Tensor | None = None
        self._served: set[int] = set()
        if terms:
            self._witness = max((term.weight for term in terms), key=torch.numel)
            spaced = torch.arange(SAMPLE, device=self._witness.device) * (local(self._witness).numel() - 1)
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
        _pulls[self] = None
        for optimizer in alive(_in_step):  # a step that raised leaves its entry
            if self in _in_step.get(optimizer, ()):
                end_step(optimizer)
        return lambda: setattr(backward, "after", self._sample())

    def _sample(self) -> Tensor | None:
        grad = self._witness.grad
        return None if grad is None else local(grad).detach().to_dense().take(self._places)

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

    def take_out_of(self, gradients: dict[int, Tensor]) -> None:
        """Subtract this penalty's part from copies of `.grad`, given by the parameter's id."""
        factor = torch.tensor(-self.stiffness(1.0), dtype=torch.float64)
        for members, kernel in self._groups:
            terms = [term for term in members if id(term.weight) in gradients]
            outputs = [gradients[id(term.weight)] for term in terms]
            if [each.dtype for each in outputs] != [term.weight.dtype for term in members]:
                kernel = portable.Quadratic([term._replace(weight=local(term.weight)) for term in terms])
            kernel.gradient(outputs, [True] * len(outputs), factor.to(members[0].anchor.dtype))

    @functools.cached_property
    def peaks(self) -> list[float]:
        importances = (term.importance for term in self.terms)
        return [1.0 if each is None or not each.numel() else float(each.max()) for each in importances]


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


def pulls_in_step(optimizer: Optimizer) -> list[Pull]:
    """The penalties in the gradients that `optimizer` is about to use. The first call in a step samples `.grad`."""
    if optimizer not in _in_step:
        owned = parameter_ids(optimizer)
        concerned = (pull for pull in alive(_pulls) if any(id(term.weight) in owned for term in pull.terms))
        if not (taken := [pull for pull in concerned if pull.take(optimizer)]):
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
        pull.take_out_of({id(parameters[name]): local(each) for name, each in copies.items()})
    return copies
