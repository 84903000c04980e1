"""The base class of methods that hold each weight in proportion to its importance."""

import abc
import warnings
from collections.abc import Mapping
from typing import Literal

from torch import Tensor

from densecl._common.errors import DenseCLError, check_choice, check_number
from densecl._heads.info import WeightChange
from densecl._importance.quadratic import Quadratic
from densecl._importance.state import laid_like
from densecl.extend.forward import Forward
from densecl.extend.regularizer import Regularizer
from densecl.extend.task import Task


class WeightPenalty(Regularizer, abc.ABC):
    """A regularizer that holds each weight in proportion to its importance. A subclass defines `measure`.

    The term is strength · Σ_tasks Σ_i importance_ti (θ_i − θ_ti)². Merging over tasks, the fused kernel, growing heads,
    devices and checkpoints come with it.

    Args:
        strength: The factor of the term.
        scope: "all" holds the shared layers and the old heads; "shared" leaves the heads out.
        decay: None keeps every task's own anchor. A number anchors at the latest weights, and multiplies the
            importance of earlier tasks by that number whenever a task ends.
    """

    needs_batches = rests = True

    def __init__(
        self, strength: float = 1.0, scope: Literal["all", "shared"] = "all", decay: float | None = None
    ) -> None:
        super().__init__(strength)
        check_choice("scope", scope, ("all", "shared"))
        if decay is not None:
            check_number("decay", decay, 0, 1)
        self.scope, self.decay = scope, decay
        self.quadratic = Quadratic()
        self.adapted: dict[str, Tensor] = {}

    @abc.abstractmethod
    def measure(self, task: Task) -> Mapping[str, Tensor | int]:
        """Each parameter's importance to the task that ends: a tensor of its shape, or 1."""

    @property
    def importance(self) -> dict[str, Tensor]:
        """The sum over tasks, without `strength`, keyed like `cl.named_parameters()`."""
        if self.quadratic.anchor:
            self.quadratic.follow(self.network.parameters)
        return self.quadratic.importance

    @property
    def anchor(self) -> dict[str, Tensor]:
        """The weights that it pulls towards. `cl.report` shows any regularizer that has this and `importance`."""
        return self.quadratic.anchor

    def task_end(self, task: Task) -> None:
        if self.needs_batches and not task.has_batches:  # only the defaults allow that
            if self.quadratic.anchor:  # earlier tasks are now held at today's weights
                self.quadratic.restart({}, self.network.parameters, 1.0)
            return
        in_scope = task.parameters if self.scope == "all" else self.network.shared_parameters()
        importance = {name: values for name, values in self.measure(task).items() if name in in_scope}
        if not importance:
            raise DenseCLError(
                f"No parameter in scope {self.scope!r} has an importance for head {task.head.name!r}, "
                "so the penalty would be zero."
            )
        if self.decay is None:
            self.quadratic.add(importance, self.network.parameters)
        else:
            self.quadratic.restart(importance, self.network.parameters, self.decay)
        if not any(values.any() if isinstance(values, Tensor) else values for values in importance.values()):
            warnings.warn(f"{self.name}: every importance is zero. Are all the labels ignored?", stacklevel=2)

    def penalty(self, forward: Forward) -> Tensor:
        value = self.quadratic(forward.parameters, self.strength)
        for name, change in self._later_changes().items():
            value = value + self.strength * (self.adapted[name] * change.delta().square()).sum()
        return value

    def _later_changes(self) -> dict[str, WeightChange]:
        """Adapters that came after their weight was protected have no importance. They are held by that weight's."""
        changes = self.network.weight_changes()
        anchored = self.quadratic.anchor if changes else {}
        for name, (change, own) in changes.items():
            if name in anchored and name not in self.adapted and anchored.keys().isdisjoint(own):
                self.adapted = self.adapted | {name: self.importance[name]}
            if name in self.adapted and self.adapted[name].shape != change.weight.shape:
                self.adapted = self.adapted | {name: laid_like(self.adapted[name], change.weight)}
        return {name: change for name, (change, _) in changes.items() if name in self.adapted}
