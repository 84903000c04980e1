"""What a regularizer is given to work out a term: the last forward pass, and the teacher's view of it."""

from typing import Any

import torch
from torch import Tensor, nn

from ._augmented import as_outputs
from ._errors import DenseCLError
from ._heads import HeadInfo
from ._inputs import Inputs
from ._network import Network
from ._ranks import add_up, gathered
from ._record import Outputs
from ._teacher import Teacher
from ._tensors import widened


class Forward:
    """The last forward pass. Nothing is looked up or computed before it is read.

    Attributes:
        targets: The target that `cl.loss` was given, by head. A bare `penalty()` has none.
    """

    def __init__(self, network: Network, teacher: Teacher | None, responses: Any = None) -> None:
        self._network, self._teacher, self._responses = network, teacher, responses
        self.targets: dict[str, Tensor] = {}

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Keyed like `cl.named_parameters()`. Reading it needs no forward pass."""
        return self._network.parameters

    @property
    def inputs(self) -> Inputs:
        return self._network.recorder.last_record().inputs

    @property
    def student(self) -> Outputs:
        return self._network.recorder.last_record().outputs

    @property
    def teacher(self) -> Outputs:
        """The consolidated network's outputs for the same inputs, computed once for all regularizers."""
        if self._teacher is None:
            raise DenseCLError("There is no teacher. Set `needs_teacher = True` on the regularizer.")
        record = self._network.recorder.last_record()
        if self._responses is not None and not self._network.layers:
            return as_outputs(self._responses, self._teacher.fingerprint, record.outputs)
        if record.teacher is None:
            record.teacher = self._teacher.respond(self._network, record)
            record.frozen_calls.clear()
        return record.teacher

    @property
    def old_heads(self) -> list[HeadInfo]:
        """The consolidated heads. In eval mode, those that run only in training are left out."""
        record = self._network.recorder.last_record()
        old = [head for head in self._network.heads.values() if head.consolidated]
        ran = [head for head in old if head.name in record.outputs.scores]
        if len(ran) < len(old) and (record.training or not ran):
            name = next(head.name for head in old if head not in ran)
            raise DenseCLError(f"Head {name!r} did not run in the last forward pass. The model must call it.")
        return ran

    def levels(self, head: HeadInfo) -> list[str]:
        """The keys of those of a head's auxiliary levels that both student and teacher have scores for."""
        return [key for key in head.level_keys if key in self.student.scores and key in self.teacher.scores]

    def over_ranks(self, sums: Tensor) -> Tensor:
        """Sums over this rank's images as sums over the whole batch, under DDP or FSDP. No gradient passes."""
        parallel = self._network.recorder.last_record().parallel
        return add_up(sums.detach().clone(), parallel.group) if parallel and torch.is_grad_enabled() else sums.detach()

    def gathered[Value](self, value: Value) -> list[Value]:
        """The values of all ranks that share the batch."""
        parallel = self._network.recorder.last_record().parallel
        return gathered(value, parallel.group) if parallel and torch.is_grad_enabled() else [value]

    def logits(self, head: str) -> Tensor:
        """A head's values before any softmax or sigmoid, at the input's size, in float32 or wider."""
        return widened(self._network.recorder.last_record().logits(self._network.head(head).name))
