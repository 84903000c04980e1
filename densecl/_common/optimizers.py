"""Facts about an optimizer."""

import weakref
from typing import Any

from torch.optim import Optimizer

ADAPTIVE = ("adam", "adagrad", "adadelta", "adafactor", "rmsprop", "rprop", "lbfgs", "muon", "lion", "lamb", "shampoo")


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether it is known to take steps that do not grow with the gradient. Any other is taken for a kind of SGD."""
    inner = getattr(optimizer, "optim", None) or getattr(optimizer, "base_optimizer", None)  # ZeRO's and SAM's
    kinds = type(inner if isinstance(inner, Optimizer) else optimizer).__mro__
    return any(name in kind.__name__.lower() for kind in kinds for name in ADAPTIVE)


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def alive[Key](table: weakref.WeakKeyDictionary[Key, Any]) -> list[Key]:
    """The keys of a weak table, even while another thread adds to it."""
    return [key for reference in table.keyrefs() if (key := reference()) is not None]
