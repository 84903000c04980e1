"""What a regularizer is given when a task ends: its data, and per-image gradients."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from ._batches import Batches, required
from ._errors import DenseCLError, check_choice
from ._gradients import ImageGradients, Objective
from ._heads import HeadInfo
from ._inputs import Inputs
from ._isolation import evaluating
from ._network import Network
from ._progress import progress


class Task:
    """The task that is ending.

    Attributes:
        head: The head that it trained.
        parameters: What is to be protected: the shared parameters and those of old heads, this one included.
        spread: The standard deviation of a regression head's output over the images of the last `mean_gradient`.
    """

    def __init__(self, network: Network, head: HeadInfo, batches: Batches | None) -> None:
        self.head = head
        self.parameters = network.protected_parameters(head.name)
        self.spread = 1.0
        self._network = network
        self._source = batches

    @property
    def _batches(self) -> Batches:
        if self._source is None:
            raise DenseCLError("To read the task's data, set `needs_batches = True` on the regularizer.")
        return self._source

    def batches(self, samples: int | None = None) -> Iterator[tuple[Inputs, Tensor | None]]:
        """(inputs, target) on the model's device, at most `samples` images in all. Each rank gets its share."""
        return ((inputs, target) for inputs, target, _ in self._numbered(samples))

    def _numbered(self, samples: int | None) -> Iterator[tuple[Inputs, Tensor | None, range]]:
        with progress(f"Consolidating {self.head.name}", self._batches.total(samples)) as advance:
            for inputs, target, numbers in self._batches.share(samples):
                yield inputs, target, numbers
                advance(inputs.count * numbers.step)

    def mean_gradient(
        self,
        objective: Objective,
        *,
        samples: int | None = None,
        power: Literal[1, 2] = 2,
        labelled: bool = False,
        vectorise: bool | None = None,
    ) -> dict[str, Tensor]:
        """The mean over images of |∂ objective / ∂ parameter| ** power, in eval mode.

        Args:
            objective: Maps one image's logits (1, C, ...), at the input's size, and its target to a scalar.
            samples: The most images to use.
            power: 2 for squares, 1 for absolute values.
            labelled: Whether `objective` needs targets. If not, it is given None.
            vectorise: Whether to take several images a pass, through `torch.vmap`. By default only an
                accelerator does: on the CPU a loop is faster. A model that vmap cannot run uses the loop.
        """
        check_choice("power", power, (1, 2))
        with evaluating(self._network.root), ImageGradients(self._network, self.head, self.parameters) as gradients:
            for inputs, target, numbers in self._numbered(samples):
                wanted = required(target, self.head.name) if labelled else None
                gradients.add(objective, power, inputs, wanted, numbers, vectorise=vectorise)
        means = gradients.means()
        self.spread = gradients.spread()
        return means
