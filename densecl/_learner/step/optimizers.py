"""A learner's part in each step of its optimizers, and keeping the attached one current."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.optimizers import parameter_ids
from densecl._common.tensors import corner
from densecl._heads.corrections import new_modules
from densecl._heads.shrinking import Shrunk
from densecl._heads.surgery import Grown
from densecl._importance.pulls import end_step, pulls_in_step
from densecl._learner.regularizers import STEP_HOOKS, Regularizers
from densecl._learner.step.guards import Guards
from densecl._learner.step.optimizer_hook import observe
from densecl.extend.update import Update


class Optimizers:
    def __init__(self, network: Network, regularizers: Regularizers, guards: Guards) -> None:
        self._network, self._regularizers, self._guards = network, regularizers, guards
        self._replaced: dict[Tensor, Grown | Shrunk] = {}
        self._attached: Callable[[], Optimizer | None] = _nothing
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._strangers: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
        self._afterwards: weakref.WeakKeyDictionary[Optimizer, list[Any]] = weakref.WeakKeyDictionary()
        self._passed_over: dict[nn.Parameter, str] = {}
        self._weights_version: int | None = None
        self._skipped = False
        observe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimizers, (self._network, self._regularizers, self._guards)  # a copy's parameters are in no optimizer

    def attach(self, optimizer: Optimizer) -> None:
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # a training framework's wrapper only passes the step on
        if not isinstance(optimizer, Optimizer):
            raise DenseCLError(f"attach takes a torch optimizer, not {type(optimizer).__name__}.")
        if not self.concerns(optimizer):
            raise DenseCLError("This optimizer has none of the learner's parameters. Build it from cl.parameters().")
        self._attached = weakref.ref(optimizer)
        self.update({})

    def update(self, replacements: Mapping[Any, Grown | Shrunk]) -> None:
        """Give the attached optimizer the resized parameters, with their state, and those of added heads."""
        self._replaced |= {old: new for old, new in replacements.items() if isinstance(old, nn.Parameter)}
        self._passed_over.clear()
        self._afterwards.clear()
        optimizer = self._attached()
        if optimizer is None:
            return
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                while new := self._replaced.get(old):
                    optimizer.state[new.parameter] = _resized(optimizer.state.pop(old, {}), old, new)
                    group["params"][index] = old = new.parameter
        names = {parameter: name for name, parameter in self._network.parameters.items()}
        for parameter, name in self._new_parameters().items():
            head = self._network.heads[name]
            fresh = names[parameter].startswith("added.") or names[parameter] in head.held
            if fresh and id(parameter) not in parameter_ids(optimizer):
                # An existing group, because a scheduler cannot take a new one. The host's has a head's settings.
                host = set(self._network.model.get_submodule(head.path).parameters())
                group = max(optimizer.param_groups, key=lambda group: len(host.intersection(group["params"])))
                group["params"].append(parameter)
                group.get("param_names", []).append(names[parameter])

    def drop_missing(self, before: Iterable[Tensor]) -> None:
        """Of the parameters `before`, take those that are gone for good from the attached optimizer."""
        gone = set(map(self._latest, before)) - set(self._network.parameters.values())
        self._replaced = {old: new for old, new in self._replaced.items() if self._latest(old) not in gone}
        if (optimizer := self._attached()) is None:
            return
        for group in optimizer.param_groups:  # an empty one stays, because a scheduler counts them
            stays = [each not in gone for each in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = itertools.compress(group[key], stays)
        for parameter in gone:
            optimizer.state.pop(parameter, None)

    def start_afresh(self) -> None:
        """The weights have gone back, so the attached optimizer's momentum is of steps that were never taken."""
        self._weights_version = None
        if optimizer := self._attached():
            for parameter in self._network.parameters.values():
                optimizer.state.pop(parameter, None)

    def _latest(self, parameter: Tensor) -> Tensor:
        while new := self._replaced.get(parameter):
            parameter = new.parameter
        return parameter

    def check(self) -> None:
        """Raise if a training step would silently do less than the user expects."""
        self._count_step()
        if self._attached is _nothing:
            self._refuse_unattached()
        passed_over, self._passed_over = self._passed_over, {}
        optimizers = [*self._stepped, *filter(None, [self._attached()])] if passed_over else []
        updated = set().union(*map(parameter_ids, optimizers))
        for parameter, head in passed_over.items():
            if id(parameter) not in updated:
                raise DenseCLError(
                    f"Head {head!r} has new weights that get gradients, but no optimizer updates them. Build it from "
                    "cl.parameters() after any change of heads, classes or bands, or call cl.attach(optimizer)."
                )

    def concerns(self, optimizer: Optimizer) -> bool:
        """Whether it updates any of the learner's parameters. A no is remembered until either of them changes."""
        sizes = self._network.hooks.table, sum(len(group["params"]) for group in optimizer.param_groups)
        if self._strangers.get(optimizer) == sizes or self._network.hooks.retired:
            return False
        if parameter_ids(optimizer).isdisjoint(map(id, [*self._network.parameters.values(), *self._replaced])):
            self._strangers[optimizer] = sizes
            return False
        return True

    def before_step(self, optimizer: Optimizer) -> None:
        owned, attached = parameter_ids(optimizer), self._attached()
        self._guards.before_step(optimizer, owned)
        self._stepped.add(optimizer)
        for parameter, head in (self._stale(owned) | self._new_parameters()).items():
            if parameter.requires_grad and parameter.grad is not None and id(parameter) not in owned:
                self._passed_over[parameter] = head  # judged at the next pass: another optimizer may yet step
        self._count_step()
        # Another optimizer may have the other parameters, and a wrapper shares the attached one's groups.
        if attached is None or (
            attached.param_groups is not optimizer.param_groups and owned & parameter_ids(attached)
        ):
            self._refuse_unattached()
        stepwise = self._regularizers.implementing(*STEP_HOOKS)
        if optimizer is attached and stepwise:
            self._skipped = not _unscale(optimizer)
        skipping = stepwise if optimizer is not attached or self._skipped else ()
        pulls_in_step(optimizer)  # looks at the gradients before anything changes them
        update = Update(optimizer, {name: each for name, each in self._network.parameters.items() if id(each) in owned})
        self._regularizers.call("before_step", skipping, optimizer=optimizer)
        afterwards = self._regularizers.call("transform_update", skipping, update=update)
        self._afterwards[optimizer] = afterwards + self._afterwards.get(optimizer, [])  # a closure may run many times

    def after_step(self, optimizer: Optimizer) -> None:
        for finish in self._afterwards.pop(optimizer, ()):
            finish()
        end_step(optimizer)
        self._guards.after_step(optimizer)
        self._network.hooks.last.clear()
        self._weights_version = None  # a fused optimizer leaves the tensors' versions as they were
        if optimizer is self._attached() and not self._skipped:
            self._regularizers.call("after_step", optimizer=optimizer)

    def _refuse_unattached(self) -> None:
        if stepwise := self._regularizers.implementing(*STEP_HOOKS):
            raise DenseCLError(f"{stepwise[0]!r} works inside the optimizer's step. Call cl.attach(optimizer).")

    def _count_step(self) -> None:
        version = self._network.hooks.table.version()
        self._network.steps += version != self._weights_version
        self._weights_version = version

    def _stale(self, owned: set[int]) -> dict[Any, str]:
        """What has replaced shrunk parameters that an optimizer still has, each with a head that it serves."""
        heads = [name for name, head in self._network.heads.items() if not head.removed]
        stale = [
            self._latest(old) for old, new in self._replaced.items() if isinstance(new, Shrunk) and id(old) in owned
        ]
        owners: dict[Tensor, str] = (
            {each: name for name in heads for each in self._network.module(name).parameters()} if stale else {}
        )
        return {each: owners.get(each, heads[0]) for each in stale}

    def _new_parameters(self) -> dict[nn.Parameter, str]:
        """Those of new heads and of grown layers, each with the head whose task trains it."""
        network = self._network
        pending = [head for head in network.heads.values() if head.pending]
        grown = {each.parameter for each in self._replaced.values() if pending and isinstance(each, Grown)}
        found = {each: pending[-1].name for each in network.parameters.values() if each in grown} if grown else {}
        for head in pending:
            own = network.module(head.name).parameters() if head.origin != "model" or found else ()
            found |= {each: head.name for each in own if head.origin != "model" or each in grown}
            found |= {each: head.name for own in new_modules(network.added, head) for each in own.parameters()}
            found |= {network.parameters[name]: head.name for name in head.held if name in network.parameters}
        return found


