"""What a regularizer is given to work out a term: the last forward pass, and the teacher's view of it."""

from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.captured_pass import Outputs
from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._common.tensors import widened
from densecl._distributed.ranks import add_up, gathered
from densecl._heads.info import HeadInfo
from densecl._teacher.augmented import as_outputs
from densecl._teacher.teacher import Teacher


class Forward:
    """The last forward pass, as `penalty` and `supervised_loss` are given it. Nothing is computed before it is read.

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
        """The pass's arguments."""
        return self._network.hooks.last_pass().inputs

    @property
    def student(self) -> Outputs:
        """What the pass produced."""
        return self._network.hooks.last_pass().outputs

    @property
    def teacher(self) -> Outputs:
        """The consolidated network's outputs for the same inputs, computed once for all regularizers."""
        if self._teacher is None:
            raise DenseCLError("There is no teacher. Set `needs_teacher = True` on the regularizer.")
        captured = self._network.hooks.last_pass()
        if self._responses is not None and not self._network.layers:
            return as_outputs(self._responses, self._teacher.fingerprint, captured.outputs)
        if captured.teacher is None:
            captured.teacher = self._teacher.respond(self._network, captured)
            captured.frozen_calls.clear()
        return captured.teacher

    @property
    def old_heads(self) -> list[HeadInfo]:
        """The consolidated heads. In eval mode, those that run only in training are left out."""
        captured = self._network.hooks.last_pass()
        old = [head for head in self._network.heads.values() if head.consolidated]
        ran = [head for head in old if head.name in captured.outputs.scores]
        if len(ran) < len(old) and (captured.training or not ran):
            name = next(head.name for head in old if head not in ran)
            raise DenseCLError(f"Head {name!r} did not run in the last forward pass. The model must call it.")
        return ran

    def levels(self, head: HeadInfo) -> list[str]:
        """The keys of those of a head's auxiliary levels that both student and teacher have scores for."""
        return [key for key in head.level_keys if key in self.student.scores and key in self.teacher.scores]

    def over_ranks(self, sums: Tensor) -> Tensor:
        """Sums over this rank's images as sums over the whole batch, under DDP or FSDP. No gradient passes."""
        parallel = self._network.hooks.last_pass().parallel
        return add_up(sums.detach().clone(), parallel.group) if parallel and torch.is_grad_enabled() else sums.detach()

    def gathered[Value](self, value: Value) -> list[Value]:
        """The values of all ranks that share the batch."""
        parallel = self._network.hooks.last_pass().parallel
        return gathered(value, parallel.group) if parallel and torch.is_grad_enabled() else [value]

    def logits(self, head: str) -> Tensor:
        """A head's values before any softmax or sigmoid, at the input's size, in float32 or wider."""
        return widened(self._network.hooks.last_pass().logits(self._network.head(head).name))
