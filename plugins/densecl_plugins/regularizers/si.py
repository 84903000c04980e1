"""Synaptic intelligence (Zenke, Poole and Ganguli)."""

from typing import Literal

from torch import Tensor
from torch.optim import Optimizer

import densecl

from .path import Path


class SI(densecl.WeightPenalty):
    """Holds each weight by how much it lowered the loss while its task was trained: max(0, ω) / (Δ² + damping).

    ω is Σ_steps −g · Δθ with the task's own gradient g, and Δ is how far the weight moved over the task.
    """

    needs_batches = False
    watches_training = True

    def __init__(self, strength: float = 50.0, damping: float = 1e-3, scope: Literal["all", "shared"] = "all") -> None:
        super().__init__(strength, scope, decay=1.0)
        densecl.check_number("damping", damping, 1e-30)
        self.damping = damping
        self.path = Path()

    def before_step(self, optimizer: Optimizer) -> None:
        self.path.before_step(self.network.parameters, optimizer)

    def after_step(self) -> None:
        self.path.after_step()

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        self.check_watched(bool(self.path))
        totals = self.path.finish(self.network.parameters)
        return {name: gain.clamp_min(0) / (moved.square() + self.damping) for name, (gain, moved) in totals.items()}

    def check_watched(self, watched: bool) -> None:
        if not watched:
            raise densecl.DenseCLError(
                f"{self.name!r} finds what matters while a task is trained, and has seen no step of this one. Train "
                "with cl.attach(optimizer) before consolidate. For a model that is trained already, use 'ewc' or 'mas'."
            )
