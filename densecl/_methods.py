"""The regularizers of one learner."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pluggy
from torch import Tensor, nn

from ._compat import tree_map
from ._errors import DenseCLError, PluginError, unknown
from ._hookspecs import LifeCycle, hookimpl
from ._registry import Manager, registry
from ._regularizer import Regularizer
from ._state import State

Selection = str | Regularizer | Iterable[str | Regularizer] | Mapping[str, Mapping[str, Any] | None]
HOOKS = {name for name in vars(LifeCycle) if not name.startswith("_")}
STATE_HOOKS = {"state_dict", "load_state_dict"}


class _LifeCycleManager(Manager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        # A forgotten marker would mean a silently zero penalty, so a hook's name is enough.
        marked = super().parse_hookimpl_opts(plugin, name)
        return marked or (vars(hookimpl(lambda: None))["densecl_impl"] if name in HOOKS else None)


class UnknownRegularizer(DenseCLError, KeyError):
    __str__ = DenseCLError.__str__


class Methods(Mapping[str, Regularizer]):
    """Regularizers by name, and the calls to their hooks."""

    def __init__(self, selection: Selection | None) -> None:
        self._by_name: dict[str, Regularizer] = {}
        for regularizer in _instances(selection):
            if regularizer.name in self._by_name:
                raise DenseCLError(f"Regularizer {regularizer.name!r} is given twice. Keep one.")
            if hasattr(regularizer, "network"):
                raise DenseCLError(
                    f"This {regularizer.name!r} instance holds another learner's state. Create a new one."
                )
            self._by_name[regularizer.name] = regularizer
        self._register()

    def _register(self) -> None:
        self._manager = _LifeCycleManager(LifeCycle)
        for name, regularizer in reversed(self._by_name.items()):  # pluggy calls the last one first
            self._manager.add(regularizer, name)
            if not any(name in self.implementing(hook) for hook in HOOKS - STATE_HOOKS):
                raise PluginError(f"Regularizer {name!r} defines none of {sorted(HOOKS - STATE_HOOKS)}.")

    def __del__(self) -> None:
        # pluggy's manager is a reference cycle, which would keep the state in memory until the next collection.
        for name in self._by_name if hasattr(self, "_manager") else ():
            self._manager.unregister(name=name)

    def __getstate__(self) -> dict[str, Any]:
        return {"_by_name": self._by_name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __getitem__(self, name: str) -> Regularizer:
        if name not in self._by_name:
            raise UnknownRegularizer(str(unknown("regularizer", name, self._by_name)))
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(self._by_name)

    def implementing(self, hook: str) -> list[str]:
        return [found.plugin_name for found in reversed(getattr(self._manager.hook, hook).get_hookimpls())]

    def call(self, hook: str, only: str | None = None, /, **arguments: Any) -> dict[str, Any]:
        return dict(self._manager.results(hook, only, **arguments))

    def scalars(self, hook: str, only: str | None = None, /, **arguments: Any) -> dict[str, Tensor]:
        results = self.call(hook, only, **arguments)
        for name, result in results.items():
            if not isinstance(result, Tensor) or result.ndim:
                found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                raise PluginError(f"Plugin {name!r} must return a scalar tensor from {hook}, not {found}.")
        return results

    @contextlib.contextmanager
    def all_or_nothing(self, *, keep: bool = True) -> Iterator[None]:
        """Put every regularizer back as it was if the block fails or, without `keep`, in any case."""
        before = [(regularizer, tree_map(_backup, vars(regularizer))) for regularizer in self.values()]
        try:
            yield
            before = [] if keep else before
        finally:
            for regularizer, attributes in before:
                regularizer.__dict__ = attributes

    def check_shardable(self) -> None:
        if refusing := [name for name, regularizer in self.items() if not regularizer.shardable]:
            raise DenseCLError(
                f"{refusing[0]!r} needs whole gradients of extra passes, which FSDP does not give. "
                "Use DistributedDataParallel, or another method such as 'replay'."
            )


def _backup(value: Any) -> Any:
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.clone()
    return copy.copy(value) if isinstance(value, (State, set)) else value


def _instances(selection: Selection | None) -> Iterator[Regularizer]:
    if isinstance(selection, Mapping):
        for name, options in selection.items():
            if not isinstance(options, Mapping | None):
                raise DenseCLError(f'Options of {name!r} must be a dict, like {{"strength": 1}}, not {options!r}.')
            yield registry().create(name, options or {})
        return
    for item in [selection] if isinstance(selection, (str, Regularizer, type)) else selection or ():
        if not isinstance(item, (str, Regularizer)):
            raise DenseCLError(f"regularizers= takes names or Regularizer instances, not {item!r}.")
        yield registry().create(item, {}) if isinstance(item, str) else item
