"""The forward hooks: they feed added heads, record every head's output, and keep old statistics."""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import _feeding, _parallel
from ._activations import ActivationWatch
from ._branch import DAMPING, Branched, with_gradient_times
from ._compat import in_custom_function, is_replica, tree_map_only, version
from ._errors import DenseCLError
from ._heads import HeadInfo
from ._hooks import EvalMode, Handles, MethodHook, Tap, strip_hooks
from ._inputs import Inputs
from ._outputs import select_output, with_channels
from ._parameters import ParameterTable
from ._record import Record
from ._resting import resting

_owners: weakref.WeakValueDictionary[int, Recorder] = weakref.WeakValueDictionary()


class _Enough(Exception):
    """Ends a pass, or one added head, whose remaining work nobody would read."""


class Recorder:
    """Owns the hooks on one model. A newer recorder of the same model takes its place.

    Attributes:
        last: The user's last pass with gradients on (True) and off (False).
        current: The pass that is running.
        keeps_inputs: Whether a teacher may need a pass's inputs afterwards.
        latest: The arguments of the user's last training pass, kept for `report`.
        autocast, parallel: That pass's autocast type, and whether it ran under DDP or FSDP.
        tapped: The paths of the modules whose outputs a side branch reads.
        damps: Whether heads with a side branch damp their gradient. Importance needs the true one.
        keeps_statistics: Whether old normalisation layers run on their stored statistics.
    """

    def __init__(self, root: Any, heads: dict[str, HeadInfo], layers: tuple[str, ...], *, trusted: bool) -> None:
        self.root: nn.Module = root
        self.model: nn.Module = root["model"]
        self.added: nn.ModuleDict = root["added"]
        self.heads, self.layers, self.trusted = heads, layers, trusted
        self.keeps_inputs = self.keeps_statistics = False
        self.last: dict[bool, Record] = {}
        self.current: Record | None = None
        self.latest: Inputs | None = None
        self.autocast: torch.dtype | None = None
        self.parallel, self.damps = False, True
        self.table = ParameterTable(root, lambda: None)
        self._handles = Handles()
        self._maps: dict[str, Any] = {}
        self._watches: dict[str, ActivationWatch] = {}
        self._watching: set[str] = set()
        self._aside: list[Record] | None = None
        self._stop_after: int | None = None
        self._only_heads: Collection[str] | None = None
        _owners[id(self.model)] = self
        strip_hooks(root)
        self.refresh()

    def run(self, inputs: Inputs, stop_after: int | None = None, heads: Collection[str] | None = None) -> Record:
        """An extra pass. It ends once `stop_after` scores and features are in, and feeds no added head but `heads`."""
        outer = self._aside, self._stop_after, self._only_heads, self.current
        records: list[Record] = []
        self._aside, self._stop_after, self._only_heads = records, stop_after, heads
        try:
            with contextlib.suppress(_Enough):
                self.model(*inputs.args, **inputs.kwargs)
        finally:
            self._aside, self._stop_after, self._only_heads, self.current = outer
            self._maps.clear()
        if not records:
            raise self._unseen()
        return records[0]

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Passes in the block count as the user's until it ends."""
        before = dict(self.last), self.latest, self.autocast, self.parallel
        try:
            yield
        finally:
            self.last, self.latest, self.autocast, self.parallel = before

    def last_record(self) -> Record:
        """The user's last pass in the caller's grad mode."""
        self.check_owner()
        record = self.last.get(torch.is_grad_enabled()) or self.last.get(True)
        if record is None:
            raise self._unseen()
        if record.weights_version != self.table.version():
            raise DenseCLError("The weights have changed since the last forward pass. Run the model again first.")
        return record

    def check_owner(self) -> None:
        if _owners.get(id(self.model)) is not self:
            raise DenseCLError("This learner's model has been wrapped again. Use the newer learner.")

    def _unseen(self) -> DenseCLError:
        return DenseCLError(
            f"No forward pass with gradients {'on' if torch.is_grad_enabled() else 'off'} has been seen since "
            "the weights last changed. Call cl(x) or model(x) first. Hooks do not see model.forward(x)."
        )

    def refresh(self) -> None:
        """Bring the hooks in line with the heads and modules, and forget passes made before the change."""
        self.check_owner()
        self._modules = list(self.root.modules())
        self.table = ParameterTable(self.root, self.table.outer)
        self.last.clear()
        handles = self._handles
        handles.clear()
        handles.before(self.model, MethodHook(self._begin), with_kwargs=True)
        branches = [each for each in self.added.values() if isinstance(each, Branched)]
        self.tapped = {str(path) for each in branches if each.features.neck is None for path in each.features.channels}
        for path in self.tapped:
            handles.after(self.model.get_submodule(path), Tap(self._maps, path))
        for path in {each.features.neck for each in branches if each.features.neck is not None}:
            handles.before(self.model.get_submodule(path), Tap(self._maps, path))
        for branched in branches:
            handles.after(branched.scores, MethodHook(self._damp))
        for path in dict.fromkeys(self.heads[name].path for name in self.added):
            handles.before(self.model.get_submodule(path), MethodHook(self._feed_added, path), with_kwargs=True)
        for name, head in self.heads.items():
            module = self.added[name] if name in self.added else self.model.get_submodule(head.path)
            if self._taps_scores(head):
                handles.after(module.get_submodule(head.layout.scores or ""), MethodHook(self._see_scores, name))
            if head.layout.activation != "none" and head.kind != "regression":
                handles.before(module, MethodHook(self._start_watch, name))
                handles.after(module, MethodHook(self._stop_watch, name), always_call=True, prepend=True)
            handles.after(module, MethodHook(self._see_head, name))
        for layer in self.layers:
            handles.after(self.model.get_submodule(layer), MethodHook(self._see_features, layer))
        handles.after(self.model, MethodHook(self._end))
        for module in resting(self.root, self.heads) if self.keeps_statistics else ():
            hook = EvalMode()
            handles.before(module, hook)
            handles.after(module, hook, always_call=True)

    @staticmethod
    def _taps_scores(head: HeadInfo) -> bool:
        # A regression head's activation is part of its prediction, so the layer before it will not do.
        return bool(head.layout.scores) and not (head.kind == "regression" and head.layout.activation != "none")

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_replica(model):
            raise DenseCLError("nn.DataParallel hides the batch from densecl. Use DistributedDataParallel.")
        if self._aside is None and self._modules != list(self.root.modules()):
            self.refresh()  # convert_sync_batchnorm, for one, replaces modules
        self._maps.clear()  # a pass that raised has left some
        inputs = Inputs(args, dict(kwargs))
        if self.keeps_inputs and self._aside is None:
            inputs = inputs.map(lambda tensor: tensor.detach().clone())  # the teacher runs later
        device = self.table.device().type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self.current = Record(
            inputs,
            grad_enabled=torch.is_grad_enabled(),
            training=model.training,
            autocast=torch.get_autocast_dtype(device) if autocast else None,
        )
        sharded = bool(self.table.sharded_modules())
        if self._aside is None:
            self.last.pop(self.current.grad_enabled, None)
            if self.current.grad_enabled:
                self.current.parallel = _parallel.begin(self.table, self.added, sharded=sharded)
                self.latest = inputs.map(Tensor.detach)
                self.autocast, self.parallel = self.current.autocast, self.current.parallel is not None
            if self.added.training != model.training:  # model.train() and model.eval() do not know of them
                self.added.train(model.training)
        else:
            self.current.parallel = _parallel.ParallelPass() if sharded else None
            self._aside.append(self.current)

    def _end(self, model: nn.Module, args: Any, output: Any) -> None:
        if self.current and self.current.parallel:
            self.current.parallel.reach([output, self.current.returned])
        if self.current and self._aside is None:
            self.current.weights_version = self.table.version()
            self.last[self.current.grad_enabled] = self.current
        self.current = None
        self._maps.clear()

    def _feed_added(self, path: str, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, module in self.added.items():
            if self.heads[name].path != path or (self._only_heads is not None and name not in self._only_heads):
                continue
            if self.current is None and isinstance(module, Branched):  # the head was called by itself, with no maps
                continue
            _feeding.follow(module, host)
            undamp = self.damps and self.heads[name].consolidated  # distillation must arrive in full
            inputs = _feeding.arguments(module, host, Inputs(args, kwargs), self._maps, undamp=undamp)
            with contextlib.suppress(_Enough):
                module(*inputs.args, **inputs.kwargs)
        if self.current and self.current.captures == self._stop_after:
            raise _Enough

    def _damp(self, layer: nn.Module, args: Any, scores: Tensor) -> Tensor:
        return with_gradient_times(DAMPING, scores) if self.damps else scores

    def _start_watch(self, name: str, *_: Any) -> None:
        self._watches[name] = ActivationWatch().__enter__()
        self._watching.add(name)

    def _stop_watch(self, name: str, *_: Any) -> None:
        if name in self._watching:  # not if an earlier hook raised
            self._watching.remove(name)
            self._watches[name].__exit__(None, None, None)

    def _recording(self, what: str) -> Record | None:
        if self.current is None:
            self.last.pop(torch.is_grad_enabled(), None)  # the head ran outside model(x): the record is stale
        elif self.current.grad_enabled and not torch.is_grad_enabled() and in_custom_function():
            raise DenseCLError(f"{what} runs inside a reentrant checkpoint. Pass use_reentrant=False to it.")
        return self.current

    def _see_scores(self, name: str, module: nn.Module, args: Any, scores: Tensor) -> None:
        if record := self._recording(f"Head {name!r}"):
            record.outputs.scores[name] = with_channels(scores, self.heads[name], record.inputs).clone()
            self._count(record, last_of_added=name in self.added)

    def _see_head(self, name: str, module: nn.Module, args: Any, returned: Any) -> None:
        watch = self._watches.pop(name, None)
        record = self._recording(f"Head {name!r}")
        if record is None:
            return
        head = self.heads[name]
        output = select_output(returned, name, head.output)
        if not isinstance(output, Tensor):
            raise DenseCLError(f"Head {name!r} returned {type(output).__name__}, not a tensor.")
        logits = watch.logits(output) if watch else output
        if not self.trusted and head.origin == "model":  # an in-place ReLU may follow
            kept = output.clone()
            output, logits = kept, kept if logits is output else logits
        logits = with_channels(logits, head, record.inputs)
        head.check_channels(logits.shape[1])
        shaped = with_channels(output, head, record.inputs)
        record.returned[name] = output if shaped.ndim > output.ndim else shaped  # a squeezed output stays so
        record.raw_logits[name], record.versions[name] = logits, version(logits)
        if not self._taps_scores(head):
            record.outputs.scores[name] = logits.clone() if self.keeps_inputs else logits
            self._count(record)

    def _see_features(self, layer: str, module: nn.Module, args: Any, output: Any) -> None:
        if record := self._recording(f"Layer {layer!r}"):
            record.outputs.features[layer] = tree_map_only(Tensor, Tensor.clone, output)
            self._count(record)

    def _count(self, record: Record, *, last_of_added: bool = False) -> None:
        record.captures += 1
        if self._stop_after is not None and (last_of_added or record.captures == self._stop_after):
            raise _Enough
