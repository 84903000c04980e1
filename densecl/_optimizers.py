"""What a learner does about optimizers: it keeps the attached one current, and notices forgotten heads."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._branch import DAMPING
from ._errors import DenseCLError
from ._methods import Methods
from ._network import Network
from ._overshoot import is_adaptive, pulls_in_step
from ._shards import is_sharded
from ._steps import Observer, observe, parameter_ids
from ._surgery import Grown, Replacements
from ._tensors import corner


class Optimizers(Observer):
    def __init__(self, network: Network, methods: Methods) -> None:
        self._network, self._methods = network, methods
        self._replaced: Replacements = {}
        self._attached: Callable[[], Optimizer | None] = _nothing
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._passed_over: dict[nn.Parameter, str] = {}
        self._weights_version: int | None = None
        self._held: dict[nn.Parameter, tuple[int, Tensor, Tensor]] = {}
        self._skipped = False
        observe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimizers, (self._network, self._methods)  # a copy's parameters are in no optimizer

    def attach(self, optimizer: Optimizer) -> None:
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # Accelerate's and Lightning's only pass the step on
        if not isinstance(optimizer, Optimizer):
            raise DenseCLError(f"attach takes a torch optimizer, not {type(optimizer).__name__}.")
        if not self._concerns(parameter_ids(optimizer)):
            raise DenseCLError("This optimizer has none of the learner's parameters. Build it from cl.parameters().")
        self._attached = weakref.ref(optimizer)
        self.update({})

    def update(self, replacements: Replacements) -> None:
        """Give the attached optimizer the grown parameters, with their state, and those of added heads."""
        self._replaced |= replacements
        self._passed_over.clear()
        optimizer = self._attached()
        if optimizer is None:
            return
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                while grown := self._replaced.get(old):
                    state = optimizer.state.pop(old, {})
                    optimizer.state[grown.parameter] = {key: _grown(value, old, grown) for key, value in state.items()}
                    group["params"][index] = old = grown.parameter
        names = {parameter: name for name, parameter in self._network.parameters.items()}
        for parameter, head in self._new_parameters().items():
            joins = head in self._network.added or names[parameter] in self._network.heads[head].held
            if joins and id(parameter) not in parameter_ids(optimizer):
                # An existing group, because a scheduler cannot take a new one. The host's has a head's settings.
                host = set(self._network.model.get_submodule(self._network.heads[head].path).parameters())
                group = max(optimizer.param_groups, key=lambda group: len(host.intersection(group["params"])))
                group["params"].append(parameter)
                group.get("param_names", []).append(names[parameter])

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
                    f"Head {head!r} was added or grown and gets gradients, but no optimizer updates it. Build the "
                    "optimizer from cl.parameters() after add_head and add_classes, or call cl.attach(optimizer)."
                )

    def before_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        if self._network.recorder.retired or not self._concerns(owned):
            return
        self._stepped.add(optimizer)
        for parameter, head in self._new_parameters().items():
            if parameter.requires_grad and parameter.grad is not None and id(parameter) not in owned:
                self._passed_over[parameter] = head  # judged at the next pass: another optimizer may yet step
        self._count_step()
        attached = self._attached()
        # Another optimizer may have the other parameters, and a wrapper shares the attached one's groups.
        if attached is None or (
            attached.param_groups is not optimizer.param_groups and owned & parameter_ids(attached)
        ):
            self._refuse_unattached()
        if optimizer is attached and self._stepwise():
            self._skipped = not _unscale(optimizer)
            if not self._skipped:
                pulls_in_step(optimizer)  # before any method changes the gradients
                self._methods.call("before_step", optimizer=optimizer)
        self._hold_rows(owned)
        if not is_adaptive(optimizer):
            self._slow_old_branches(optimizer, owned)

    @torch.no_grad()
    def _hold_rows(self, owned: set[int]) -> None:
        """Note the frozen rows of grown layers, to put them back: weight decay moves them even with no gradient."""
        held = [each for head in self._network.heads.values() for each in head.held.items()]
        for name, (axis, rows) in held:
            weight = self._network.parameters.get(name)
            if weight is not None and id(weight) in owned and not is_sharded(weight):
                index = torch.tensor(rows, device=weight.device)
                self._held.setdefault(weight, (axis, index, weight.index_select(axis, index)))

    def _slow_old_branches(self, optimizer: Optimizer, owned: set[int]) -> None:
        """A side branch's gain makes SGD's steps too long. While its head is new, the damping offsets that."""
        old = [name for name, head in self._network.heads.items() if head.branch and head.consolidated]
        weights = [each for name in old for each in self._network.added[name].parameters() if id(each) in owned]
        if gradients := [each.grad for each in weights if each.grad is not None]:
            pulls_in_step(optimizer)  # before the gradients change
            torch.foreach.mul_(gradients, DAMPING)

    def after_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        if self._concerns(owned):
            while self._held:
                weight, (axis, index, values) = self._held.popitem()
                weight.data.index_copy_(axis, index, values)
            self._network.recorder.last.clear()
            self._weights_version = None  # a fused optimizer leaves the tensors' versions as they were
        if optimizer is self._attached() and not self._skipped:
            self._methods.call("after_step", optimizer=optimizer)

    def _stepwise(self) -> list[str]:
        return self._methods.implementing("before_step") + self._methods.implementing("after_step")

    def _refuse_unattached(self) -> None:
        if stepwise := self._stepwise():
            raise DenseCLError(f"{stepwise[0]!r} works inside the optimizer's step. Call cl.attach(optimizer).")

    def _count_step(self) -> None:
        version = self._network.recorder.table.version()
        self._network.steps += version != self._weights_version
        self._weights_version = version

    def _concerns(self, owned: set[int]) -> bool:
        return not owned.isdisjoint(map(id, [*self._network.parameters.values(), *self._replaced]))

    def _new_parameters(self) -> dict[nn.Parameter, str]:
        grown = {each.parameter for each in self._replaced.values()}
        return {
            parameter: name
            for name, head in self._network.heads.items()
            if head.pending
            for module in (self._network.module(name), *map(self._network.model.get_submodule, head.levels))
            for parameter in module.parameters()
            if head.origin != "model" or parameter in grown
        }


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
