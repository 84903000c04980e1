"""The terms of the loss for one forward pass."""

import functools

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.tensors import plain
from densecl._heads.info import HeadInfo, is_exact
from densecl._heads.losses import Criterion, class_ids, supervised_loss
from densecl._learner.regularizers import Regularizers
from densecl._learner.step.late_checks import late_checks
from densecl.extend.forward import Forward


def penalty_terms(network: Network, regularizers: Regularizers, forward: Forward) -> dict[str, Tensor]:
    """A regularizer that has nothing to do in this step is not called, and its term is zero."""
    protects = any(head.consolidated for head in network.heads.values())
    early = [name for name, each in regularizers.items() if not (protects or each.task_free)]
    exact = is_exact(network.heads.values())
    still = not exact and late_checks(network).is_still(network)
    idle = [name for name, each in regularizers.items() if exact or not each.strength or (still and each.rests)]
    zeros = [name for name in regularizers.implementing("penalty") if name in idle and name not in early]
    terms = regularizers.scalars("penalty", early + idle, forward=forward)
    return dict.fromkeys(zeros, torch.zeros((), device=network.device)) | terms


def supervised_term(
    regularizers: Regularizers, forward: Forward, head: HeadInfo, target: Tensor, criterion: Criterion | None = None
) -> Tensor:
    """The user's loss, a regularizer's, or the head's usual one. From here on, `forward` knows the target."""
    logits = forward.logits(head.name)
    given = target.to(logits.device)
    target = plain(given) if criterion is None or not head.exclusive else class_ids(logits, plain(given))
    wrong = None if criterion else late_checks(forward.network).wrong_target(head, logits, target)
    if wrong is not None:  # until it is reported, a wrong batch teaches nothing
        target = target.masked_fill(wrong, 0)
    forward.targets[head.name] = target
    offers = regularizers.scalars("supervised_loss", forward=forward, head=head, target=target)
    if criterion is not None:
        offers["criterion="] = supervised_loss(head, logits, plain(given), criterion)
    if len(offers) > 1:
        raise DenseCLError(f"{list(offers)} each replace the supervised loss. Keep one.")
    loss = next(iter(offers.values())) if offers else supervised_loss(head, logits, target)
    return loss if wrong is None else loss * ~wrong


def total_penalty(network: Network, terms: dict[str, Tensor]) -> Tensor:
    value = functools.reduce(Tensor.add, terms.values()) if terms else torch.zeros((), device=network.device)
    if not value.requires_grad:  # so that backward() works before the first task, and when every weight is frozen
        value = value.detach().requires_grad_(torch.is_grad_enabled())
    captured = network.hooks.last.get(True)
    if captured and captured.parallel and not captured.parallel.is_spent and torch.is_grad_enabled():
        value = captured.parallel.tied(value)
        captured.parallel.announce(value)
    return value
