"""Copies of a model that share nothing with it: no hook of densecl's, no closure and no cache."""

import copy
import dis
import functools
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from densecl._compat import uncompiled, without_fsdp
from densecl._distributed.shards import is_sharded, whole
from densecl._isolation.hooks import strip_hooks

UNCOPYABLE = (TypeError, RuntimeError, pickle.PicklingError)
DEPTH, BREADTH = 10, 4096  # of the search for the model in a closure
BINDINGS = (FunctionType, MethodType, functools.partial, tuple, weakref.ref)
STATE = (list, dict, set, Tensor, nn.Module)


def plain_copy[Module: nn.Module](root: Module, tensors: Callable[[Tensor], Tensor] | None = None) -> Module:
    """A deep copy without densecl's hooks or FSDP. `tensors` makes its parameters and buffers, if given."""
    given: dict[int, Any] = {}
    for tensor in itertools.chain(root.parameters(), root.buffers()):
        if tensors:
            given[id(tensor)] = tensors(tensor)
        elif is_sharded(tensor):
            given[id(tensor)] = nn.Parameter(whole(tensor).clone(), tensor.requires_grad)
    shared: dict[int, Any] = {}
    with without_fsdp(root), _Detaching():
        try:
            duplicate = copy.deepcopy(root, memo := dict(given))
        except UNCOPYABLE:
            shared = _uncopyable(root, given)
            duplicate = copy.deepcopy(root, memo := given | shared)
        strip_hooks(duplicate)
        _Rebinder(memo, shared).mend()
    return duplicate


def skeleton[Module: nn.Module](root: Module) -> Module:
    """A copy of the modules alone, which shares every parameter and buffer with `root`."""
    return plain_copy(root, lambda tensor: tensor)


class _Detaching(TorchFunctionMode):
    """deepcopy refuses the activations that some modules keep."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _uncopyable(root: nn.Module, tensors: dict[int, Any]) -> dict[int, Any]:
    """Attributes such as locks, open files and wrappers that refuse to be pickled."""
    found, memo = {}, tensors | {id(module): module for module in root.modules()}
    for value in (each for module in root.modules() for each in vars(module).values()):
        try:
            copy.deepcopy(value, memo)
        except UNCOPYABLE:
            found[id(value)] = value
    return found


class _Rebinder:
    """deepcopy leaves functions as they are. This gives the copy its own, which refer to it and not to the original."""

    def __init__(self, memo: dict[int, Any], shared: dict[int, Any]) -> None:
        self._memo, self._shared = memo, shared
        self._copies = {key: each for key, each in memo.items() if key not in (id(each), id(memo))}
        self._made = set(map(id, self._copies.values()))

    def mend(self) -> None:
        for holder in list(self._copies.values()):
            table = holder if isinstance(holder, (dict, list)) else getattr(holder, "__dict__", None)
            if not table or not isinstance(table, (dict, list)):
                continue
            for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                if (isinstance(value, BINDINGS) or id(value) in self._shared) and self._is_bound(value):
                    table[key] = self._rebuilt(value)

    def _is_bound(self, value: Any) -> bool:
        """Whether `value` leads to the original, or is a closure with state of its own."""
        seen: set[int] = set()
        level = [value]
        for _ in range(DEPTH):
            level = [each for each in level if id(each) not in seen and (each is value or id(each) not in self._made)]
            if any(id(each) in self._copies or self._has_state(each) for each in level):
                return True
            seen.update(map(id, level))
            level = [member for each in level for member in itertools.islice(_members(each), BREADTH)]
        return False

    def _has_state(self, value: Any) -> bool:
        return isinstance(value, CellType) and any(
            isinstance(each, STATE) and id(each) not in self._made for each in _members(value)
        )

    def _own(self, value: Any, *, enclosed: bool = False) -> Any:
        """What the copy has in place of `value`."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) in self._made or not ((enclosed and isinstance(value, STATE)) or self._is_bound(value)):
            return value
        return self._rebuilt(value)

    def _rebuilt(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        match value:
            case FunctionType() if uncompiled(value) is not value:
                return self._own(uncompiled(value))
            case FunctionType():
                return self._function(value)
            case MethodType():
                return MethodType(self._own(value.__func__), self._own(value.__self__))
            case functools.partial():
                keywords = {key: self._own(each) for key, each in value.keywords.items()}
                bound = functools.partial(self._own(value.func), *map(self._own, value.args), **keywords)
                vars(bound).update({key: self._own(each) for key, each in vars(value).items()})
                return bound
            case tuple():
                return getattr(value, "_make", type(value))(map(self._own, value))
            case weakref.ref():
                return weakref.ref(self._own(value()))
            case Tensor():
                return self._remember(value, value.detach().clone())
            case nn.Module() if not self._is_bound(value):
                return self._remember(value, plain_copy(value))
        return self._container(value)

    def _container(self, value: Any) -> Any:
        if isinstance(value, (list, dict, set)):
            fresh = table = self._remember(value, copy.copy(value))
        else:
            fresh = self._remember(value, object.__new__(type(value)))
            (table := vars(fresh)).update(vars(value))
        if not isinstance(table, set):
            for key, each in list(table.items() if isinstance(table, dict) else enumerate(table)):
                table[key] = self._own(each)
        return fresh

    def _function(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        unfilled = [(cell, self._remember(cell, CellType())) for cell in cells if id(cell) not in self._copies]
        names = {name: each for name, each in _globals(function) if self._is_bound(each)}
        space = dict(function.__globals__) if names else function.__globals__
        closure = tuple(self._copies[id(cell)] for cell in cells)
        fresh: FunctionType = self._remember(function, FunctionType(function.__code__, space, closure=closure))
        space.update({name: self._own(each) for name, each in names.items()})
        for cell, own in unfilled:
            for content in _members(cell):
                own.cell_contents = self._own(content, enclosed=True)
        fresh.__defaults__ = function.__defaults__ and tuple(map(self._own, function.__defaults__))
        fresh.__kwdefaults__ = {key: self._own(each) for key, each in (function.__kwdefaults__ or {}).items()}
        vars(fresh).update({key: self._own(each) for key, each in vars(function).items()})
        return fresh

    def _remember(self, original: Any, duplicate: Any) -> Any:
        self._copies[id(original)] = duplicate
        self._made.add(id(duplicate))
        return duplicate


def _members(value: Any) -> Iterator[Any]:
    match value:
        case FunctionType():
            yield from (*(value.__closure__ or ()), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            yield from (each for _, each in _globals(value))
        case CellType() if value != CellType():  # unless it is empty
            yield value.cell_contents
        case MethodType():
            yield from (value.__func__, value.__self__)
        case functools.partial():
            yield from (value.func, *value.args, *value.keywords.values())
        case weakref.ref():
            yield value()
        case dict():
            yield from value.values()
        case list() | tuple() | set():
            yield from value
        case type() | ModuleType() | Tensor():
            pass
        case _ if not type(value).__module__.startswith("densecl."):
            yield from getattr(value, "__dict__", {}).values()


def _globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The global variables that it names, such as the model in a script. Imported functions are left out."""
    space = function.__globals__
    for name, value in ((name, space[name]) for name in _global_names(function.__code__) if name in space):
        if not isinstance(value, FunctionType) or value.__globals__ is space:
            yield name, value


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))
