"""Keeping SGD from being thrown past the anchor by a stiff quadratic penalty.

The penalty's gradient is k · (θ − anchor), with k = 2 · strength · F. Where learning rate · k > 1, an SGD step
crosses the anchor, and a little beyond that training diverges. So just before the step, on just those
coordinates, a gradient that would cross the anchor is cut to the one that lands on it. Until then `.grad` is
the plain formula's. Adam and its known kin are left alone: their steps do not grow with the gradient.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._kernels import QuadraticKernel, Term, portable
from ._shards import local
from ._steps import Observer, alive, observe, parameter_ids

SAMPLE = 64
ADAPTIVE = ("adam", "adagrad", "adadelta", "adafactor", "rmsprop", "rprop", "lbfgs", "muon", "lion", "lamb", "shampoo")


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether it is known to take steps that do not grow with the gradient. Any other is taken for a kind of SGD."""
    inner = getattr(optimizer, "optim", None) or getattr(optimizer, "base_optimizer", None)  # ZeRO's and SAM's
    kinds = type(inner if isinstance(inner, Optimizer) else optimizer).__mro__
    return any(name in kind.__name__.lower() for kind in kinds for name in ADAPTIVE)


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
        _limiter.pulls[self] = None
        for optimizer in alive(_limiter.found):  # a step that raised leaves its entry
            if self in _limiter.found.get(optimizer, ()):
                _limiter.found.pop(optimizer, None)
        observe(_limiter)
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
    if optimizer not in _limiter.found:
        owned = parameter_ids(optimizer)
        concerned = (pull for pull in alive(_limiter.pulls) if any(id(term.weight) in owned for term in pull.terms))
        if not (taken := [pull for pull in concerned if pull.take(optimizer)]):
            return []
        _limiter.found[optimizer] = taken
        observe(_limiter)
    return _limiter.found[optimizer]


def task_gradient(parameters: Mapping[str, Tensor], optimizer: Optimizer) -> dict[str, Tensor]:
    """In `before_step`: each `.grad` less what the quadratic penalties put there. Read it, and do not change it."""
    found = {name: weight.grad for name, weight in parameters.items() if weight.grad is not None}
    if pulls := pulls_in_step(optimizer):
        found = {name: torch.empty_like(parameters[name]).copy_(grad.to_dense()) for name, grad in found.items()}
    with torch.no_grad():
        for pull in pulls:
            pull.take_out_of({id(parameters[name]): local(grad) for name, grad in found.items()})
    return found


class _Limiter(Observer):
    last = True  # step-wise methods see the plain formula's gradient

    def __init__(self) -> None:
        self.pulls: weakref.WeakKeyDictionary[Pull, None] = weakref.WeakKeyDictionary()
        self.found: weakref.WeakKeyDictionary[Optimizer, list[Pull]] = weakref.WeakKeyDictionary()
        self._rates: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()
        self._before: weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, ...]]] = weakref.WeakKeyDictionary()

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        pulls = pulls_in_step(optimizer)
        self.found.pop(optimizer, None)
        if not pulls or is_adaptive(optimizer):
            return
        if not all("lr" in group for group in optimizer.param_groups) and optimizer not in self._rates:
            weights = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
            self._before[optimizer] = [(each, each.clone(), each.grad.clone()) for each in weights]
        loss_scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales the gradients itself
        loss_scale = 1.0 if loss_scale is None else float(loss_scale)
        springs = collections.defaultdict(list)
        for pull in pulls:
            stiffness = max(0.0, pull.stiffness(loss_scale))
            for term, peak in zip(pull.terms, pull.peaks, strict=True):
                springs[id(term.weight)].append((stiffness, term, peak))
        for group in optimizer.param_groups:
            rate = float(group.get("lr", self._rates.get(optimizer, 0))) / loss_scale
            rate *= 1 + group.get("momentum", 0) if group.get("nesterov") else 1
            for weight in group["params"]:
                found = springs.get(id(weight), [])
                if weight.grad is not None and rate * sum(stiffness * peak for stiffness, _, peak in found) > 1:
                    _limit(local(weight), local(weight.grad), [spring[:2] for spring in found], rate)

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        """An optimizer that does not state its learning rate shows it in its first step."""
        steps = self._before.pop(optimizer, [])
        if length := sum(float(slope.square().sum()) for _, _, slope in steps):
            self._rates[optimizer] = sum(float(((old - new) * slope).sum()) for new, old, slope in steps) / length


def _limit(weight: Tensor, grad: Tensor, springs: list[tuple[float, Term]], rate: float) -> None:
    """Several penalties on one weight act as one, anchored at their weighted mean."""
    state = [tensor for _, term in springs for tensor in (portable.importance_of(term), term.anchor)]
    for now, gradient, *parts in portable.blocks(weight, grad, *state):
        each = [importance * spring[0] for spring, importance in zip(springs, parts[::2], strict=True)]
        total = functools.reduce(Tensor.add, each)
        if not total.numel() or (total.is_cpu and total.max() * rate <= 1):
            continue
        offsets = [stiffness / total * (now - anchor) for stiffness, anchor in zip(each, parts[1::2], strict=True)]
        landing = functools.reduce(Tensor.add, offsets) / rate
        overshoots = (total * rate > 1) & ((gradient - landing) * landing.sign() > 0)
        gradient.copy_(torch.where(overshoots, landing, gradient))


_limiter = _Limiter()
