"""What a regularizer is given when a task ends: its data, and per-image gradients."""

from collections.abc import Callable, Iterator
from typing import Literal

from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, check_choice
from densecl._common.inputs import Inputs
from densecl._common.progress import progress
from densecl._heads.info import HeadInfo
from densecl._importance.batches import Batches, required_target
from densecl._importance.image_gradients import ImageGradients, Objective
from densecl._isolation.side_effects import evaluating

ALONE, LARGEST_GROUP = 16, 8  # images


class Task:
    """The task that is ending, as `task_end` and `measure` are given it.

    Attributes:
        head: The head that it trained.
        parameters: What is to be protected: the shared parameters and those of old heads, this one included.
        has_batches: False if `consolidate` was given none, which only the default regularizers allow.
        spread: The standard deviation of a continuous head's output over the images of the last pass.
    """

    def __init__(self, network: Network, head: HeadInfo, batches: Batches | None, *, shared: bool) -> None:
        """`shared` says that several regularizers read the batches."""
        self.head = head
        self.parameters = network.protected_parameters(head.name)
        self.spread, self.has_batches = 1.0, batches is not None
        self._network = network
        self._source, self._shared = batches, shared

    @property
    def _batches(self) -> Batches:
        if self._source is None:
            raise DenseCLError("To read the task's data, set `needs_batches = True` on the regularizer.")
        return self._source

    def batches(self, samples: int | None = None) -> Iterator[tuple[Inputs, Tensor | None]]:
        """(inputs, target) on the model's device, at most `samples` images in all. Each rank gets its share."""
        return ((inputs, target) for inputs, target, _ in self._numbered(samples))

    def _numbered(self, samples: int | None, *, keep: bool = False) -> Iterator[tuple[Inputs, Tensor | None, range]]:
        with progress(f"Consolidating {self.head.name}", self._batches.total(samples)) as advance:
            for inputs, target, numbers in (self._batches.fork() if self._shared or keep else self._batches).share(
                samples
            ):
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

        Returns:
            A tensor for each parameter that `objective` reaches, by name.
        """
        check_choice("power", power, (1, 2))
        with evaluating(self._network.root), ImageGradients(self._network, self.head, self.parameters) as gradients:
            for inputs, target, numbers in self._numbered(samples):
                wanted = required_target(target, self.head.name) if labelled else None
                gradients.add(objective, power, inputs, wanted, numbers, vectorise=vectorise)
        means = gradients.means()
        self.spread = gradients.spread()
        return means

    def group_gradients(
        self,
        objective: Objective,
        take: Callable[[dict[str, Tensor]], None],
        *,
        samples: int | None,
        draw: int = 0,
        see: Callable[[Tensor], None] | None = None,
    ) -> int:
        """Pass the summed gradient of each group of images to `take`, as a dict by name. Each rank gets its share.

        It is for gradients that are independent with a mean of zero, as with sampled labels: the square of their sum is
        then on average the sum of their squares. Groups grow from one image to eight as images go by, so that a few
        images still give enough groups.

        Args:
            objective: As for `mean_gradient`. It is given no target.
            take: May keep the tensors.
            samples: The most images to use. Those of a generator are kept, so that this can be called again.
            draw: Another number gives `objective` other random numbers.
            see: Is given each group's logits once. `objective` may also get train mode's and auxiliary ones.

        Returns:
            The number of images over all ranks.
        """
        with (
            evaluating(self._network.root),
            ImageGradients(self._network, self.head, self.parameters, see) as gradients,
        ):
            for inputs, _, numbers in self._numbered(samples, keep=True):
                start = 0
                while start < inputs.count:
                    rows = slice(start, start := start + min(LARGEST_GROUP, 1 + numbers[start] // ALONE))
                    take(gradients.summed(objective, inputs.rows(rows), numbers[rows], draw))
        gradients.means()
        self.spread = gradients.spread()
        return gradients.images
