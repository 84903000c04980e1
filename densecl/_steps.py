"""Hearing of every optimizer step in the process, through torch's global hooks."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ._hooks import eager


class Observer:
    """`owned` holds the ids of the optimizer's parameters."""

    last = False

    def before_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        """The gradients are complete."""

    def after_step(self, optimizer: Optimizer, owned: set[int]) -> None:
        """The weights have changed."""


_observers: weakref.WeakKeyDictionary[Observer, None] = weakref.WeakKeyDictionary()


def observe(observer: Observer) -> None:
    """Tell `observer` of each step for as long as it lives."""
    _install()
    _observers[observer] = None


def alive[Key](table: weakref.WeakKeyDictionary[Key, Any]) -> list[Key]:
    """Its keys, even while another thread adds to it."""
    return [key for reference in table.keyrefs() if (key := reference()) is not None]


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _notify(event: str, optimizer: Optimizer) -> None:
    owned = parameter_ids(optimizer)
    for observer in sorted(alive(_observers), key=lambda each: each.last):
        getattr(observer, event)(optimizer, owned)


@eager
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _notify("before_step", optimizer)

    def then_notify() -> Any:  # the gradients only exist once the closure has run
        loss = closure()
        _notify("before_step", optimizer)
        return loss

    return ((args[0], then_notify, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_notify})


@eager
def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _notify("after_step", optimizer)
