"""How much each weight has lowered the loss along the way that training took."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from densecl import PerWeight, State
from densecl.extend import below, local, task_gradient

Named = Mapping[str, Tensor]


class Path(State):
    """Σ_steps −g · Δθ for each weight, where g is `.grad` less what the quadratic penalties put there.

    Call `before_step` and `after_step` from the hooks of those names. Both are a few passes on the device.

    Attributes:
        gradient: g in the step that is being taken, by name.
        steps: The steps since the last `finish`.
    """

    def __init__(self) -> None:
        self.gradient: dict[str, Tensor] = {}
        self._gain, self._start = PerWeight(), PerWeight(copies=True)
        self._slopes, self._before = PerWeight(), PerWeight()  # buffers for one step
        self._step: list[list[Tensor]] = []
        self.steps = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_step": [], "gradient": {}, "_slopes": PerWeight(), "_before": PerWeight()}

    def __bool__(self) -> bool:
        return self.steps > 0

    @torch.no_grad()
    def before_step(self, parameters: Named, optimizer: Optimizer) -> None:
        trained = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        self._start.cover(trained)
        self.gradient = dict(zip(trained, self._slopes.cover(trained), strict=True))
        found = task_gradient(trained, optimizer, self.gradient)
        if idle := [local(each) for name, each in self.gradient.items() if name not in found]:
            torch.foreach.zero_(idle)
        parts = (trained.values(), self._before.cover(trained), self.gradient.values(), self._gain.cover(trained))
        self._step = weights, before, _, _ = [list(map(local, each)) for each in parts]
        torch.foreach.copy_(before, weights)

    @torch.no_grad()
    def after_step(self) -> None:
        if self._step:
            (weights, before, slopes, gains), self._step = self._step, []
            torch.foreach.sub_(before, weights)
            torch.foreach.addcmul_(gains, slopes, before)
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

    def state_dict(self) -> dict[str, Tensor]:
        parts = {"gain": self._gain, "start": self._start}
        state = {f"{part}/{name}": values for part, named in parts.items() for name, values in named.items()}
        return state | {"steps": torch.tensor(self.steps, device="cpu")}

    def load_state_dict(self, state: Named) -> None:
        self._gain, self._start = PerWeight(), PerWeight(copies=True)
        self.steps = int(state["steps"])
        self._gain.load_state_dict(below("gain/", state))
        self._start.load_state_dict(below("start/", state))
