"""How much each weight has lowered the loss along the way that training took."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._kernels import QuadraticKernel, Term, backend, is_dense, portable
from ._overshoot import pulls_in_step
from ._shards import local
from ._state import Named, PerWeight, State, below
from ._tensors import sum_dtype


class Path(State):
    """Σ_steps −g · Δθ for each weight, where g is `.grad` less what the quadratic penalties put there.

    Call `before_step` and `after_step` from the hooks of those names. Both are a few fused passes on the device.

    Attributes:
        gradient: g in the step that is being taken, by name.
        steps: The steps since the last `finish`.
    """

    def __init__(self) -> None:
        self.gradient: dict[str, Tensor] = {}
        self._gain, self._start = PerWeight(), PerWeight(copies=True)
        self._step: _Step | None = None
        self.steps = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_step": None, "gradient": {}}

    def __bool__(self) -> bool:
        return self.steps > 0

    @torch.no_grad()
    def before_step(self, parameters: Named, optimizer: Optimizer) -> None:
        trained = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        if self._step is None or not self._step.fits(trained):
            self._step = None  # frees its buffers first
            self._step = _Step(trained)
        if self._step.gains is None:
            self._start.cover(trained)
            self._step.gains = list(map(local, self._gain.cover(trained)))
        self._step.begin(optimizer)
        self.gradient = self._step.gradient

    @torch.no_grad()
    def after_step(self) -> None:
        if self._step:
            self._step.end()
            self.steps += 1

    @torch.no_grad()
    def finish(self, parameters: Named) -> Mapping[str, tuple[Tensor, Tensor]]:
        """Each parameter's integral and how far it has moved, after which both start again from nothing."""
        self.follow(parameters)
        found = {name: (gain, parameters[name] - self._start[name]) for name, gain in self._gain.items()}
        self._gain, self._start = PerWeight(), PerWeight(copies=True)
        self.steps = 0
        return found

    def follow(self, parameters: Named) -> None:
        self._gain.follow(parameters)
        self._start.follow(parameters)
        if self._step:
            self._step.gains = None

    def state_dict(self) -> dict[str, Tensor]:
        parts = {"gain": self._gain, "start": self._start}
        state = {f"{part}/{name}": values for part, named in parts.items() for name, values in named.items()}
        return state | {"steps": torch.tensor(self.steps)}

    def load_state_dict(self, state: Named) -> None:
        self._gain, self._start, self._step = PerWeight(), PerWeight(copies=True), None
        self.steps = int(state["steps"])
        self._gain.load_state_dict(below("gain/", state))
        self._start.load_state_dict(below("start/", state))


class _Step:
    """The buffers of one step. −g · (θ − θ before) is the gradient of a quadratic, so that kernel serves."""

    def __init__(self, parameters: Named) -> None:
        self._signature = _signature(parameters)
        self._parameters = list(parameters.values())
        self._weights = [local(weight).detach() for weight in self._parameters]
        self.gradient = dict(zip(parameters, PerWeight().cover(parameters), strict=True))
        self._slopes = list(map(local, self.gradient.values()))
        self._before = list(map(local, PerWeight().cover(parameters)))
        self.gains: list[Tensor] | None = None
        fused = len({(weight.device, weight.dtype) for weight in self._weights}) == 1 and all(
            is_dense(weight) and weight.numel() and weight.dtype == sum_dtype(weight.dtype) for weight in self._weights
        )
        terms = list(map(Term, self._weights, self._slopes, self._before, strict=False))
        self._kernel: QuadraticKernel = (backend(self._weights) if fused else portable).Quadratic(terms)
        self._minus_one = self._slopes[0].new_tensor(-1)

    def fits(self, parameters: Named) -> bool:
        return _signature(parameters) == self._signature

    def begin(self, optimizer: Optimizer) -> None:
        pairs = list(zip(self._parameters, self._slopes, strict=True))
        found = [(slope, local(weight.grad).to_dense()) for weight, slope in pairs if weight.grad is not None]
        if found:
            torch.foreach.copy_([slope for slope, _ in found], [grad for _, grad in found])
        if idle := [slope for weight, slope in pairs if weight.grad is None]:
            torch.foreach.zero_(idle)
        for pull in pulls_in_step(optimizer):
            pull.take_out_of({id(weight): slope for weight, slope in pairs})
        torch.foreach.copy_(self._before, self._weights)

    def end(self) -> None:
        if self.gains is not None:
            self._kernel.gradient(self.gains, [True] * len(self.gains), self._minus_one)


def _signature(parameters: Named) -> list[tuple[int, int]]:
    return [(id(weight), local(weight).data_ptr()) for weight in parameters.values()]
