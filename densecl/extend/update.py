"""The base class of what changes an optimizer's step, and what it is given."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from densecl._common.optimizers import is_adaptive
from densecl._importance.pulls import Spring, pulls_in_step
from densecl.extend.regularizer import Regularizer


@dataclass(frozen=True)
class Update:
    """The step that an optimizer is about to take.

    Attributes:
        optimizer: That optimizer.
        parameters: The learner's parameters that it updates, keyed like `cl.named_parameters()`.
    """

    optimizer: Optimizer
    parameters: dict[str, nn.Parameter]

    @property
    def adaptive(self) -> bool:
        """Whether the optimizer is Adam or one of its known kin, whose steps do not grow with the gradient."""
        return is_adaptive(self.optimizer)

    @property
    def loss_scale(self) -> float:
        """The factor that is still in `.grad`, because a fused optimizer unscales the gradients itself."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def springs(self) -> dict[nn.Parameter, list[Spring]]:
        """What the weight penalties have put into each parameter's gradient."""
        found: dict[Any, list[Spring]] = {each: [] for each in self.parameters.values()}
        scale = self.loss_scale
        for pull in pulls_in_step(self.optimizer):
            springs = pull.springs(pull.recent_stiffness(scale) * scale)
            for weight, spring in zip(pull.weights, springs, strict=True):
                found.get(weight, []).append(spring)
        return found


class UpdateTransform(Regularizer, abc.ABC):
    """A regularizer that changes the gradients just before the optimizer's step.

    One that the user names in `wrap` runs in the steps of the attached optimizer, on unscaled gradients.

    Attributes:
        automatic: If True, every learner has one, which runs in the steps of each optimizer that updates it and needs
            no `attach`. It has no options, is not saved, and is not listed in `cl.regularizers`.
    """

    def __init__(self) -> None:
        """It has no term, and so no strength."""

    @abc.abstractmethod
    def transform_update(self, update: Update) -> Callable[[], None] | None:
        """Change `.grad` in place. It may return a function to call once the weights have changed."""
