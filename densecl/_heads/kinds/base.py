"""What every kind of head provides."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from densecl._plugins.registry import Extension

if TYPE_CHECKING:
    from densecl._heads.info import HeadInfo


VOID = 255  # the usual label of pixels that do not count
NOTHING = -100  # torch's own ignore_index


class Comparison(NamedTuple):
    """How to compare a student's prediction with its teacher's.

    Attributes:
        valid: An (N, ...) mask of the pixels that count, or None for all.
        temperature: What logits are divided by.
        norm: "l1" or "l2", for measured values.
        over_ranks: Turns sums over this rank's images into sums over the whole batch.
    """

    valid: Tensor | None = None
    temperature: float = 1.0
    norm: Literal["l1", "l2"] = "l2"
    over_ranks: Callable[[Tensor], Tensor] = Tensor.detach

    def weights(self, prediction: Tensor) -> Tensor:
        """Each pixel's share of a mean over the valid ones, as (N, 1, ...)."""
        weights = torch.ones_like(prediction[:, :1]) if self.valid is None else self.valid[:, None].to(prediction)
        return weights / weights.sum().clamp_min(1)


class HeadKind(Extension, abc.ABC):
    """What a head's channels mean: its loss, divergence, label sampling and metrics.

    Predictions are (N, C, ...), in float32 or wider. Targets have their size, and are class ids (N, ...) for an
    exclusive kind and (N, C, ...) otherwise. `valid` is shaped like the target, which is 0 where it is not valid.

    Attributes:
        exclusive: Whether the channels are classes that compete in a softmax.
        continuous: Whether the prediction is a measurement, taken as the model returns it. Otherwise it is logits,
            from before any softmax or sigmoid.
        per_image: Whether there is one prediction an image.
        channels: The number of channels, if the kind allows only one.
    """

    role = "head kind"
    exclusive = continuous = per_image = False
    channels: int | None = None

    @abc.abstractmethod
    def loss(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """The supervised loss: a mean over the valid targets, and 0 if there are none."""

    @abc.abstractmethod
    def divergence(self, student: Tensor, teacher: Tensor, how: Comparison) -> Tensor:
        """How far `student` is from `teacher`: a mean over pixels that is 0 if they are equal."""

    @abc.abstractmethod
    def sampled_loss(self, prediction: Tensor) -> Tensor:
        """The log-loss of labels drawn from the prediction itself, summed over pixels. Only its gradient is used."""

    @abc.abstractmethod
    def sums(self, prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """Counts or sums for one batch, on the CPU. `evaluate` adds them up over batches and ranks."""

    @abc.abstractmethod
    def scores(self, sums: Tensor) -> dict[str, Any]:
        """The metrics that `evaluate` reports, from the total of `sums`."""

    def main_score(self, sums: Tensor) -> float:
        """The score that `cl.keep` goes by. For a continuous kind it is an error, and less is better."""
        return float(next(iter(self.scores(sums).values())))

    def unit(self, spread: float) -> float:
        """The size of one unit of the prediction, given its standard deviation over the data."""
        return 1.0

    def valid(self, head: HeadInfo, target: Tensor, channels: int) -> Tensor:
        """The targets that count: finite ones that are not the head's `ignore_index`."""
        void_is_real = self.continuous or (self.exclusive and channels > VOID)
        if head.ignore_index is None or (head.ignore_index == VOID and void_is_real):
            return target.isfinite()
        return target.isfinite() & ((target if target.is_floating_point() else target.long()) != head.ignore_index)

    def check(self, head: HeadInfo, target: Tensor, channels: int) -> None:
        """Raise a `DenseCLError` for targets that the head cannot predict."""

    def is_wrong(self, head: HeadInfo, target: Tensor, channels: int) -> Tensor | None:
        """Whether `check` would raise, as a scalar tensor. With None, each step on an accelerator waits for `check`."""
        return None
