"""What is kept of one forward pass."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._compat import tree_leaves, version
from ._errors import DenseCLError
from ._inputs import Inputs, resized
from ._parallel import ParallelPass


@dataclass
class Outputs:
    """What one forward pass produced.

    Attributes:
        scores: For each head, (N, C, ...) logits or regression values, before any final fixed upsampling.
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


@dataclass(eq=False)
class Record:
    """One forward pass, as the hooks saw it."""

    inputs: Inputs
    grad_enabled: bool
    training: bool
    autocast: torch.dtype | None
    weights_version: int = 0
    outputs: Outputs = field(default_factory=Outputs)
    returned: dict[str, Tensor] = field(default_factory=dict)
    raw_logits: dict[str, Tensor] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)
    captures: int = 0
    frozen_calls: dict[str, Any] = field(default_factory=dict)
    teacher: Outputs | None = None
    parallel: ParallelPass | None = None

    def tied(self, value: Tensor) -> Tensor:
        """`value`, with a backward pass that DDP and FSDP take for one through the model's output."""
        return self.parallel.tied(value) if self.parallel and value.is_floating_point() else value

    def prediction(self, head: str) -> Tensor:
        """What the head returned, at the input's height and width."""
        return resized(self.returned[head], self.inputs.shape[2:])

    def logits(self, head: str) -> Tensor:
        """The head's values before any softmax or sigmoid, at the input's height and width."""
        if head not in self.raw_logits:
            raise DenseCLError(f"Head {head!r} did not run in the last forward pass.")
        if self.versions[head] != version(self.raw_logits[head]):
            raise DenseCLError(f"The output of head {head!r} was changed in place. Change a copy instead.")
        return resized(self.raw_logits[head], self.inputs.shape[2:])
