"""Memory aware synapses (Aljundi, Babiloni, Elhoseiny, Rohrbach and Tuytelaars)."""

from typing import Literal

from torch import Tensor

import densecl


class MAS(densecl.WeightPenalty):
    """Holds each weight by the mean over images of |∂ size / ∂θ|. It needs no labels.

    The size of an output is the mean square of its logits, or of its values over their spread.
    """

    def __init__(
        self, strength: float = 20.0, samples: int | None = 512, scope: Literal["all", "shared"] = "all"
    ) -> None:
        super().__init__(strength, scope, decay=1.0)
        if samples is not None:
            densecl.check_number("samples", samples, 1, whole=True)
        self.samples = samples

    def measure(self, task: densecl.Task) -> dict[str, Tensor]:
        slopes = task.mean_gradient(lambda logits, _: logits.square().mean(), samples=self.samples, power=1)
        unit = task.spread**2 if task.head.rules.continuous else 1
        return {name: values.div_(unit) for name, values in slopes.items()}
