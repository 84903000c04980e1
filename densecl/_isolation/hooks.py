"""Forward hooks that never travel with a copy of the model."""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from densecl._compat import forward_hooks, remove_forward_hook


def eager[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep `torch.compile` out of `function`, without importing the compiler, which is slow."""
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:  # until then, nothing can be compiling
            disabled = torch.compiler.disable(function)
        return (disabled or function)(*args, **kwargs)

    return call  # type: ignore[return-value]


class Hook:
    """Base of densecl's hooks. Pickling or deep-copying one gives this class, which does nothing."""

    def __call__(self, *arguments: Any) -> None:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class MethodHook(Hook):
    """Calls a method without keeping its object alive."""

    def __init__(self, method: Callable[..., Any], *leading: Any) -> None:
        self._method = weakref.WeakMethod(method)
        self._leading = leading

    @eager
    def __call__(self, *arguments: Any) -> Any:
        method = self._method()
        return method and method(*self._leading, *arguments)


class EvalMode(Hook):
    """Runs a layer in eval mode, and leaves its train flag as the user set it."""

    training = False

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:  # type: ignore[override]
        if output:
            module.training = self.training
        else:
            self.training, module.training = module.training, False


class Tap(Hook):
    """Notes a module's output or, before it, its first argument. `torch.compile` keeps this within its graph."""

    def __init__(self, notes: dict[str, Any], key: str) -> None:
        self._notes, self._key = notes, key

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:  # type: ignore[override]
        self._notes[self._key] = (output or args)[0]


class KeepsStatistics(Hook):
    """Takes the place of a layer's `reset_running_stats`, which `swa_utils.update_bn` calls. A copy resets again."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        layer: Any = self._layer()
        return functools.partial, (type(layer).reset_running_stats, layer)


class Handles:
    """A set of installed hooks, removed together or when their owner goes."""

    def __init__(self) -> None:
        self._handles: list[tuple[nn.Module, RemovableHandle]] = []
        weakref.finalize(self, _remove, self._handles)

    def before(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._keep(module, module.register_forward_pre_hook(hook, **options))

    def after(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._keep(module, module.register_forward_hook(hook, **options))

    def keep_in_eval_mode(self, layer: nn.Module) -> None:
        """Run `layer` in eval mode, and keep any statistics that it has."""
        self.before(layer, hook := EvalMode())
        self.after(layer, hook, always_call=True)
        if hasattr(layer, "reset_running_stats"):
            vars(layer)["reset_running_stats"] = KeepsStatistics(layer)

    def _keep(self, module: nn.Module, handle: RemovableHandle) -> None:
        # torch.compile would go on using a graph from before the module had hooks. It does check for this attribute.
        vars(module).setdefault("forward", module.forward)
        self._handles.append((module, handle))

    def clear(self) -> None:
        _remove(self._handles)


def _remove(handles: list[tuple[nn.Module, RemovableHandle]]) -> None:
    while handles:
        module, handle = handles.pop()
        if handle.id in forward_hooks(module):
            handle.remove()
            _unmark(module)


def _unmark(module: nn.Module) -> None:
    """Take back the attributes that went with hooks that are gone."""
    hooks, attributes = forward_hooks(module).values(), vars(module)
    if not any(isinstance(hook, Hook) for hook in hooks) and has_own_forward(module):
        attributes.pop("forward", None)
    if not any(isinstance(hook, EvalMode) for hook in hooks):
        attributes.pop("reset_running_stats", None)


def has_own_forward(module: nn.Module) -> bool:
    """Whether `module.forward` is its class's."""
    forward = vars(module).get("forward")
    return forward is None or forward == types.MethodType(type(module).forward, module)


def strip_hooks(root: nn.Module) -> None:
    """Remove densecl's hooks, live or dead, and leave the user's."""
    for module in root.modules():
        for handle, hook in forward_hooks(module).items():
            if isinstance(hook, Hook):
                remove_forward_hook(module, handle)
        _unmark(module)
