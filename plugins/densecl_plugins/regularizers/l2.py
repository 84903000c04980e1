"""The uniform weight constraint."""

from typing import Literal

import densecl


class L2(densecl.WeightPenalty):
    """Holds every weight equally at its value when the last task ended: strength · Σ (θ − anchor)²."""

    needs_batches = False

    def __init__(self, strength: float = 0.1, scope: Literal["all", "shared"] = "all") -> None:
        super().__init__(strength, scope, decay=0.0)

    def measure(self, task: densecl.Task) -> dict[str, int]:
        return {name: 1 for name, weight in task.parameters.items() if weight.is_floating_point()}
