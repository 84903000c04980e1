"""What is kept of one forward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from densecl._capture.parallel import ParallelPass
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._compat import tree_leaves, version
from densecl._heads.outputs import Form, channels_first, enlarged, in_form


@dataclass
class Outputs:
    """What one forward pass produced.

    Attributes:
        scores: For each head, (N, C, ...) logits or regression values. They are from before a final upsampling, if
            nothing else follows. A head's auxiliary levels are here too, under its `level_keys`.
        features: For each layer that a regularizer named, its output.
        valid: For each head whose scores do not cover the whole image, an (N, ...) mask of those that count.
    """

    scores: dict[str, Tensor] = field(default_factory=dict)
    features: dict[str, Any] = field(default_factory=dict)
    valid: dict[str, Tensor] = field(default_factory=dict)

    def maps(self, layer: str) -> list[Tensor]:
        """The float tensors in a layer's output, be that a list or a dict. There are none if it did not run."""
        leaves = tree_leaves(self.features.get(layer))
        return [each for each in leaves if isinstance(each, Tensor) and each.is_floating_point() and each.numel() > 1]


class Prediction(NamedTuple):
    """What the model predicted with one head.

    Attributes:
        value, form: As the model returned it, and where its channels are.
        logits, version: (N, C, ...) before any softmax or sigmoid, and how often they had been changed in place.
        early: Whether the head's scores are from before a neutral tail, and not these logits.
        pooled: Whether the logits are logarithms of averaged probabilities.
    """

    value: Tensor
    form: Form
    logits: Tensor
    version: int
    early: bool
    pooled: bool


@dataclass(eq=False)
class CapturedPass:
    """One forward pass, as the hooks saw it."""

    inputs: Inputs
    grad_enabled: bool
    training: bool
    autocast: torch.dtype | None
    weights_version: int = 0
    outputs: Outputs = field(default_factory=Outputs)
    predictions: dict[str, Prediction] = field(default_factory=dict)
    captures: int = 0
    frozen_calls: dict[str, Any] = field(default_factory=dict)
    teacher: Outputs | None = None
    parallel: ParallelPass | None = None

    def tied(self, value: Tensor) -> Tensor:
        """`value`, with a backward pass that DDP and FSDP take for one through the model's output."""
        return self.parallel.tied(value) if self.parallel and value.is_floating_point() else value

    def prediction(self, head: str) -> Tensor:
        """What the model returned for this head, enlarged to the input's size if it is smaller."""
        value, form, *_ = self.predictions[head]
        shaped = channels_first(value, form)
        larger = enlarged(shaped, self.inputs)
        return value if larger is shaped and form != "pooled" else in_form(larger, form)

    def logits(self, head: str) -> Tensor:
        """The prediction as (N, C, ...) before any softmax or sigmoid, enlarged likewise."""
        if head not in self.predictions:
            raise DenseCLError(f"Head {head!r} did not run in the last forward pass.")
        found = self.predictions[head]
        if found.version != version(found.logits):
            raise DenseCLError(f"The output of head {head!r} was changed in place. Change a copy instead.")
        return enlarged(found.logits, self.inputs)
