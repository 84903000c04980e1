"""What each implementation of the fused loops provides."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Term(NamedTuple):
    """One parameter of a quadratic penalty.

    The three tensors have the same shape and strides. An `importance` of None is 1 everywhere.
    """

    weight: Tensor
    importance: Tensor | None
    anchor: Tensor


class QuadraticKernel(Protocol):
    def value(self) -> Tensor:
        """Σ importance · (weight − anchor)², summed in float32 or wider."""

    def gradient(self, outputs: Sequence[Tensor], add: Sequence[bool], scale: Tensor) -> None:
        """Write or add scale · importance · (weight − anchor) to outputs laid out like the weights."""


class Backend(Protocol):
    Quadratic: Callable[[Sequence[Term]], QuadraticKernel]

    def softmax_divergence(
        self,
        student: Tensor,
        teacher: Tensor,
        weights: Tensor | None,
        temperature: float,
        gradient: Tensor | None,
        scale: float | Tensor,
    ) -> Tensor:
        """Σ weights · KL(softmax(teacher / T) ‖ softmax(student / T)) over (N, C, P) logits of any strides.

        `weights` is a contiguous (N, P). `gradient`, if given, receives
        scale · weights · (student's probabilities − teacher's).
        """
