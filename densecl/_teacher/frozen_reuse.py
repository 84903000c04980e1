"""Letting the teacher reuse what the student computed in layers that are frozen, and so equal in both."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.network import Network
from densecl._common.inputs import Inputs, Rows, take_rows
from densecl._compat import Normalisation, tree_leaves, tree_map_only, version
from densecl._isolation.hooks import Handles, MethodHook


@dataclass
class FrozenCall:
    """One call of a frozen module in the student."""

    inputs: Inputs
    output: Any

    def rows(self, rows: Rows, count: int) -> FrozenCall:
        args, kwargs, output = take_rows((self.inputs.args, self.inputs.kwargs, self.output), rows, count)
        return FrozenCall(Inputs(args, kwargs), output)

    def matches(self, inputs: Inputs) -> bool:
        ours, theirs = self.inputs.leaves, inputs.leaves
        return len(ours) == len(theirs) and all(map(_equal, ours, theirs, strict=False))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first is second or (isinstance(first, (int, float, str)) and first == second)


class Reuse:
    """Takes the place of a teacher module's `forward`."""

    def __init__(self, path: str, forward: Callable[..., Any], calls: dict[str, FrozenCall]) -> None:
        self._path, self._forward, self._calls = path, forward, calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._calls.get(self._path)
        if call and call.matches(Inputs(args, kwargs)):
            return tree_map_only(Tensor, Tensor.clone, call.output)
        return self._forward(*args, **kwargs)


class FrozenWatch:
    """Records, in each of the student's training passes, the calls of its largest frozen modules."""

    def __init__(self, student: Network, teacher: nn.Module) -> None:
        self._student, self._teacher = student, teacher
        self._root, self._handles = Handles(), Handles()
        self._root.before(student.model, MethodHook(self._refresh))
        self._buffers: list[Tensor] = []
        self._seen: list[object] = []
        self._entered: dict[str, tuple[list[int], Tensor]] = {}

    def _signature(self) -> list[object]:
        parameters = self._student.parameters.values()
        frozen = [None if each.requires_grad else (id(each), version(each)) for each in parameters]
        return [*frozen, *map(version, self._buffers)]

    def _refresh(self, *_: Any) -> None:
        if not torch.is_grad_enabled() or self._student.sharded or self._seen == self._signature():
            return
        self._handles.clear()
        self._buffers = []
        for path, module in self._frozen("", self._student.model):
            self._handles.before(module, MethodHook(self._enter, path), with_kwargs=True)
            self._handles.after(module, MethodHook(self._leave, path), with_kwargs=True)
            self._buffers += module.buffers()
        self._seen = self._signature()

    def _frozen(self, path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        student = self._student
        places = [place for head in student.heads.values() for place in (head.path, *head.places)]
        if (path and path in places) or all(parameter.requires_grad for parameter in module.parameters()):
            return
        # Skipping a module would skip the hooks inside it. Lists and dicts of modules are never called.
        hooked = [*student.layers, *student.hooks.tapped, *places]
        skippable = path and type(module).forward is not nn.Module.forward
        if skippable and not any(inner.startswith(f"{path}.") for inner in hooked) and self._same(path, module):
            yield path, module
            return
        for name, child in module.named_children():
            yield from self._frozen(f"{path}.{name}".lstrip("."), child)

    def _same(self, path: str, module: nn.Module) -> bool:
        live = not self._student.hooks.keeps_statistics and any(isinstance(m, Normalisation) for m in module.modules())
        if live or any(parameter.requires_grad for parameter in module.parameters()):
            return False
        twin = dict(self._teacher.named_modules()).get(path, nn.Module())
        ours, theirs = ([*each.parameters(), *each.buffers()] for each in (module, twin))
        pairs = itertools.zip_longest(ours, theirs)
        return all(a is not None and b is not None and _equal(a, b.to(a.device, a.dtype)) for a, b in pairs)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        captured, tensors = self._student.hooks.current, Inputs(args, kwargs).tensors
        if captured and captured.grad_enabled and not any(tensor.requires_grad for tensor in tensors):
            self._entered[path] = list(map(version, tensors)), self._random_state()

    def _leave(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        captured, entered = self._student.hooks.current, self._entered.pop(path, None)
        inputs = Inputs(args, kwargs)
        if not captured or not entered or entered[0] != list(map(version, inputs.tensors)):
            return
        # Dropout shows in the random state.
        if torch.equal(entered[1], self._random_state()) and all(isinstance(x, Tensor) for x in tree_leaves(output)):
            copies = tree_map_only(Tensor, Tensor.clone, output)  # later layers may work in place
            captured.frozen_calls[path] = FrozenCall(inputs.map(Tensor.clone), copies)

    def _random_state(self) -> Tensor:
        device = self._student.device
        module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        state: Tensor = module.get_rng_state(*([] if device.type == "cpu" else [device]))
        return state
