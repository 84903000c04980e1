"""The regularizers of one learner."""

import contextlib
import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType, NoneType
from typing import Any

import pluggy
from torch import Tensor, nn

from ._compat import tree_map
from ._errors import DenseCLError, PluginError, unknown
from ._hookspecs import LifeCycle, hookimpl
from ._network import Network, usual_layers
from ._registry import Manager, registry
from ._regularizer import Regularizer
from ._state import State

Selection = str | Regularizer | Iterable[str | Regularizer] | Mapping[str, Mapping[str, Any] | None]
DEFAULT = "distill", "ewc"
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

    def __init__(self, selection: Selection | EllipsisType | None) -> None:
        """With `...`, they are the default ones until a checkpoint brings its own."""
        self._by_name: dict[str, Regularizer] = {}
        for regularizer in _instances(DEFAULT if selection is ... else selection):
            if regularizer.name in self._by_name:
                raise DenseCLError(f"Regularizer {regularizer.name!r} is given twice. Keep one.")
            if hasattr(regularizer, "network"):
                raise DenseCLError(
                    f"This {regularizer.name!r} instance holds another learner's state. Create a new one."
                )
            self._by_name[regularizer.name] = _noted(regularizer)
        given = {name: (type(each), each._arguments.given) for name, each in self.items()}
        self._chosen = None if selection is ... else given
        self._register()

    def layers(self, network: Network) -> list[str]:
        """The layers whose outputs any of them reads. Those that named none get the usual ones."""
        for each in self.values():
            if each.needs_features and not each._arguments.initial["layers"]:
                each.layers = tuple(usual_layers(network.model, network.heads.values()))
        return [layer for each in self.values() for layer in each.layers]

    def saved_options(self, name: str) -> tuple[dict[str, Any], list[str]]:
        """Those of a regularizer's options that JSON can hold, and the names of given ones that it cannot."""
        options = _options(self[name])
        plain = {key: value for key, value in options.items() if _is_json(value)}
        return plain, [key for key in self[name]._arguments.given if key not in plain]

    def adopt(self, saved: Mapping[str, tuple[dict[str, Any], list[str]]], network: Network) -> None:
        """Take a checkpoint's regularizers, with their `saved_options`. What `wrap` was given counts for more."""
        if self._chosen is not None and self._chosen.keys() != saved.keys():
            raise DenseCLError(
                f"The checkpoint was made with the regularizers {list(saved)}, and this learner has {list(self)}. "
                "Pass the same ones to wrap, or none."
            )
        adopted = {}
        for name in self._chosen or saved:
            (options, unsaved), (kind, given) = saved[name], (self._chosen or {}).get(name, (None, {}))
            if missing := [option for option in unsaved if option not in given]:
                raise DenseCLError(
                    f"A checkpoint cannot hold option {missing[0]!r} of {name!r}. Pass it to wrap again."
                )
            now = json.loads(json.dumps(self.saved_options(name)[0])) if name in self else None
            if now is not None and all(key in given or now.get(key) == value for key, value in options.items()):
                adopted[name] = self[name]
            else:
                adopted[name] = _noted(registry().create(name, options | given, kind))
                adopted[name].network = network
        self._set(adopted)

    def _set(self, regularizers: dict[str, Regularizer]) -> None:
        if list(regularizers.items()) != list(self._by_name.items()):
            self._by_name = regularizers
            self._register()

    def rewrite_state(self, change: Callable[[str, Tensor], tuple[str, Tensor]]) -> None:
        """Give each tensor of per-weight state another parameter's name, or other values."""
        for name, state in self.call("state_dict").items():
            changed = {}
            for key, tensor in state.items():
                owner, slash, parameter = key.rpartition("/")
                parameter, tensor = change(parameter, tensor)
                changed[owner + slash + parameter] = tensor
            if any(state.get(key) is not tensor for key, tensor in changed.items()):
                self.call("load_state_dict", name, state=changed)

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
        return {"_by_name": self._by_name, "_chosen": self._chosen}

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
        members = self._by_name
        before = [(regularizer, tree_map(_backup, vars(regularizer))) for regularizer in self.values()]
        try:
            yield
            members, before = (self._by_name, []) if keep else (members, before)
        finally:
            self._set(members)
            for regularizer, attributes in before:
                regularizer.__dict__ = attributes

    def check_shardable(self) -> None:
        if refusing := [name for name, regularizer in self.items() if not regularizer.shardable]:
            raise DenseCLError(
                f"{refusing[0]!r} needs whole gradients of extra passes, which FSDP does not give. "
                "Use DistributedDataParallel, or another method such as 'replay'."
            )


def _attributes(regularizer: Regularizer) -> dict[str, Any]:
    names = (*regularizer.options(), "layers")
    return {name: getattr(regularizer, "_strength" if name == "strength" else name, None) for name in names}


def _noted(regularizer: Regularizer) -> Regularizer:
    regularizer._arguments.initial = _attributes(regularizer)
    return regularizer


def _options(regularizer: Regularizer) -> dict[str, Any]:
    """As it was made, but for those that have been assigned since."""
    initial, now = regularizer._arguments.initial, _attributes(regularizer)
    assigned = {
        name: now[name] for name in regularizer.options() if now[name] is not initial[name] and name != "layers"
    }
    return regularizer.options() | regularizer._arguments.given | assigned


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(each) for key, each in value.items())
    return (
        all(map(_is_json, value))
        if isinstance(value, (list, tuple))
        else isinstance(value, (str, int, float, NoneType))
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
