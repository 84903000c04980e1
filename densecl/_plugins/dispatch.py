"""Calling hooks through pluggy, so that a failure names its plugin and its hook."""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import pluggy
import torch

from densecl._common.errors import DenseCLError, PluginError

hookspec = pluggy.HookspecMarker("densecl")
hookimpl = pluggy.HookimplMarker("densecl")
_answers: contextvars.ContextVar[list[tuple[str, Any]] | None] = contextvars.ContextVar("answers", default=None)


class Dispatcher:
    """A pluggy manager for the hooks in the class `specs`. With `by_name`, implementations need no marker."""

    def __init__(self, specs: type, *, by_name: bool = False) -> None:
        self._manager = pluggy.PluginManager("densecl")
        self._manager.add_hookspecs(specs)
        self.hooks = [name for name in vars(specs) if not name.startswith("_")]
        self._unmarked = self.hooks if by_name else []

    def add(self, plugin: object, name: str) -> None:
        """pluggy is given a stand-in, whose functions call the plugin's."""
        stand_in = types.ModuleType(name)
        for attribute in dir(plugin):
            options = self._manager.parse_hookimpl_opts(plugin, attribute)
            if options is not None or attribute in self._unmarked:
                function = _reporting(getattr(plugin, attribute), name, attribute)
                setattr(stand_in, attribute, hookimpl(function) if options is None else function)
        try:
            self._manager.register(stand_in, name)
            self._manager.check_pending()
        except pluggy.PluginValidationError as error:
            self.remove(name)
            raise PluginError(f"Plugin {name!r} does not fit densecl's hooks: {error}") from error

    def remove(self, name: str) -> None:
        self._manager.unregister(name=name)

    def implementing(self, hook: str) -> list[str]:
        """The plugins that have `hook`, in the order of their calls."""
        return [each.plugin_name for each in reversed(getattr(self._manager.hook, hook).get_hookimpls())]

    def call(self, hook: str, skipping: Iterable[str] = (), /, **arguments: Any) -> Any:
        """The results that are not None or, for a hook that stops at its first result, that one."""
        skipped = [self._manager.get_plugin(name) for name in skipping]
        return self._manager.subset_hook_caller(hook, skipped)(**arguments)

    def results_by_name(self, hook: str, skipping: Iterable[str] = (), /, **arguments: Any) -> dict[str, Any]:
        """As `call`. A result that a wrapper has added, and that takes no other's place, is named by its position."""
        answers: list[tuple[str, Any]] = []
        with _answers.set(answers):
            results = self.call(hook, skipping, **arguments) or []
        if len(results) == len(answers):
            return {name: result for (name, _), result in zip(answers, results, strict=True)}
        names = {id(result): name for name, result in answers}
        return {names.pop(id(result), f"{hook} {place}"): result for place, result in enumerate(results)}


@contextlib.contextmanager
def blaming(plugin: str, hook: str) -> Iterator[None]:
    """Turn an exception in the block into a `PluginError`."""
    try:
        with _answers.set(None):  # hooks that the plugin's own work calls are no part of this call
            yield
    except PluginError, torch.OutOfMemoryError:  # training frameworks catch the second by its type
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, DenseCLError) else f"{type(error).__name__}: {error}"
        raise PluginError(f"Plugin {plugin!r} failed in {hook}: {cause}") from error


def _reporting(function: Callable[..., Any], plugin: str, hook: str) -> Callable[..., Any]:
    def plain(*args: Any) -> Any:
        with blaming(plugin, hook):
            result = function(*args)
        if result is not None and (answers := _answers.get()) is not None:
            answers.append((plugin, result))
        return result

    def wrapper(*args: Any) -> Generator[Any, Any, Any]:
        answers = _answers.get()
        with blaming(plugin, hook), _answers.set(answers):
            return (yield from function(*args))

    marker = getattr(function, "densecl_impl", {})
    wraps = marker.get("wrapper") or marker.get("hookwrapper")
    return functools.wraps(function)(wrapper if wraps else plain)
