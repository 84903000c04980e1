"""The frozen copy of the consolidated network that old heads are distilled from."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import tree_leaves
from ._heads import HeadInfo
from ._hooks import plain_copy
from ._inference import Inference
from ._inputs import Inputs
from ._isolation import private_randomness
from ._network import Network
from ._record import Outputs, Record
from ._responses import Responses, input_key
from ._shards import whole
from ._sharing import FrozenCall, FrozenWatch
from ._tensors import digest, snapshot


class Teacher:
    """One pass serves every old head and every regularizer."""

    def __init__(self, student: Network, heads: dict[str, HeadInfo]) -> None:
        added = nn.ModuleDict({name: module for name, module in student.added.items() if name in heads})
        with torch.inference_mode(False):
            root = plain_copy(nn.ModuleDict({"model": student.model, "added": added}), _frozen)
        root.eval()
        self.network = student.on(root, heads)
        self.channels = {name: head.channels for name, head in student.heads.items()}
        self.responses: Responses | None = None
        self._watch: FrozenWatch | None = None
        self._placement: list[tuple[torch.device, torch.dtype]] = []
        self._inference: tuple[object, Inference] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None, "_inference": None}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells this teacher from any other, across processes and devices."""
        heads = [(head.name, head.path, head.kind) for head in self.network.heads.values()]
        return digest([heads, *self.network.root.state_dict().values()])

    def watch(self, student: Network) -> None:
        """Start reusing the work of the student's frozen layers."""
        self._watch = FrozenWatch(student, self.network.model)

    def follow(self, student: Network) -> None:
        """Take each tensor to the device and type of the student's."""
        placement = [(weight.device, weight.dtype) for weight in student.parameters.values()]
        if placement == self._placement:
            return
        live = student.parameters | dict(student.root.named_buffers())
        root = self.network.root
        with torch.inference_mode(False):
            for name, tensor in [*root.named_parameters(), *root.named_buffers()]:
                if name in live:
                    tensor.data = tensor.data.to(live[name].device, live[name].dtype)
        self._placement, self._inference = placement, None

    def respond(self, student: Network, record: Record) -> Outputs:
        """The outputs for one of the student's passes: from the store where it has them, else computed."""
        self.follow(student)
        inputs, calls, device = record.inputs, record.frozen_calls, student.device
        if student.sharded:  # its mixed precision casts the inputs
            dtype = next(each.dtype for each in self.network.parameters.values() if each.is_floating_point())
            inputs = inputs.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        keys = self.keys(inputs) if self.responses and not self.network.layers else None
        with torch.autocast(device.type, record.autocast, enabled=record.autocast is not None):
            if keys is None or self.responses is None:
                return self.run(inputs, calls)
            stored = self.responses.look_up(keys)
            missing = [row for row, found in enumerate(stored) if found is None]
            if len(missing) == len(stored):
                return self.run(inputs, calls)
            if missing:
                calls = {path: call.rows(missing, inputs.count) for path, call in calls.items()}
                computed = self.run(inputs.rows(missing), calls).scores
        fresh = iter(range(len(missing)))
        rows = [found or _row(computed, next(fresh)) for found in stored]
        return Outputs({head: torch.stack([row[head].to(device) for row in rows]) for head in rows[0]})

    @torch.no_grad()
    def run(self, inputs: Inputs, calls: dict[str, FrozenCall]) -> Outputs:
        device = self.network.device
        setting = frozenset(calls), torch.is_autocast_enabled(device.type)
        with private_randomness([device]):
            if self._inference is None or self._inference[0] != setting:
                self._inference = None  # frees the old weights first
                self._inference = setting, Inference(self.network, inputs, frozenset(calls))
            return self._inference[1](inputs, calls)

    def rest(self) -> None:
        """Free the folded weights until the next pass."""
        self._inference = None

    def keys(self, inputs: Inputs) -> list[str] | None:
        """A digest of each image's arguments, or None if one of them cannot be compared by value."""
        bound = inspect.signature(self.network.model.forward).bind(*inputs.args, **inputs.kwargs).arguments
        first, *others = bound.items()
        call = Inputs((first[1], *others)).map(Tensor.cpu)
        if not all(isinstance(each, Tensor | int | float | str | None) for each in tree_leaves(call.args)):
            return None
        return [input_key(call.rows(slice(row, row + 1))) for row in range(inputs.count)]


def _frozen(tensor: Tensor) -> Tensor:
    copy = snapshot(whole(tensor))
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def _row(scores: dict[str, Tensor], row: int) -> dict[str, Tensor]:
    return {head: values[row] for head, values in scores.items()}
