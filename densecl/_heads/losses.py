"""Bringing a target in line with a head's prediction, and the supervised loss of the two."""

from collections.abc import Callable

import torch
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.inputs import resized
from densecl._common.tensors import plain, widened
from densecl._heads.info import HeadInfo
from densecl._plugins.registry import registry

Criterion = Callable[[Tensor, Tensor], Tensor]


def supervised_loss(head: HeadInfo, logits: Tensor, target: Tensor, criterion: Criterion | None = None) -> Tensor:
    """A head's supervised loss, as `cl.loss` takes it.

    Args:
        head: One of `cl.heads`.
        logits: Its (N, C, ...) prediction, before any softmax or sigmoid. It is resized to the target.
        target: Class ids or values, with or without a single channel.
        criterion: Your own `f(logits, target)`, in place of the kind's loss.

    Returns:
        The mean over valid targets, which is 0 if there are none.

    Raises:
        DenseCLError: If the target's shape does not fit, or `criterion` returns no scalar.

    Example:
        >>> loss = densecl.supervised_loss(densecl.wrap(model).heads["main"], model(images), masks)
    """
    given = target if criterion else shaped_target(head, logits, target)
    axes = logits.ndim - 2
    logits = resized(widened(logits), tuple(given.shape[-axes:])) if 0 < axes < given.ndim else widened(logits)
    loss = registry().call("densecl_head_loss", head=head, logits=logits, target=given, criterion=criterion)
    if loss is None:
        loss = criterion(logits, given) if criterion else head.rules.loss(*aligned(head, logits, given))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise DenseCLError(f"The loss or criterion of head {head.name!r} must return a scalar tensor, not {found}.")
    return plain(loss).reshape(())


def aligned(head: HeadInfo, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The prediction, the target and the mask of valid targets, as a `HeadKind` takes them."""
    target, logits = shaped_target(head, logits, target), widened(logits)
    valid = head.rules.valid(head, target, logits.shape[1])
    # An invalid value is replaced first: masking a NaN afterwards would still poison the gradient.
    values = torch.where(valid, target.long() if head.exclusive else target.to(logits.dtype), 0)
    return resized(logits, tuple(target.shape[1 if head.exclusive else 2 :])), values, valid


def class_ids(logits: Tensor, target: Tensor) -> Tensor:
    """A target as class ids (N, ...), also from one-hot masks."""
    if target.ndim < logits.ndim:
        return target.long()
    return target[:, 0].long() if target.shape[1] == 1 else widened(target).argmax(1)


def class_labels(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    """The class id under each pixel of `logits`, or −1 where the target is not valid."""
    target = shaped_target(head, logits, target)
    labels = torch.where(head.rules.valid(head, target, logits.shape[1]), target.long(), -1)
    return resized(labels[:, None], tuple(logits.shape[2:]))[:, 0]


def checked_target(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    """The target as class ids (N, ...) or values (N, C, ...). Of `logits`, only the shape is read.

    Raises:
        DenseCLError: If it has another shape, or holds labels that the head cannot predict.
    """
    target = shaped_target(head, logits, target)
    head.rules.check(head, target, logits.shape[1])
    return target


def shaped_target(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    """Class ids as (N, ...), other targets as (N, C, ...), with or without the single channel they came with."""
    given = tuple(target.shape)
    if head.exclusive:
        if target.ndim == logits.ndim and target.shape[1] == 1:
            target = target.squeeze(1)
        fits = target.ndim == logits.ndim - 1 and len(target) == len(logits)
    else:
        if target.ndim == logits.ndim - 1 and target.ndim:
            target = target.unsqueeze(1)
        fits = target.ndim == logits.ndim and target.shape[:2] == logits.shape[:2]
    if not fits:
        wanted = "one class id a pixel" if head.exclusive else "one value a channel and pixel"
        raise DenseCLError(
            f"Head {head.name!r} ({head.kind}) predicts {tuple(logits.shape)} and needs {wanted}, "
            f"but the target has shape {given}."
        )
    return target
