"""The object that users hold."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _checkpoint, _editing, _files, _objective, _recording, _report
from ._batches import Batches, Unpack
from ._consolidation import end_task
from ._errors import DenseCLError, check_number
from ._export import export_head
from ._files import Location
from ._forward import Forward
from ._heads import VOID, HeadInfo, Kind
from ._hooks import eager, recompile
from ._inputs import Inputs
from ._methods import Methods
from ._network import Network
from ._optimizers import Optimizers
from ._responses import Responses
from ._shards import from_whole
from ._state import below
from ._summary import summarise
from ._teacher import Teacher


class Learner(nn.Module):
    """A model, its heads, and what protects its old tasks. Made by `densecl.wrap`.

    Attributes:
        model: The user's model.
        added: The modules of the heads that `add_head` made.
        regularizers: The regularizers by name.
        terms: Each part of the last penalty by name, detached.
    """

    def __init__(
        self, network: Network, regularizers: Methods, entry: nn.Module, *, norm: str, balance: float | None
    ) -> None:
        super().__init__()
        self.model, self.added = network.model, network.added
        self.training = self.added.training = network.model.training
        self.regularizers = regularizers
        self.balance = balance
        self.terms: dict[str, Tensor] = {}
        self._norm = norm
        self._network = network
        self._optimizers = Optimizers(network, regularizers)
        self._teacher: Teacher | None = None
        self._current = next(iter(network.heads)) if len(network.heads) == 1 else None
        self._started = False
        self._entry = (entry,)  # the model as it was given, perhaps compiled or in DDP. In a tuple, to be no submodule.
        self._labelled: tuple[Inputs | None, dict[str, Tensor]] = None, {}
        self._protect(None)

    @property
    def heads(self) -> Mapping[str, HeadInfo]:
        return MappingProxyType(self._network.heads)

    @property
    def current(self) -> str:
        """The name of the head that was last added or grown, or of the only one."""
        return self._chosen(None, "loss").name

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Every head's output by name; dense ones at the input's height and width."""
        self._begin_step()
        self._entry[0](*args, **kwargs)
        return self._predictions()

    @eager
    def penalty(self, *, responses: Any = None, allow_background_shift: bool = False) -> Tensor:
        """The sum of the regularizers' terms, for the last forward pass made in the caller's grad mode.

        Args:
            responses: The last element of a batch from `WithResponses`, used in place of the teacher.
            allow_background_shift: Says that your own loss expects old classes to be labelled as background.
        """
        shifted = [name for name, head in self.heads.items() if head.background_shifted]
        if shifted and not allow_background_shift:
            raise DenseCLError(
                f"Head {shifted[0]!r} has grown and has a background class, so a plain cross-entropy would erase its "
                "old classes. Use cl.loss(target), or pass allow_background_shift=True if your loss allows for that."
            )
        self._begin_step()
        return self._penalty(Forward(self._network, self._teacher, responses))

    @eager
    def loss(self, target: Tensor, head: str | None = None, *, responses: Any = None) -> Tensor:
        """The supervised loss of the current head, or of `head`, plus the penalty."""
        info = self._chosen(head, "loss")
        self._begin_step()
        forward = Forward(self._network, self._teacher, responses)
        supervised = _objective.supervised(self.regularizers, forward, info, target)
        own, others = self._shares()
        return own * supervised + others * self._penalty(forward)

    def consolidate(
        self, batches: Iterable[Any] | None = None, head: str | None = None, *, unpack: Unpack | None = None
    ) -> None:
        """End the current head's task, and protect it from now on. If this fails, nothing has changed.

        Args:
            batches: The task's data: tensors, (input, target, ...) tuples or dicts.
            head: Needed when several heads have been wrapped, added or grown since their last task.
            unpack: Turns any other batch into (input, target). A tuple or dict input is spread over arguments.
        """
        self._between_steps()
        teacher = end_task(self._network, self.regularizers, self._ending(head), batches, unpack)
        self._started = False
        self._protect(teacher)

    def add_head(
        self,
        name: str,
        channels: int,
        kind: Kind | None = None,
        like: str | None = None,
        *,
        copy: bool = False,
        module: nn.Module | None = None,
        branch: bool = True,
        ignore_index: int | None = VOID,
        background: int | None = None,
    ) -> None:
        """Add a head that is fed the same inputs as the head `like`, and make it the current one.

        It is shaped like that head, with new weights and no final activation. With `copy` it is an exact copy
        instead, and with `module` your own. `kind` is "segmentation" unless it is a copy or beside a classifier.

        Where there are regularizers and an adapter knows the model, a new dense head also gets a side branch, which
        reads the encoder's maps and does most of the learning. `branch=False` leaves it out.
        """
        self._between_steps()
        settings: dict[str, Any] = {"kind": kind, "ignore_index": ignore_index, "background": background}
        width = None if branch and self.regularizers else 0
        _editing.add_head(self._network, name, channels, like=like, copy=copy, module=module, branch=width, **settings)
        self._current = name
        self._optimizers.update({})
        recompile()

    def add_classes(self, head: str, count: int) -> None:
        """Give a head `count` more channels after its old ones, and make it the current one."""
        network = self._network
        self._between_steps()
        check_number("count", count, 1, whole=True)
        before = network.head(head)
        old_channels = before.channels or 0
        grown_from = before.grown_from or (old_channels if before.consolidated else None)
        with self.regularizers.all_or_nothing(), _editing.all_or_nothing(network, head):
            replacements = _editing.set_channels(network, head, old_channels + int(count))
            network.heads[head] = info = dataclasses.replace(network.heads[head], pending=True, grown_from=grown_from)
            self.regularizers.call("head_grown", head=info, module=network.module(head), old_channels=old_channels)
        self._current = head
        self._optimizers.update(replacements)

    def attach(self, optimizer: Optimizer) -> None:
        """Run step-wise methods in this optimizer's steps, and keep it current as heads are added or grown."""
        self._optimizers.attach(optimizer)

    def record(
        self, batches: Iterable[Any] | None = None, path: Location | None = None, *, unpack: Unpack | None = None
    ) -> Responses:
        """Store the old heads' responses to these inputs, so that training on them skips the teacher.

        Args:
            batches: The new task's data, as for `consolidate`. Left out, the store at `path` is only opened.
            path: A folder to keep the responses in. Left out, they stay in memory.
        """
        if self._teacher is None:
            raise DenseCLError("There is no teacher to record. Call consolidate first, with 'distill' in use.")
        self._teacher.follow(self._network)
        data = None if batches is None else Batches(batches, self._network.model, unpack)
        self._teacher.responses = _recording.record(self._teacher, data, path)
        return self._teacher.responses

    def save(self, path: Location) -> None:
        """Write the weights, the heads and every regularizer's state to one safetensors file, all or nothing."""
        _checkpoint.write(Path(path).expanduser(), self.state_dict())

    def load(self, path: Location) -> None:
        """Read what `save` wrote. A fresh `wrap` of the original architecture can load it."""
        file = _files.open_mapped(Path(path).expanduser())
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        state = _checkpoint.without_wrappers(stored, self._network.parameters)
        self._restore(state, complete=True)
        root = self._network.root
        root.load_state_dict({name: from_whole(state[name], own) for name, own in root.state_dict().items()})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the state of a learner that was compiled or inside DistributedDataParallel."""
        return super().load_state_dict(
            _checkpoint.without_wrappers(state_dict, self._network.parameters), strict, assign
        )

    def report(self, batch: Any = None, *, unpack: Unpack | None = None) -> _report.Report:
        """Each term's share of the gradient, and drift and importance by layer. It changes nothing.

        Args:
            batch: One batch of the current task. Left out, it is the last training batch, whose supervised loss is
                known only if it went through `cl.loss`.
        """
        self._between_steps()
        network, (seen, targets) = self._network, self._labelled
        inputs = network.recorder.latest
        targets = targets if seen is inputs else {}
        if batch is not None:
            inputs, target = next(Batches([batch], network.model, unpack, self._current).read())
            targets = {} if target is None else {self.current: target}
        if inputs is None:
            raise DenseCLError("There has been no training pass to report on. Pass a batch: cl.report(batch).")
        return _report.make(network, self.regularizers, self._teacher, inputs, targets, self._shares())

    def unwrap(self, head: str | None = None) -> nn.Module:
        """A plain copy in eval mode that predicts the current head, or `head`, and does not need densecl."""
        self._network.settle()
        return export_head(self._network, self._chosen(head, "unwrap"))

    def __repr__(self) -> str:
        return summarise(self._network, self.regularizers, self._teacher, self._current)

    def _has_old_heads(self) -> bool:
        return any(head.consolidated for head in self._network.heads.values())

    def _chosen(self, head: str | None, action: str) -> HeadInfo:
        name = self._current if head is None else head
        if name is None:
            raise DenseCLError(f"Several heads qualify. Call {action} with head= one of {list(self.heads)}.")
        return self._network.head(name)

    def _ending(self, head: str | None) -> HeadInfo:
        pending = [name for name, info in self.heads.items() if info.pending]
        if head is None and len(pending) > 1:
            raise DenseCLError(f"Several heads qualify. Call consolidate with head= one of {pending}.")
        return self._chosen(pending[0] if head is None and pending else head, "consolidate")

    def _shares(self) -> tuple[float, float]:
        """The factors of the supervised loss and of the penalty."""
        return (1.0, 1.0) if self.balance is None else (1 - self.balance, self.balance)

    def _penalty(self, forward: Forward) -> Tensor:
        terms = _objective.penalties(self._network, self.regularizers, forward)
        self.terms = {name: term.detach() for name, term in terms.items()}
        if torch.is_grad_enabled():
            self._labelled = self._network.recorder.latest, forward.targets
        return _objective.total(self._network, terms)

    def _between_steps(self) -> None:
        self._network.recorder.check_owner()
        if self._network.sharded:
            self.regularizers.check_shardable()
            self._network.settle()

    def _protect(self, teacher: Teacher | None) -> None:
        network = self._network
        self._teacher = teacher
        network.recorder.keeps_inputs = teacher is not None or any(
            each.task_free for each in self.regularizers.values()
        )
        network.recorder.table.outer = weakref.ref(self)
        network.recorder.keeps_statistics = self._norm == "frozen" and self._has_old_heads()
        network.recorder.refresh()
        if teacher:
            teacher.watch(network)
        recompile()

    @eager
    def _begin_step(self) -> None:
        self._network.recorder.check_owner()
        if torch.is_grad_enabled():
            self._optimizers.check()
            if self._network.sharded:
                self.regularizers.check_shardable()
            if not self._started:
                self.regularizers.call("task_start")
                self._started = True

    @eager
    def _predictions(self) -> dict[str, Tensor]:
        record = self._network.recorder.last_record()
        if not record.returned:
            raise DenseCLError(f"The model's forward pass called none of the heads {list(self.heads)}.")
        predictions = {name: record.tied(record.prediction(name)) for name in self.heads if name in record.returned}
        if record.parallel:
            record.parallel.reach(predictions)
        return predictions

    def _restore(self, state: Mapping[str, Tensor], *, complete: bool) -> None:
        self._between_steps()
        restored = _checkpoint.restore(self._network, self.regularizers, state, complete=complete)
        self._current, self._started = restored.progress["current"], restored.progress["started"]
        self._network.steps = restored.progress.get("steps", 0)
        self._optimizers.update(restored.replacements)
        if self._network.sharded:
            self._move(lambda tensor: tensor)
        self._protect(restored.teacher)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        progress = {"current": self._current, "started": self._started, "steps": self._network.steps}
        state = _checkpoint.export(self._network, self.regularizers, self._teacher, progress)
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if prefix + _checkpoint.MANIFEST in state_dict:
            self._restore(below(prefix, state_dict), complete=False)
        else:
            missing.append(prefix + _checkpoint.MANIFEST)
        weights = {
            name: value for name, value in state_dict.items() if not name.startswith(prefix + _checkpoint.PREFIX)
        }
        super()._load_from_state_dict(weights, prefix, metadata, strict, missing, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Learner:
        super()._apply(fn, recurse)
        self._move(fn)
        return self

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._network.recorder.last.clear()
        for regularizer in self.regularizers.values():
            regularizer.move(convert)
        if self._teacher:
            self._teacher.follow(self._network)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_entry": (self.model,), "_labelled": (None, {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect(self._teacher)
