"""The terms of the loss for one forward pass."""

import functools

import torch
from torch import Tensor

from ._errors import DenseCLError
from ._forward import Forward
from ._heads import HeadInfo
from ._losses import check_target, supervised_loss
from ._methods import Methods
from ._network import Network


def penalties(network: Network, methods: Methods, forward: Forward) -> dict[str, Tensor]:
    terms: dict[str, Tensor] = {}
    protects = any(head.consolidated for head in network.heads.values())
    for name, regularizer in methods.items():
        if protects or regularizer.task_free:
            terms |= methods.scalars("penalty", name, forward=forward)
    return terms


def supervised(methods: Methods, forward: Forward, head: HeadInfo, target: Tensor) -> Tensor:
    """The head's usual loss, or the one that a regularizer offers. From here on, `forward` knows the target."""
    if not isinstance(target, Tensor):
        raise DenseCLError(f"The target must be a tensor, not {type(target).__name__}.")
    logits = forward.logits(head.name)
    target = target.to(logits.device)
    check_target(head, logits, target)
    forward.targets[head.name] = target
    offers = methods.scalars("supervised_loss", forward=forward, head=head, target=target)
    if len(offers) > 1:
        raise DenseCLError(f"The regularizers {list(offers)} each replace the supervised loss. Keep one.")
    return next(iter(offers.values())) if offers else supervised_loss(head, logits, target)


def total(network: Network, terms: dict[str, Tensor]) -> Tensor:
    value = functools.reduce(Tensor.add, terms.values()) if terms else torch.zeros((), device=network.device)
    if not value.requires_grad:  # so that backward() works before the first task, and when every weight is frozen
        value = value.detach().requires_grad_(torch.is_grad_enabled())
    record = network.recorder.last.get(True)
    if record and record.parallel and torch.is_grad_enabled():
        value = record.parallel.tied(value)
        record.parallel.announce(value)
    return value
