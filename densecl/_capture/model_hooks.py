"""The forward hooks: they feed added heads, record every head's prediction, and keep old statistics."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.added_heads import finite_statistics, head_arguments, move_to_host
from densecl._capture.captured_pass import CapturedPass
from densecl._capture.eval_layers import eval_layers
from densecl._capture.parallel import ParallelPass, begin_parallel_pass
from densecl._capture.parameters import ParameterTable
from densecl._capture.running_pass import RunningPass
from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._common.tensors import plain
from densecl._compat import in_custom_function, is_replica, outside_checkpoints, tree_map_only
from densecl._heads.capacity import Capacity
from densecl._heads.corrections import Corrections, capacities, new_modules
from densecl._heads.info import HeadInfo, is_exact
from densecl._heads.stem import Bands
from densecl._isolation.hooks import Handles, MethodHook, Tap, strip_hooks
from densecl._plugins.registry import call_signature, inner_model, registry

_owners: weakref.WeakValueDictionary[int, ModelHooks] = weakref.WeakValueDictionary()


class _Enough(Exception):
    """Ends a pass, or one added head, whose remaining work nobody would read."""


class ModelHooks:
    """Owns the hooks on one model. A newer instance on the same model takes its place.

    Attributes:
        last: The user's last pass with gradients on (True) and off (False).
        keeps_inputs: Whether a teacher may need a pass's inputs afterwards.
        latest: The arguments of the user's last training pass, kept for `report`.
        outline: The shapes of an input that the model has taken.
        autocast, parallel: That pass's autocast type, and whether it ran under DDP or FSDP.
        tapped: The paths of the modules whose outputs added capacity reads.
        measuring: Whether importance is being measured, which needs every head's true gradient.
        bands: Set once the input has been widened.
        keeps_statistics: Whether old normalisation layers run on their stored statistics.
    """

    def __init__(
        self, root: Any, heads: dict[str, HeadInfo], layers: tuple[str, ...], before_pass: Callable[[], Any]
    ) -> None:
        self.root: nn.Module = root
        self.model: nn.Module = root["model"]
        self.added: nn.ModuleDict = root["added"]
        self.heads, self.layers, self._before_pass = heads, layers, before_pass
        self.keeps_inputs = self.keeps_statistics = False
        self.last: dict[bool, CapturedPass] = {}
        self.latest: Inputs | None = None
        self.outline: Inputs | None = None
        self.autocast: torch.dtype | None = None
        self.parallel = self.measuring = False
        self.bands: Bands | None = None
        self.table = ParameterTable(root, lambda: None)
        self._parameters = call_signature(self.model).parameters
        self._labels = ("labels", *(registry().call("densecl_label_arguments", model=inner_model(self.model)[1]) or ()))
        self._pass: RunningPass | None = None
        self._handles = Handles()
        self._maps: dict[str, Any] = {}
        self._corrections: dict[str, list[Tensor]] = {}
        self._aside: list[CapturedPass] | None = None
        self._stop_after: int | None = None
        self._only_heads: Collection[str] | None = None
        if previous := _owners.get(id(self.model)):
            previous._handles.clear()
        _owners[id(self.model)] = self
        strip_hooks(root)
        self.refresh()

    @property
    def current(self) -> CapturedPass | None:
        """The pass that is running."""
        return self._pass.captured if self._pass else None

    @property
    def retired(self) -> bool:
        return _owners.get(id(self.model)) is not self

    def run(self, inputs: Inputs, stop_after: int | None = None, heads: Collection[str] | None = None) -> CapturedPass:
        """An extra pass. It ends once `stop_after` scores and features are in, and feeds no added head but `heads`."""
        outer = self._aside, self._stop_after, self._only_heads, self._pass
        passes: list[CapturedPass] = []
        self._aside, self._stop_after, self._only_heads, self._pass = passes, stop_after, heads, None
        try:
            with contextlib.suppress(_Enough):
                self.model(*inputs.args, **inputs.kwargs)
        finally:
            self._close()
            self._aside, self._stop_after, self._only_heads, self._pass = outer
        if not passes:
            raise self._unseen()
        return passes[0]

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Passes in the block count as the user's until it ends."""
        before = dict(self.last), self.latest, self.autocast, self.parallel
        try:
            yield
        finally:
            self.last, self.latest, self.autocast, self.parallel = before

    def last_pass(self) -> CapturedPass:
        """The user's last pass in the caller's grad mode."""
        self.check_owner()
        captured = self.last.get(torch.is_grad_enabled()) or self.last.get(True)
        if captured is None:
            raise self._unseen()
        if captured.weights_version != self.table.version():
            raise DenseCLError("The weights have changed since the last forward pass. Run the model again first.")
        return captured

    def check_owner(self) -> None:
        if self.retired:
            raise DenseCLError("This learner's model has been wrapped again. Use the newer learner.")

    def _unseen(self) -> DenseCLError:
        return DenseCLError(
            f"No forward pass with gradients {'on' if torch.is_grad_enabled() else 'off'} has been seen since "
            "the weights last changed. Call cl(x) or model(x) first. Hooks do not see model.forward(x)."
        )

    def is_stale(self) -> bool:
        return self._modules != list(self.root.modules())

    def refresh(self) -> None:
        """Bring the hooks in line with the heads and modules, and forget passes made before the change."""
        self.check_owner()
        self._modules = list(self.root.modules())
        self.table = ParameterTable(self.root, self.table.outer)
        self.last.clear()
        handles = self._handles
        handles.clear()
        handles.before(self.model, MethodHook(self._begin), with_kwargs=True)
        features = [each.features for each in capacities(self.added) if each.features]
        self.tapped = {path for each in features for path in each.paths}
        for path in self.tapped:
            handles.after(self.model.get_submodule(path), Tap(self._maps, path))
        for path in {each.neck for each in features if each.neck is not None}:
            handles.before(self.model.get_submodule(path), Tap(self._maps, path))
        # `_begin` does the work before the whole model, because it may change the hooks while torch is calling them.
        for path in {self.heads[name].path for name in self.added} - {""}:
            handles.before(self.model.get_submodule(path), MethodHook(self._feed_added, path), with_kwargs=True)
        for name, head in self.heads.items():
            self._watch(head, self.model.get_submodule(head.path) if head.origin == "model" else self.added[name])
        for layer in self.layers:
            handles.after(self.model.get_submodule(layer), MethodHook(self._see_features, layer))
        handles.after(self.model, MethodHook(self._end), always_call=True)
        for module in eval_layers(self.root, self.heads) if self.keeps_statistics else ():
            handles.keep_in_eval_mode(module)

    def _watch(self, head: HeadInfo, module: nn.Module) -> None:
        handles = self._handles
        if head.score_layer:
            handles.after(module.get_submodule(head.score_layer), MethodHook(self._see_scores, head.name))
        elif head.may_hide_logits and module is not self.model:
            handles.before(module, MethodHook(self._enter_head), with_kwargs=True)
        handles.after(module, MethodHook(self._see_head, head.name))
        for key, path in zip(head.level_keys, head.levels, strict=True):
            handles.after(self.model.get_submodule(path), MethodHook(self._see_level, head.name, key))

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_replica(model):
            raise DenseCLError("nn.DataParallel hides the batch from densecl. Use DistributedDataParallel.")
        self._close()  # a pass that was interrupted has left some
        call = self.bands.fitted(Inputs(args, kwargs)) if self.bands else Inputs(args, kwargs)
        args, kwargs = call.args, call.kwargs
        inputs = call.without(self._parameters, self._labels).map(plain)  # a teacher would fail on new classes' labels
        self._before_pass()(inputs, users=self._aside is None)
        if self.keeps_inputs and self._aside is None:
            inputs = inputs.map(lambda tensor: tensor.detach().clone())  # the teacher runs later
        device = self.table.device().type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        captured = CapturedPass(
            inputs,
            grad_enabled=torch.is_grad_enabled(),
            training=model.training,
            autocast=torch.get_autocast_dtype(device) if autocast else None,
        )
        sharded = bool(self.table.sharded_modules())
        if self._aside is None:
            self.last.pop(captured.grad_enabled, None)
            if captured.grad_enabled:
                captured.parallel = begin_parallel_pass(self.table, self.added, sharded=sharded)
                self.latest = inputs.map(Tensor.detach)
                self.autocast, self.parallel = captured.autocast, captured.parallel is not None
            if self.added.training != model.training:  # model.train() and model.eval() do not know of them
                self.added.train(model.training)
        else:
            captured.parallel = ParallelPass() if sharded else None
            self._aside.append(captured)
        self._pass = RunningPass(captured, self.heads, copies=self.keeps_inputs)
        if any(head.may_hide_logits and not head.path for head in self.heads.values()):
            self._enter_head(model, args, kwargs)
        if self.added:
            self._feed_added("", model, args, kwargs)
        return (args, kwargs) if self.bands else None

    def _end(self, model: nn.Module, args: Any, output: Any) -> None:
        """Also called, with no output, after a pass that raised."""
        running = self._pass
        try:
            if running is None or output is None:
                return
            running.finish(output)
        finally:
            self._close()
        captured = running.captured
        if captured.parallel:
            captured.parallel.reach([output, [each.value for each in captured.predictions.values()]])
        if self._aside is None:
            self.outline = self.outline or captured.inputs.rows(slice(2)).outline()
            captured.weights_version = self.table.version()
            self.last[captured.grad_enabled] = captured

    def _close(self) -> None:
        if self._pass:
            self._pass.tape.close()
        self._pass = None
        self._maps.clear()
        self._corrections.clear()

    def _feed_added(self, path: str, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Inputs(args, kwargs)
        for name, module in self.added.items():
            head = self.heads[name]
            if head.path == path and isinstance(module, Corrections):
                self._corrections[name] = [self._feed(head, part, host, call) for part in module]
            elif head.path == path and (self._only_heads is None or name in self._only_heads):
                self._feed(head, module, host, call)
        if self._pass and self._pass.captured.captures == self._stop_after:
            raise _Enough
        if self._pass and self._is_exact() and not self._pass.captured.parallel:  # DDP waits for every gradient
            call = call.map(Tensor.detach)
            return call.args, call.kwargs
        return None

    def _feed(self, head: HeadInfo, module: nn.Module, host: nn.Module, call: Inputs) -> Any:
        if isinstance(module, Capacity):
            if self._pass is None and head.corrected:
                raise DenseCLError(
                    f"The new classes of head {head.name!r} read the whole model, so the head cannot run by itself or "
                    "inside an activation checkpoint. Call the model, with no checkpoint around the head."
                )
            if self._pass is None:  # the head was called by itself or by a checkpoint, with no maps
                return None
            module.learning = not self.measuring and module in new_modules(self.added, head)
        move_to_host(module, host)
        inputs = head_arguments(module, host, call, self._maps)
        if self._is_exact() or (head.detached and not self.measuring):
            inputs = inputs.map(Tensor.detach)
        apart = outside_checkpoints() if isinstance(module, Capacity) else contextlib.nullcontext()
        with finite_statistics(module), apart, contextlib.suppress(_Enough):
            return module(*inputs.args, **inputs.kwargs)

    def _is_exact(self) -> bool:
        return is_exact(self.heads.values()) and not self.measuring

    def _running(self, what: str) -> RunningPass | None:
        if self._pass is None:
            self.last.pop(torch.is_grad_enabled(), None)  # the head ran outside model(x): the last pass is stale
        elif self._pass.captured.grad_enabled and not torch.is_grad_enabled() and in_custom_function():
            raise DenseCLError(f"{what} runs inside a reentrant checkpoint. Pass use_reentrant=False to it.")
        return self._pass

    def _enter_head(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._pass:
            self._pass.enter_head(Inputs(args, kwargs).tensors)

    def _see_scores(self, name: str, module: nn.Module, args: Any, scores: Tensor) -> None:
        if running := self._running(f"Head {name!r}"):
            running.see_scores(name, scores)
            self._count(running.captured, last_of_added=self.heads[name].origin != "model")

    def _see_head(self, name: str, module: nn.Module, args: Any, returned: Any) -> Any:
        head = self.heads[name]
        if isinstance(corrections := name in self.added and self.added[name], Corrections):
            returned = corrections.applied(head, returned, self._corrections.pop(name))
        if running := self._running(f"Head {name!r}"):
            running.see_output(name, returned)
            if not head.score_layer:
                self._count(running.captured)
        return returned

    def _see_level(self, name: str, key: str, module: nn.Module, args: Any, scores: Tensor) -> None:
        if running := self._running(f"An auxiliary layer of head {name!r}"):
            running.see_level(key, scores, last=isinstance(module, nn.Linear))
            self._count(running.captured)

    def _see_features(self, layer: str, module: nn.Module, args: Any, output: Any) -> None:
        if running := self._running(f"Layer {layer!r}"):
            running.captured.outputs.features[layer] = tree_map_only(Tensor, lambda each: plain(each).clone(), output)
            self._count(running.captured)

    def _count(self, captured: CapturedPass, *, last_of_added: bool = False) -> None:
        captured.captures += 1
        if self._stop_after is not None and (last_of_added or captured.captures == self._stop_after):
            raise _Enough
