"""Forward hooks that never travel with a copy of the model, and copies without them."""

import copy
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ._compat import forward_hooks, remove_forward_hook, without_fsdp
from ._shards import is_sharded, whole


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


def recompile() -> None:
    """Make `torch.compile` trace again, and mind hooks from now on.

    By default it does not, and would run a hooked model on the graph of an earlier state or of a plain copy.
    """
    from torch._dynamo import config, convert_frame  # imported late, as it is slow; any hook or optimizer would too

    config.skip_nnmodule_hook_guards = False
    if convert_frame.input_codes.seen:  # resetting is slow, even when nothing was compiled
        torch.compiler.reset()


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


class Handles:
    """A set of installed hooks, removed together or when their owner goes."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def before(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._handles.append(module.register_forward_pre_hook(hook, **options))

    def after(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._handles.append(module.register_forward_hook(hook, **options))

    def clear(self) -> None:
        _remove(self._handles)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def strip_hooks(root: nn.Module) -> None:
    """Remove densecl's hooks, live or dead, and leave the user's."""
    for module in root.modules():
        for handle, hook in forward_hooks(module).items():
            if isinstance(hook, Hook):
                remove_forward_hook(module, handle)


def plain_copy[Module: nn.Module](root: Module, tensors: Callable[[Tensor], Tensor] | None = None) -> Module:
    """A deep copy without densecl's hooks or FSDP. `tensors` makes its parameters and buffers, if given."""
    memo: dict[int, Any] = {
        id(value): value.detach()  # deepcopy refuses the activations that some modules keep
        for module in root.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    for tensor in itertools.chain(root.parameters(), root.buffers()):
        if tensors:
            memo[id(tensor)] = tensors(tensor)
        elif is_sharded(tensor):
            memo[id(tensor)] = nn.Parameter(whole(tensor).clone(), tensor.requires_grad)
    with without_fsdp(root):
        duplicate = copy.deepcopy(root, memo)
    strip_hooks(duplicate)
    return duplicate


def skeleton[Module: nn.Module](root: Module) -> Module:
    """A copy of the modules alone, which shares every parameter and buffer with `root`."""
    return plain_copy(root, lambda tensor: tensor)