def _unscale(optimizer: Any) -> bool:
    """Do now what GradScaler leaves to a fused optimizer. False if that is going to skip the step."""
    if getattr(optimizer, "found_inf", False):
        return False
    if getattr(optimizer, "grad_scale", None) is not None:
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        torch.foreach.div_(gradients, float(optimizer.grad_scale))
        optimizer.grad_scale = None
    return True


def _nothing() -> None:
    return None


def _resized(state: dict[str, Any], old: Tensor, new: Grown | Shrunk) -> dict[str, Any]:
    if isinstance(new, Shrunk):
        return {key: new.applied(each) if isinstance(each, Tensor) else each for key, each in state.items()}
    if new.parameter.numel() < old.numel():  # a checkpoint has fewer classes, and does not say which
        return {}
    return {key: _grown(each, old, new) for key, each in state.items()}


def _grown(state: Any, old: Tensor, grown: Grown) -> Any:
    """Optimizer state with zeros for the new rows. Factored state has a size of 1 in some dimensions."""
    if not isinstance(state, Tensor) or state.ndim != old.ndim:
        return state
    new = grown.parameter
    sizes = zip(state.shape, old.shape, new.shape, strict=True)
    shape = [after if size == before else size for size, before, after in sizes]
    # A fused optimizer needs the parameter's own strides.
    larger = torch.zeros_like(new, dtype=state.dtype) if shape == list(new.shape) else state.new_zeros(shape)
    larger[corner(state)] = state
    return grown.arranged(larger)
