"""Hearing of the steps of a learner's optimizers.

An optimizer is the user's, and need not be attached, so only torch's global hooks can tell of its steps. For one that
updates no learner, they cost a look-up.
"""

import functools
import weakref
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from densecl._common.optimizers import alive
from densecl._isolation.hooks import eager


class Observer(Protocol):
    def concerns(self, optimizer: Optimizer) -> bool:
        """Whether to be told of this optimizer's step."""

    def before_step(self, optimizer: Optimizer) -> None:
        """The gradients are complete."""

    def after_step(self, optimizer: Optimizer) -> None:
        """The weights have changed."""


_observers: weakref.WeakKeyDictionary[Observer, None] = weakref.WeakKeyDictionary()


def observe(observer: Observer) -> None:
    """Tell `observer` of steps for as long as it lives."""
    _install()
    _observers[observer] = None


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


@eager
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    observers = [each for each in alive(_observers) if each.concerns(optimizer)]
    if not observers:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def then_notify() -> Any:  # the gradients only exist once any closure has run
        loss = closure() if callable(closure) else None
        for observer in observers:
            observer.before_step(optimizer)
        return loss

    if not callable(closure):
        return then_notify()
    return ((args[0], then_notify, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_notify})


@eager
def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for observer in alive(_observers):
        if observer.concerns(optimizer):
            observer.after_step(optimizer)
