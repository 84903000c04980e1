"""Finding plugins, and calling them so that a failure names its source."""

import functools
import importlib.metadata
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pluggy
import torch
from torch import nn

from ._errors import DenseCLError, PluginError, check_choice, unknown
from ._hookspecs import Providers, hookimpl
from ._regularizer import Regularizer


class Manager(pluggy.PluginManager):
    """A pluggy manager whose errors name the plugin and the hook."""

    def __init__(self, specs: type) -> None:
        super().__init__("densecl")
        self.add_hookspecs(specs)

    def add(self, plugin: object, name: str) -> None:
        try:
            self.register(plugin, name)
            self.check_pending()
            for hook, implementation in self._implementations(plugin):
                if implementation.wrapper or implementation.hookwrapper:
                    raise pluggy.PluginValidationError(plugin, f"{hook} is a wrapper, which is not supported")
        except pluggy.PluginValidationError as error:
            self.unregister(name=name)
            raise PluginError(f"Plugin {name!r} does not fit densecl's hooks: {error}") from error

    def _implementations(self, plugin: object) -> Iterator[tuple[str, pluggy.HookImpl]]:
        for caller in self.get_hookcallers(plugin) or ():
            yield from ((caller.name, found) for found in caller.get_hookimpls() if found.plugin is plugin)

    def results(self, hook: str, only: str | None = None, /, **arguments: Any) -> Iterator[tuple[str, Any]]:
        """Call each implementation, newest plugin first, and give its name and result unless that is None."""
        for implementation in reversed(getattr(self.hook, hook).get_hookimpls()):
            name = implementation.plugin_name
            if only not in (None, name):
                continue
            try:
                result = implementation.function(*(arguments[key] for key in implementation.argnames))
            except PluginError, torch.OutOfMemoryError:  # training frameworks catch the second by its type
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, DenseCLError) else f"{type(error).__name__}: {error}"
                raise PluginError(f"Plugin {name!r} failed in {hook}: {cause}") from error
            if result is not None:
                yield name, result

    def first(self, hook: str, **arguments: Any) -> Any:
        return next((result for _, result in self.results(hook, **arguments)), None)


class _OneRegularizer:
    def __init__(self, regularizer: type[Regularizer]) -> None:
        self.regularizer = regularizer

    @hookimpl
    def densecl_regularizers(self) -> list[type[Regularizer]]:
        return [self.regularizer]


class Registry(Manager):
    """The plugins of this process."""

    def __init__(self) -> None:
        super().__init__(Providers)
        self.broken: dict[str, str] = {}
        for entry in importlib.metadata.entry_points(group="densecl"):
            try:
                self.provide(entry.load(), entry.value)
            except Exception as error:  # one broken package must not take the others down
                self.broken[entry.name] = f"{entry.value} failed to load: {type(error).__name__}: {error}"
                warnings.warn(f"densecl plugin {entry.name!r}: {self.broken[entry.name]}", stacklevel=2)

    def provide(self, plugin: object, name: str) -> None:
        if inspect.isclass(plugin):
            plugin = _OneRegularizer(plugin) if issubclass(plugin, Regularizer) else plugin()
        previous = self.unregister(name=name)  # a notebook cell that is run again replaces its plugin
        self.add(plugin, name)
        try:
            if not self.get_hookcallers(plugin):
                raise PluginError(f"Plugin {name!r} is no Regularizer and has no @densecl.hookimpl function.")
            self.classes()
        except DenseCLError:
            self.unregister(plugin)
            if previous is not None:
                self.add(previous, name)
            raise

    def classes(self) -> dict[str, type[Regularizer]]:
        found: dict[str, type[Regularizer]] = {}
        for plugin, provided in self.results("densecl_regularizers"):
            for regularizer in provided:
                if not (inspect.isclass(regularizer) and issubclass(regularizer, Regularizer)):
                    raise PluginError(f"Plugin {plugin!r} provides {regularizer!r}, which is no Regularizer.")
                if found.setdefault(regularizer.name, regularizer) is not regularizer:
                    raise PluginError(
                        f"{found[regularizer.name]} and {regularizer} are both named {regularizer.name!r}. "
                        "Give one of them another `name`."
                    )
        return dict(sorted(found.items()))

    def create(self, name: str, options: Mapping[str, Any], kind: type[Regularizer] | None = None) -> Regularizer:
        classes = self.classes() if kind is None else {name: kind}
        if name not in classes:
            if name in self.broken:
                raise PluginError(f"Plugin {name!r}: {self.broken[name]}")
            raise unknown("regularizer", name, classes)
        for option in options:
            check_choice(f"option of {name!r}:", option, classes[name].options())
        try:
            return classes[name](**options)
        except Exception as error:
            raise PluginError(f"Regularizer {name!r} could not be created: {error}") from error


@functools.cache
def registry() -> Registry:
    return Registry()


def inner_model(model: nn.Module) -> tuple[str, nn.Module]:
    """The model that a wrapper such as PEFT's passes its calls to, and its path."""
    path = registry().first("densecl_inner_model", model=model) or ""
    return path, model.get_submodule(path)


def call_signature(model: nn.Module) -> inspect.Signature:
    return inspect.signature(inner_model(model)[1].forward)


def register[Plugin](plugin: Plugin) -> Plugin:
    """Add a `Regularizer` subclass, or a module or object with `@hookimpl` functions. Works as a decorator."""
    named: Any = plugin if hasattr(plugin, "__name__") else type(plugin)
    name = named.__name__ if inspect.ismodule(named) else f"{named.__module__}:{named.__qualname__}"
    registry().provide(plugin, name)
    return plugin


def regularizers() -> list[str]:
    """The names that `wrap` accepts."""
    return list(registry().classes())


class Inventory(NamedTuple):
    regularizers: dict[str, type[Regularizer]]
    adapters: list[str]
    broken: dict[str, str]


def plugins() -> Inventory:
    """What is installed or registered."""
    known = registry()
    hooks = [hook for name, hook in vars(known.hook).items() if name != "densecl_regularizers"]
    adapters = {found.plugin_name for hook in hooks for found in hook.get_hookimpls()}
    return Inventory(known.classes(), sorted(adapters), dict(known.broken))
