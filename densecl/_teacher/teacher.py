"""The frozen copy of the consolidated network that old heads are distilled from."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from densecl._capture.captured_pass import CapturedPass, Outputs
from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs, resized
from densecl._common.tensors import digest
from densecl._compat import tree_leaves
from densecl._distributed.shards import whole
from densecl._heads.info import HeadInfo
from densecl._heads.stem import Bands
from densecl._isolation.copying import plain_copy
from densecl._isolation.hooks import eager
from densecl._isolation.randomness import global_randomness_kept, private_randomness
from densecl._plugins.registry import call_signature
from densecl._teacher.frozen_reuse import FrozenCall, FrozenWatch
from densecl._teacher.shortcuts import Shortcuts, plain_pass
from densecl._teacher.store import Responses, input_key


class Teacher:
    """One pass serves every old head and every regularizer."""

    def __init__(self, student: Network, heads: dict[str, HeadInfo], model: nn.Module | None = None) -> None:
        """`model` is the user's own copy of the old network, to be copied in place of the student's."""
        added = nn.ModuleDict({name: module for name, module in student.added.items() if name in heads})
        with torch.inference_mode(False):
            root = plain_copy(
                nn.ModuleDict({"model": student.model if model is None else model, "added": added}), _frozen
            )
        hosts = {name: head for name, head in student.heads.items() if head.origin == "model"}
        fed = {head.path for head in heads.values()}
        self.network = student.on(root, {name: head for name, head in hosts.items() if head.path in fed} | heads)
        self.names = list(heads)
        self.channels = {name: head.channels for name, head in student.heads.items()}
        self.responses: Responses | None = None
        self._watch: FrozenWatch | None = None
        self._placement: list[tuple[torch.device, torch.dtype]] = []
        self._shortcuts: tuple[object, Shortcuts] | None = None
        self._awake: dict[bool | None, bool] = {}
        self._draws = False
        self.settle()

    def settle(self) -> None:
        """Into eval mode by way of train mode, so that modules drop what they have cached of earlier weights."""
        with torch.no_grad(), torch.inference_mode(False):
            self.network.root.train().eval().requires_grad_(False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None, "_shortcuts": None}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells this teacher from any other, across processes and devices."""
        heads = [(name, *self.network.heads[name].declared) for name in self.names]
        return digest([heads, *self.network.root.state_dict().values()])

    def watch(self, student: Network) -> None:
        """Start reusing the work of the student's frozen layers."""
        self._watch = FrozenWatch(student, self.network.model)

    def keep_bands(self, student: Bands, count: int) -> None:
        """The student's input has been widened from `count` bands. The teacher goes on taking as many as it did."""
        own = self.network.hooks.bands
        self.network.hooks.bands = dataclasses.replace(student, count=own.count if own else count)

    def compare_outputs(self, head: str) -> None:
        """The student's scores for this head are now its module's output, and no longer from before its upsampling."""
        self.network.heads[head] = dataclasses.replace(self.network.heads[head], corrected=True)
        self.network.hooks.refresh()
        self._shortcuts = self.responses = None

    def follow_removal(self, student: Network, *, changed: bool = False) -> None:
        """The student has lost a head or classes. `changed` says that the teacher's layers have lost rows too."""
        left = [name for name, head in student.heads.items() if not head.removed]
        self.channels = {name: size for name, size in self.channels.items() if name in student.heads}
        if changed or not set(self.names) <= set(left):
            self.names, self.responses, self._awake = [name for name in self.names if name in left], None, {}
            vars(self).pop("fingerprint", None)
        self.follow_rollback(student, bands=False)

    def follow_rollback(self, student: Network, *, bands: bool = True) -> None:
        """Undo `keep_bands`, and `compare_outputs` for a head that has lost its corrections."""
        network = self.network
        for name, head in network.heads.items():
            if head.corrected and not student.heads[name].corrected:
                network.heads[name], self.responses = dataclasses.replace(head, corrected=False), None
                if name in network.added:
                    del network.added[name]
        network.hooks.bands = student.hooks.bands if bands else network.hooks.bands
        network.hooks.refresh()
        self._shortcuts = None

    def follow(self, student: Network) -> None:
        """Take each tensor to the device and type of the student's."""
        placement = [(weight.device, weight.dtype) for weight in student.parameters.values()]
        if placement == self._placement:
            return
        live = student.parameters | dict(student.root.named_buffers())
        root = self.network.root
        with torch.inference_mode(False):
            for name, tensor in [*root.named_parameters(), *root.named_buffers()]:
                like = live.get(name)  # LoRA may have renamed it
                tensor.data = (
                    _like(tensor.data, student.weight) if like is None else tensor.data.to(like.device, like.dtype)
                )
        self._placement, self._shortcuts = placement, None

    def respond(self, student: Network, captured: CapturedPass) -> Outputs:
        """The outputs for one of the student's passes: from the store where it has them, else computed."""
        self.follow(student)
        inputs, device = captured.inputs, student.device
        if student.sharded:  # its mixed precision casts the inputs
            inputs = inputs.cast(self.network.weight.dtype)
        with torch.autocast(device.type, captured.autocast, enabled=captured.autocast is not None):
            outputs = self._look_up(student, inputs, captured) or self.run(
                student, inputs, captured.frozen_calls, captured
            )
        ours = captured.outputs.scores
        outputs.scores = {key: resized(each, ours.get(key, each).shape[2:]) for key, each in outputs.scores.items()}
        return outputs

    def _look_up(self, student: Network, inputs: Inputs, captured: CapturedPass) -> Outputs | None:
        keys = self.keys(inputs) if self.responses and not self.network.layers else None
        if keys is None or self.responses is None:
            return None
        self.verify(student, inputs, self.responses)
        stored = self.responses.look_up(keys)
        missing = [row for row, found in enumerate(stored) if found is None]
        if len(missing) == len(stored):
            return None
        if missing:
            calls = {path: call.rows(missing, inputs.count) for path, call in captured.frozen_calls.items()}
            computed = self.run(student, inputs.rows(missing), calls).scores
        fresh = iter(range(len(missing)))
        rows = [found or _row(computed, next(fresh)) for found in stored]
        return Outputs(
            {key: torch.stack([row[key].to(student.device) for row in rows]) for key in self.responses.heads}
        )

    def verify(self, student: Network, inputs: Inputs, store: Responses) -> None:
        """Compare one stored response with the teacher's own. The fingerprint misses what is no weight or buffer."""
        for row, key in enumerate(self.keys(inputs) or ()) if not store.verified else ():
            if stored := store.get(key):
                with torch.autocast(student.device.type, enabled=False):
                    image = inputs.rows([row]).map(lambda each: _like(each, self.network.weight))
                    store.verify(stored, _row(self.run(student, image, {}).scores, 0))
                return

    @torch.no_grad()
    def run(
        self, student: Network, inputs: Inputs, calls: dict[str, FrozenCall], like: CapturedPass | None = None
    ) -> Outputs:
        """`like` is the student's pass on these inputs. Without it, every head and level runs, to its end."""
        mode, inputs = like.training if like else None, self.network.fitted(inputs)
        if mode not in self._awake:
            self._awake[mode] = self._first_pass(student, inputs, like)
        awake = self._awake[mode]
        setting = frozenset(calls), torch.is_autocast_enabled(student.device.type), awake
        early = like is not None and all(each.early for each in like.predictions.values())
        with private_randomness() if awake or self._draws else global_randomness_kept():
            if self._shortcuts is None or self._shortcuts[0] != setting:
                self._shortcuts = None  # frees the old weights first
                self._shortcuts = setting, Shortcuts(self.network, inputs, frozenset(calls), awake=awake)
            return self._shortcuts[1](inputs, calls, early=early)

    def _first_pass(self, student: Network, inputs: Inputs, like: CapturedPass | None) -> bool:
        """Check that the teacher stands alone. True if, in eval mode, it gives less or other than it is asked for."""
        self.network.survey(inputs)
        with private_randomness() as draws, _Apart(student):
            captured = plain_pass(self.network, inputs, awake=False)
        self._draws |= draws.drawn
        heads = [self.network.heads[name] for name in self.names]
        wanted = {key for head in heads for key in (head.name, *head.level_keys)}
        if like is None:
            return not wanted <= captured.outputs.scores.keys()
        ours, theirs = (
            {
                key: key in each.predictions and each.predictions[key].early
                for key in wanted & each.outputs.scores.keys()
            }
            for each in (captured, like)
        )
        return like.training and not theirs.items() <= ours.items()

    def free_shortcuts(self) -> None:
        """Free the packed weights until the next pass."""
        self._shortcuts = None

    def keys(self, inputs: Inputs) -> list[str] | None:
        """A digest of each image's arguments, or None if one of them cannot be compared by value."""
        inputs = self.network.fitted(inputs)
        bound = call_signature(self.network.model).bind(*inputs.args, **inputs.kwargs).arguments
        first, *others = bound.items()
        call = Inputs((first[1], *others)).map(Tensor.cpu)
        if not all(isinstance(each, Tensor | int | float | str | None) for each in tree_leaves(call.args)):
            return None
        return [input_key(call.rows(slice(row, row + 1))) for row in range(inputs.count)]


class _Apart(TorchFunctionMode):
    """Raises if an operation reads the student's weights or activations."""

    def __init__(self, student: Network) -> None:
        super().__init__()
        self._live = {id(each): name for name, each in [*student.parameters.items(), *student.root.named_buffers()]}

    @eager
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)) if getattr(func, "__name__", "") != "__get__" else ():
            if isinstance(each, Tensor) and (id(each) in self._live or each.grad_fn) and not torch.is_grad_enabled():
                raise DenseCLError(
                    f"A copy of this model still reads {self._live.get(id(each), 'activations')} of the live one, "
                    "through code that densecl cannot redirect, so it cannot be the teacher. Build the old network "
                    "a second time, and pass it: cl.consolidate(..., teacher=old_model)."
                )
        return func(*args, **(kwargs or {}))


def _like(tensor: Tensor, weight: Tensor) -> Tensor:
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)


def _frozen(tensor: Tensor) -> Tensor:
    copy = whole(tensor).detach().clone()
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def _row(scores: dict[str, Tensor], row: int) -> dict[str, Tensor]:
    return {head: values[row] for head, values in scores.items()}
