"""What a regularizer is given to work out a term: the last forward pass, and the teacher's view of it."""

from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.captured_pass import CapturedPass, Outputs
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
        network: The wrapped `Network`.
        targets: The target that `cl.loss` was given, by head. A bare `penalty()` has none.
    """

    def __init__(self, network: Network, teacher: Teacher | None, responses: Any = None) -> None:
        self.network, self._teacher, self._responses = network, teacher, responses
        self._extra: CapturedPass | None = None
        self.targets: dict[str, Tensor] = {}

    @property
    def _pass(self) -> CapturedPass:
        return self._extra or self.network.hooks.last_pass()

    def on(self, inputs: Inputs) -> Forward:
        """The same for an extra pass of the old heads on other `inputs`, in the last pass's mode and precision."""
        last, other = self._pass, Forward(self.network, self._teacher)
        old = [head.name for head in self.old_heads]
        with torch.autocast(self.network.device.type, last.autocast, enabled=last.autocast is not None):
            extra = self.network.run(inputs.map(Tensor.clone), old)  # a model may normalise its input in place
        if last.parallel:  # FSDP gathers the weights again once the backward pass reaches the model's output
            last.parallel.reach(extra.tied(torch.zeros((), device=self.network.device)))
        extra.inputs, extra.parallel = inputs, last.parallel
        other._extra, other.targets = extra, self.targets
        return other

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Keyed like `cl.named_parameters()`. Reading it needs no forward pass."""
        return self.network.parameters

    @property
    def inputs(self) -> Inputs:
        """The pass's arguments."""
        return self._pass.inputs

    @property
    def student(self) -> Outputs:
        """What the pass produced."""
        return self._pass.outputs

    @property
    def teacher_network(self) -> Network:
        """The consolidated network itself, which must be left as it is."""
        teacher = self._required_teacher()
        teacher.follow(self.network)
        return teacher.network

    def _required_teacher(self) -> Teacher:
        if self._teacher is None:
            raise DenseCLError("There is no teacher. Set `needs_teacher = True` on the regularizer.")
        return self._teacher

    @property
    def teacher(self) -> Outputs:
        """The consolidated network's outputs for the same inputs, computed once for all regularizers."""
        teacher, captured = self._required_teacher(), self._pass
        if self._responses is not None and not self.network.layers:
            return as_outputs(self._responses, teacher.fingerprint, captured.outputs)
        if captured.teacher is None:
            captured.teacher = teacher.respond(self.network, captured)
            captured.frozen_calls.clear()
        return captured.teacher

    @property
    def old_heads(self) -> list[HeadInfo]:
        """The consolidated heads. In eval mode, those that run only in training are left out."""
        captured = self._pass
        old = [head for head in self.network.heads.values() if head.consolidated]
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
        parallel = self._pass.parallel
        return add_up(sums.detach().clone(), parallel.group) if parallel and torch.is_grad_enabled() else sums.detach()

    def gathered[Value](self, value: Value) -> list[Value]:
        """The values of all ranks that share the batch."""
        parallel = self._pass.parallel
        return gathered(value, parallel.group) if parallel and torch.is_grad_enabled() else [value]

    def logits(self, head: str) -> Tensor:
        """A head's values before any softmax or sigmoid, at the input's size, in float32 or wider."""
        return widened(self._pass.logits(self.network.head(head).name))
