"""The regularizers of one learner, and the calls to their hooks."""

import contextlib
import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any

from torch import Tensor, nn

from densecl._capture.network import Network, usual_layers
from densecl._common.errors import DenseCLError, PluginError, unknown
from densecl._compat import tree_map
from densecl._heads.info import HeadInfo
from densecl._importance.state import State
from densecl._learner.options import SavedRegularizer, Selection, create_regularizer, instances, saved_options
from densecl._plugins.dispatch import Dispatcher, blaming
from densecl._plugins.hookspecs import Choice, RegularizerHooks
from densecl._plugins.registry import installed, registry
from densecl._teacher.teacher import Teacher
from densecl.extend.regularizer import Arguments, Regularizer

STEP_HOOKS = "before_step", "transform_update", "after_step"


class UnknownRegularizer(DenseCLError, KeyError):
    __str__ = DenseCLError.__str__


class Regularizers(Mapping[str, Regularizer]):
    """The regularizers by name. Automatic update transforms get the same calls, but are not listed."""

    def __init__(self, selection: Selection | EllipsisType | None) -> None:
        """With `...`, they are the default ones until a checkpoint brings its own."""
        self._by_name: dict[str, Regularizer] = {}
        for regularizer in instances(list(_default_choice([], []).strengths) if selection is ... else selection):
            if regularizer.name in self._by_name:
                raise DenseCLError(f"Regularizer {regularizer.name!r} is given twice. Keep one.")
            if hasattr(regularizer, "network"):
                raise DenseCLError(
                    f"This {regularizer.name!r} instance holds another learner's state. Create a new one."
                )
            regularizer._arguments.chosen = selection is ...
            self._by_name[regularizer.name] = regularizer
        given = {name: (type(each), each._arguments.given) for name, each in self.items()}
        self._named = None if selection is ... else given
        self._network: Network | None = None
        self.reason: str | None = None
        self._register()

    def bind(self, network: Network) -> None:
        network.watch_layers(self.layers(network))
        self._network = network
        self._bind()

    def _bind(self) -> None:
        for regularizer in [*self.values(), *self._automatic] if self._network else ():
            vars(regularizer)["network"] = self._network

    def _register(self) -> None:
        self._release()
        self._hooks = Dispatcher(RegularizerHooks, by_name=True)
        self._automatic: list[Regularizer] = [each() for each in installed("regularizer").values() if each.automatic]
        self._registered = [*self.values(), *self._automatic]
        for regularizer in reversed(self._registered):  # pluggy calls the last one first
            self._hooks.add(regularizer, regularizer.name)
            if not any(regularizer.name in self._hooks.implementing(hook) for hook in self._hooks.hooks):
                raise PluginError(f"Regularizer {regularizer.name!r} defines none of {self._hooks.hooks}.")
        self._bind()

    def _release(self) -> None:
        """pluggy's manager is a reference cycle, which would keep the state in memory until the next collection."""
        for regularizer in vars(self).pop("_registered", ()):
            self._hooks.remove(regularizer.name)

    __del__ = _release

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_by_name", "_named", "_network", "reason")}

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

    def implementing(self, *hooks: str) -> list[str]:
        """Those that have any of these hooks."""
        return [name for hook in hooks for name in self._hooks.implementing(hook) if name in self._by_name]

    def call(self, hook: str, skipping: Iterable[str] = (), /, **arguments: Any) -> list[Any]:
        return self._hooks.call(hook, skipping, **arguments) or []

    def scalars(self, hook: str, skipping: Iterable[str] = (), /, **arguments: Any) -> dict[str, Tensor]:
        results = self._hooks.results_by_name(hook, skipping, **arguments)
        for name, result in results.items():
            if not isinstance(result, Tensor) or result.ndim:
                found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                raise PluginError(f"Plugin {name!r} must return a scalar tensor from {hook}, not {found}.")
        return results

    @property
    def by_default(self) -> bool:
        """Whether these are the ones that densecl chooses."""
        return self._named is None and self.keys() == _default_choice([], list(self)).strengths.keys()

    def choose_strengths(self, heads: Iterable[HeadInfo], teacher: Teacher | None) -> None:
        """Set the strengths that the user has left to densecl."""
        chosen = [each for each in self.values() if each._arguments.chosen]
        extended = bool(
            chosen and teacher and self._network and _own_count(self._network) > _own_count(teacher.network)
        )
        strengths, self.reason = _default_choice(list(heads), list(self), extended=extended) if chosen else ({}, None)
        for regularizer in chosen:
            regularizer._strength = strengths.get(regularizer.name, regularizer.strength)

    def layers(self, network: Network) -> list[str]:
        """The layers whose outputs any of them reads. Those that named none get the usual ones."""
        for each in self.values():
            if each.needs_features and not each._arguments.initial["layers"]:
                each.layers = tuple(usual_layers(network.model, network.heads.values()))
        return [layer for each in self.values() for layer in each.layers]

    def adopt(self, saved: Mapping[str, SavedRegularizer]) -> None:
        """Take a checkpoint's regularizers and options. What `wrap` was given counts for more."""
        if self._named is not None and self._named.keys() != saved.keys():
            raise DenseCLError(
                f"The checkpoint was made with the regularizers {list(saved)}, and this learner has {list(self)}. "
                "Pass the same ones to wrap, or none."
            )
        self._set({name: self._adopted(name, saved[name]) for name in self._named or saved})

    def _adopted(self, name: str, saved: SavedRegularizer) -> Regularizer:
        kind, given = (self._named or {}).get(name, (None, {}))
        if missing := [option for option in saved.unsaved if option not in given]:
            raise DenseCLError(f"A checkpoint cannot hold option {missing[0]!r} of {name!r}. Pass it to wrap again.")
        now = json.loads(json.dumps(saved_options(self[name]).options)) if name in self else None
        differs = {key for key, value in saved.options.items() if key not in given and (now or {}).get(key) != value}
        kept = now is not None and differs <= {"strength"}
        regularizer = self[name] if kept else create_regularizer(name, saved.options | given, kind)
        if kept and differs:
            regularizer.strength = saved.options["strength"]
        regularizer._arguments.chosen = saved.chosen and "strength" not in given
        return regularizer

    def _set(self, regularizers: dict[str, Regularizer]) -> None:
        if list(regularizers.items()) != list(self._by_name.items()):
            self._by_name = regularizers
            self._register()

    def state_of(self, name: str) -> dict[str, Tensor]:
        with blaming(name, "state_dict"):
            return self[name].state_dict() or {}

    def load_state(self, name: str, state: dict[str, Tensor]) -> None:
        with blaming(name, "load_state_dict"):
            self[name].load_state_dict(state)

    def rewrite_state(self, change: Callable[[str, Tensor], tuple[str, Tensor]]) -> None:
        """Give each tensor of per-weight state another parameter's name, or other values."""
        for name in self:
            state, changed = self.state_of(name), {}
            for key, tensor in state.items():
                owner, slash, parameter = key.rpartition("/")
                parameter, tensor = change(parameter, tensor)
                changed[owner + slash + parameter] = tensor
            if any(state.get(key) is not tensor for key, tensor in changed.items()):
                self.load_state(name, changed)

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
                "Use DistributedDataParallel, or another method."
            )


def with_a_teacher() -> str:
    """The names of the installed regularizers that use one, for an error's message."""
    return ", ".join(repr(name) for name, each in installed("regularizer").items() if each.needs_teacher)


def _default_choice(heads: list[HeadInfo], names: list[str], *, extended: bool = False) -> Choice:
    choice: Choice | None = registry().call("densecl_default_regularizers", heads=heads, names=names, extended=extended)
    if choice is None:
        raise DenseCLError("No installed plugin provides default regularizers. Install densecl with pip, or name some.")
    return choice


def _own_count(network: Network) -> int:
    """Of the model's parameters, without those of known adapters."""
    adapters = {name for _, names in network.weight_changes().values() for name in names}
    return sum(name.startswith("model.") for name in network.parameters.keys() - adapters)


def _backup(value: Any) -> Any:
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.clone()
    return copy.copy(value) if isinstance(value, (State, Arguments, set)) else value
