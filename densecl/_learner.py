"""The object that users hold."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType, MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _checkpoint, _editing, _files, _growth, _objective, _recording, _report
from ._batches import Batches, Unpack
from ._consolidation import end_task
from ._errors import DenseCLError
from ._export import export_head
from ._files import Location
from ._forward import Forward
from ._guards import Guards
from ._heads import HeadInfo, Kind
from ._hooks import eager
from ._inputs import Inputs
from ._manifest import Progress
from ._methods import Methods
from ._network import Network
from ._objective import Criterion
from ._optimizers import Optimizers
from ._responses import Responses
from ._shards import from_whole
from ._state import below
from ._summary import summarise
from ._surgery import Replacements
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
        self, network: Network, regularizers: Methods, entry: nn.Module, stated: dict[str, Any], *, trained: bool
    ) -> None:
        """`stated` has those of "norm" and "balance" that `wrap` was given."""
        super().__init__()
        self.model, self.added = network.model, network.added
        self.training = self.added.training = network.model.training
        self.regularizers = regularizers
        self.balance: float | None = stated.get("balance")
        self.terms: dict[str, Tensor] = {}
        self._stated, self._norm = stated, stated.get("norm", "frozen")
        self._network = network
        self._guards = Guards(network, regularizers, trained=trained)
        self._optimizers = Optimizers(network, regularizers)
        self._teacher: Teacher | None = None
        self._current = next(iter(network.heads)) if len(network.heads) == 1 else None
        self._started = False
        self._entry = (entry,)  # the model as it was given, perhaps compiled or in DDP. In a tuple, to be no submodule.
        self._labelled: tuple[Inputs | None, dict[str, Tensor], Criterion | None] = None, {}, None
        self._settled: frozenset[str] = frozenset()
        self._protect(None)

    @property
    def heads(self) -> Mapping[str, HeadInfo]:
        network = self._network
        if any(head.found and not head.surveyed for head in network.heads.values()) and not network.sharded:
            network.survey()
        return MappingProxyType(network.heads)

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
        shifted = [name for name, head in self._network.heads.items() if head.background_shifted]
        if shifted and not allow_background_shift:
            raise DenseCLError(
                f"Head {shifted[0]!r} has grown and has a background class, so a plain cross-entropy would erase its "
                "old classes. Use cl.loss(target), or pass allow_background_shift=True if your loss allows for that."
            )
        self._begin_step()
        return self._penalty(Forward(self._network, self._teacher, responses))

    @eager
    def loss(
        self, target: Tensor, head: str | None = None, *, criterion: Criterion | None = None, responses: Any = None
    ) -> Tensor:
        """The supervised loss of the current head, or of `head`, plus the penalty.

        Args:
            criterion: Your own `f(logits, target)`, in place of the usual loss. On a grown head with a background, it
                sees logits in which the old classes count as background wherever the target does not name one.
            responses: As for `penalty`.
        """
        if not isinstance(target, Tensor):
            raise DenseCLError(f"The target must be a tensor, not {type(target).__name__}.")
        self._begin_step()
        info = self._network.see_target(self._chosen(head, "loss").name, target)
        forward = Forward(self._network, self._teacher, responses)
        supervised = _objective.supervised(self.regularizers, forward, info, target, criterion)
        own, others = self._shares()
        penalty = self._penalty(forward)
        if torch.is_grad_enabled():
            self._labelled = self._network.recorder.latest, {info.name: target}, criterion
        return own * supervised + others * penalty

    def consolidate(
        self,
        batches: Iterable[Any] | None = None,
        head: str | None = None,
        *,
        unpack: Unpack | None = None,
        teacher: nn.Module | None = None,
    ) -> None:
        """End the current head's task, and protect it from now on. If this fails, nothing has changed.

        Args:
            batches: The task's data: tensors, (input, target, ...) tuples or dicts.
            head: Needed when several heads have been wrapped, added or grown since their last task.
            unpack: Turns any other batch into (input, target). A tuple or dict input is spread over arguments.
            teacher: Your own copy of the old network, to distil from. It is copied, and left as it is.
        """
        self._between_steps()
        old_model = teacher.model if isinstance(teacher, Learner) else teacher
        made = end_task(self._network, self.regularizers, self._ending(head).name, batches, unpack, old_model)
        self._started = False
        self._protect(made)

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
        ignore_index: int | EllipsisType | None = ...,
        background: int | EllipsisType | None = ...,
    ) -> None:
        """Add a head that is fed the same inputs as the head `like`, and make it the current one.

        It is shaped like that head, with new weights and no final activation. With `copy` it is an exact copy
        instead, and with `module` your own. `kind` is "segmentation" unless it is a copy or beside a classifier.
        `ignore_index` is 255 and there is no `background`, unless it is a copy.

        Where there are regularizers and an adapter knows the model, a new dense head also gets a side branch, which
        reads the encoder's maps and does most of the learning. `branch=False` leaves it out.
        """
        self._between_steps()
        network, settings = self._network, _given(ignore_index=ignore_index, background=background)
        width = None if branch and self.regularizers else 0
        network.survey()
        with _growth.all_or_nothing(network):
            _editing.add_head(
                network, name, channels, kind=kind, like=like, copy=copy, module=module, branch=width, **settings
            )
            _editing.check_tail(network, name)
        self._changed(name, {})

    def add_classes(
        self,
        head: str,
        count: int,
        *,
        labels: Sequence[str] | None = None,
        background: int | EllipsisType | None = ...,
        ignore_index: int | EllipsisType | None = ...,
    ) -> None:
        """Give a head `count` more channels after its old ones, and make it the current one.

        Args:
            labels: The new classes' names, for the model's `config`.
            background: The class that stands for the old classes in the new masks, or None if they are labelled.
            ignore_index: The target value that does not count from now on.
        """
        network = self._network
        self._between_steps()
        old_channels, settings = (
            network.located(head).channels,
            _given(ignore_index=ignore_index, background=background),
        )
        with self.regularizers.all_or_nothing(), _growth.all_or_nothing(network):
            replacements = _growth.grow(network, head, count, labels, settings)
            _growth.follow_rows(network, self.regularizers, replacements)
            info = network.heads[head]
            self.regularizers.call("head_grown", head=info, module=network.module(head), old_channels=old_channels)
        self._changed(head, replacements)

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
        self._teacher.responses = _recording.record(self._network, self._teacher, data, path)
        return self._teacher.responses

    def save(self, path: Location) -> None:
        """Write the weights, the heads and every regularizer's state to one safetensors file, all or nothing."""
        _checkpoint.write(Path(path).expanduser(), self.state_dict(), self._network.parameters)

    def load(self, path: Location) -> None:
        """Read what `save` wrote. A fresh `wrap` of the original architecture can load it."""
        state = _checkpoint.without_wrappers(_files.read(Path(path).expanduser()), self._network.parameters)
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
        network, (seen, targets, criterion) = self._network, self._labelled
        inputs = network.recorder.latest
        targets = targets if seen is inputs else {}
        if batch is not None:
            inputs, target = next(Batches([batch], network.model, unpack, self._current).read())
            targets = {} if target is None else {self.current: target}
        if inputs is None:
            raise DenseCLError("There has been no training pass to report on. Pass a batch: cl.report(batch).")
        return _report.make(network, self.regularizers, self._teacher, inputs, targets, criterion, self._shares())

    def unwrap(self, head: str | None = None) -> nn.Module:
        """A plain copy in eval mode that predicts the current head, or `head`, and does not need densecl."""
        self._between_steps()
        self._network.survey()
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
        pending = [name for name, info in self._network.heads.items() if info.pending]
        if head is None and len(pending) > 1:
            raise DenseCLError(f"Several heads qualify. Call consolidate with head= one of {pending}.")
        return self._chosen(pending[0] if head is None and pending else head, "consolidate")

    def _shares(self) -> tuple[float, float]:
        """The factors of the supervised loss and of the penalty."""
        return (1.0, 1.0) if self.balance is None else (1 - self.balance, self.balance)

    def _penalty(self, forward: Forward) -> Tensor:
        terms = _objective.penalties(self._network, self.regularizers, forward)
        self.terms = {name: term.detach() for name, term in terms.items()}
        total = _objective.total(self._network, terms)
        self._guards.see_penalty(total)
        return total

    def _changed(self, head: str, replacements: Replacements) -> None:
        self._current = head
        self._optimizers.update(replacements)
        self._guards.restart()
        self._network.recorder.refresh()

    def _follow_model(self, renamed: dict[str, str]) -> None:
        """The model's heads have been found, or some of its modules have been wrapped."""
        network = self._network
        if renamed:
            self.regularizers.rewrite_state(lambda name, values: (renamed.get(name, name), values))
        network.watch_layers(self.regularizers.layers(network))
        if teacher := self._teacher:
            teacher.channels = {name: size or network.heads[name].channels for name, size in teacher.channels.items()}

    def _between_steps(self) -> None:
        self._network.recorder.check_owner()
        if self._network.sharded:
            self.regularizers.check_shardable()
            self._network.settle()
        self._network.follow_model()

    def _protect(self, teacher: Teacher | None) -> None:
        network = self._network
        self._teacher = teacher
        network.recorder.keeps_inputs = teacher is not None or any(
            each.task_free for each in self.regularizers.values()
        )
        network.recorder.table.outer, network.listener = weakref.ref(self), weakref.WeakMethod(self._follow_model)
        network.recorder.keeps_statistics = self._norm == "frozen" and self._has_old_heads()
        network.recorder.refresh()
        if teacher:
            teacher.watch(network)
        self._guards.restart()
        self._settled = frozenset(self._own_state())

    @eager
    def _begin_step(self) -> None:
        self._network.recorder.check_owner()
        if torch.is_grad_enabled():
            if self._network.recorder.last.get(True) is None:  # or the pass has seen to it
                self._network.follow_model()
            self._optimizers.check()
            if self._network.sharded:
                self.regularizers.check_shardable()
            if not self._started:
                self.regularizers.call("task_start")
                self._started = True

    @eager
    def _predictions(self) -> dict[str, Tensor]:
        record = self._network.recorder.last_record()
        if not record.predictions:
            raise DenseCLError(f"The model's forward pass called none of the heads {list(self.heads)}.")
        predictions = {
            name: record.tied(record.prediction(name)) for name in self._network.heads if name in record.predictions
        }
        if record.parallel:
            record.parallel.reach(predictions)
        return predictions

    def _restore(self, state: Mapping[str, Tensor], *, complete: bool) -> None:
        self._between_steps()
        restored = _checkpoint.restore(self._network, self.regularizers, state, complete=complete)
        network, progress, settings = self._network, restored.manifest.progress, restored.manifest.settings
        self._current, self._started, network.steps = progress.current, progress.started, progress.steps
        network.seed = network.seed if progress.seed is None else progress.seed
        settings = {"norm": self._norm, "balance": self.balance} | settings | self._stated
        self._norm, self.balance = settings["norm"], settings["balance"]
        self._optimizers.update(restored.replacements)
        if self._network.sharded:
            self._move(lambda tensor: tensor)
        self._protect(restored.teacher)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The weights, then the rest. What training adds comes last, because an EMA pairs the entries by position."""
        state, own = super().state_dict(*args, **kwargs), self._own_state()
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        for name in sorted(own, key=lambda name: (name not in self._settled, name)):
            state[prefix + name] = own[name]
        return state

    def _own_state(self) -> dict[str, Tensor]:
        progress = Progress(self._current, self._started, self._network.steps, self._network.seed)
        settings = {"norm": self._norm, "balance": self.balance}
        return _checkpoint.export(self._network, self.regularizers, self._teacher, progress, settings)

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
        return super().__getstate__() | {"_entry": (self.model,), "_labelled": (None, {}, None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect(self._teacher)
        self._settled = state["_settled"]


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not ...}
