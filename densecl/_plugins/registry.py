"""The plugins of this process: those with an entry point, and those given to `register`."""

import functools
import importlib.metadata
import inspect
import types
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from torch import nn

from densecl._common.errors import DenseCLError, PluginError, check_choice, unknown
from densecl._plugins.dispatch import Dispatcher, hookimpl
from densecl._plugins.hookspecs import ProviderHooks

ROLES = {"regularizer": "densecl_regularizers", "head kind": "densecl_head_kinds", "capacity": "densecl_capacities"}


class Extension:
    """Base of the classes that plugins provide, and that users choose by name.

    Attributes:
        name: The class name in lower case, unless the class sets it.
        automatic: Whether densecl uses it without being asked to.
    """

    role: ClassVar[str]
    name: ClassVar[str]
    automatic: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__.lower())


class Registry(Dispatcher):
    def __init__(self) -> None:
        super().__init__(ProviderHooks)
        self.broken: dict[str, str] = {}
        self.classes: dict[str, dict[str, Any]] = {role: {} for role in ROLES}
        self._plugins: dict[str, object] = {}
        for entry in importlib.metadata.entry_points(group="densecl"):
            try:
                self.provide(entry.load(), entry.value)
            except Exception as error:  # one broken package must not take the others down
                self.broken[entry.name] = f"{entry.value} failed to load: {type(error).__name__}: {error}"
                warnings.warn(f"densecl plugin {entry.name!r}: {self.broken[entry.name]}", stacklevel=2)

    def provide(self, plugin: object, name: str) -> None:
        if inspect.isclass(plugin):
            plugin = _providing(plugin) if issubclass(plugin, Extension) else plugin()
        self.remove(name)  # a notebook cell that is run again replaces its plugin
        try:
            self.add(plugin, name)
            if not any(name in self.implementing(hook) for hook in self.hooks):
                raise PluginError(
                    f"Plugin {name!r} is no Regularizer, HeadKind or Capacity, and has no @densecl.hookimpl function."
                )
            self.classes = {role: self._collect(role) for role in ROLES}
        except DenseCLError:
            self.remove(name)
            if name in self._plugins:
                self.add(self._plugins[name], name)
            raise
        self._plugins[name] = plugin

    def _collect(self, role: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for plugin, provided in self.results_by_name(ROLES[role]).items():
            for each in provided:
                if not (inspect.isclass(each) and issubclass(each, Extension) and each.role == role):
                    raise PluginError(f"Plugin {plugin!r} provides {each!r}, which is no {role}.")
                if found.setdefault(each.name, each) is not each:
                    raise PluginError(
                        f"{found[each.name]} and {each} are both named {each.name!r}. Give one of them another `name`."
                    )
        return dict(sorted(found.items()))

    def find(self, role: str, name: str, others: Iterable[str] = ()) -> Any:
        """The class of that name. `others` are further names to suggest."""
        if isinstance(name, str) and name in self.classes[role]:
            return self.classes[role][name]
        if str(name) in self.broken:
            raise PluginError(f"Plugin {name!r}: {self.broken[name]}")
        raise unknown(role, name, [*others, *self.classes[role]])


def _providing(extension: type[Extension]) -> object:
    plugin = types.ModuleType(extension.name)
    setattr(plugin, ROLES[extension.role], hookimpl(lambda: [extension]))
    return plugin


@functools.cache
def registry() -> Registry:
    return Registry()


def inner_model(model: nn.Module) -> tuple[str, nn.Module]:
    """The model that a wrapper passes its calls to, and its path."""
    path = registry().call("densecl_inner_model", model=model) or ""
    return path, model.get_submodule(path)


def call_signature(model: nn.Module) -> inspect.Signature:
    return inspect.signature(inner_model(model)[1].forward)


def register[Plugin](plugin: Plugin) -> Plugin:
    """Add a plugin to this process, without installing a package. It works as a decorator.

    Args:
        plugin: A subclass of `Regularizer`, `HeadKind` or `Capacity`; or a module, class or object with
            `@densecl.hookimpl` functions.

    Returns:
        `plugin` itself.

    Raises:
        PluginError: If its name is taken, or a function does not fit its hook.

    Example:
        >>> @densecl.register
        ... class Uniform(densecl.WeightPenalty):
        ...     def measure(self, task):
        ...         return dict.fromkeys(task.parameters, 1)
        >>> "uniform" in densecl.regularizers()
        True
    """
    named: Any = plugin if hasattr(plugin, "__name__") else type(plugin)
    name = named.__name__ if inspect.ismodule(named) else f"{named.__module__}:{named.__qualname__}"
    registry().provide(plugin, name)
    return plugin


def installed(role: str) -> dict[str, Any]:
    """The classes that plugins provide, by name.

    Args:
        role: "regularizer", "head kind" or "capacity". Update transforms count as regularizers.
    """
    check_choice("role", role, ROLES)
    return dict(registry().classes[role])


def regularizers() -> list[str]:
    """List the regularizers.

    Returns:
        The names that `wrap` takes.

    Example:
        >>> "ewc" in densecl.regularizers()
        True
    """
    return list(plugins().regularizers)


class Inventory(NamedTuple):
    regularizers: dict[str, Any]
    adapters: list[str]
    broken: dict[str, str]


def plugins() -> Inventory:
    """List what is installed or registered.

    Returns:
        A named tuple. `regularizers` has the classes by name, `adapters` the names of plugins with other hooks, and
        `broken` the cause for each plugin that failed to load.

    Example:
        >>> densecl.plugins().broken
        {}
    """
    known = registry()
    adapters = {name for hook in known.hooks if hook not in ROLES.values() for name in known.implementing(hook)}
    chosen = {name: each for name, each in known.classes["regularizer"].items() if not each.automatic}
    return Inventory(chosen, sorted(adapters), dict(known.broken))
