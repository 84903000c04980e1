"""The terms of the loss for one forward pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ._errors import DenseCLError
from ._forward import Forward
from ._heads import HeadInfo
from ._losses import check_target, class_ids, own_loss, supervised_loss
from ._methods import Methods
from ._network import Network
from ._tensors import plain

Criterion = Callable[[Tensor, Tensor], Tensor]


def penalties(network: Network, methods: Methods, forward: Forward) -> dict[str, Tensor]:
    terms: dict[str, Tensor] = {}
    protects = any(head.consolidated for head in network.heads.values())
    for name, regularizer in methods.items():
        if protects or regularizer.task_free:
            terms |= methods.scalars("penalty", name, forward=forward)
    return terms


def supervised(
    methods: Methods, forward: Forward, head: HeadInfo, target: Tensor, criterion: Criterion | None = None
) -> Tensor:
    """The user's loss, a regularizer's, or the head's usual one. From here on, `forward` knows the target."""
    logits = forward.logits(head.name)
    given = target.to(logits.device)
    target = plain(given) if criterion is None or not head.exclusive else class_ids(logits, plain(given))
    if criterion is None:
        check_target(head, logits, target)
    forward.targets[head.name] = target
    offers = methods.scalars("supervised_loss", forward=forward, head=head, target=target)
    if criterion is not None:
        offers["criterion="] = own_loss(criterion, head, logits, plain(given))
    if len(offers) > 1:
        raise DenseCLError(f"{list(offers)} each replace the supervised loss. Keep one.")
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
