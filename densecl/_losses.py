"""The supervised loss of each kind of head."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ._errors import DenseCLError
from ._heads import HOLES, VOID, HeadInfo
from ._inputs import resized
from ._tensors import plain, widened

HOLE_SHARE = 1e-3  # fewer zeros than this may be chance
UNSEEN = 30.0  # how far below the background a logit counts for nothing


def supervised_loss(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    """The mean over valid pixels of cross-entropy, binary cross-entropy or absolute error; 0 if none is valid."""
    target = shaped_target(head, logits, target)
    valid = valid_targets(head, logits, target)
    logits = resized(widened(logits), tuple(target.shape[1 if head.exclusive else 2 :]))
    if head.exclusive:
        labels = torch.where(valid, target.long(), -100)
        total = F.nll_loss(_log_probabilities(head, logits), labels, reduction="sum")
    else:
        # An invalid value is replaced first: masking a NaN afterwards would still poison the gradient.
        values = torch.where(valid, target.to(logits.dtype), 0)
        measure = F.l1_loss if head.kind == "regression" else F.binary_cross_entropy_with_logits
        total = torch.where(valid, measure(logits, values, reduction="none"), 0).sum()
    return total / valid.sum().clamp_min(1)


def own_loss(criterion: Callable[[Tensor, Tensor], Tensor], head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    """The user's loss. Where a grown head's masks say background, it sees the old classes' probability as that."""
    axes = logits.ndim - 2
    logits = resized(widened(logits), tuple(target.shape[-axes:])) if 0 < axes < target.ndim else widened(logits)
    if head.background is not None and head.grown_from is not None:
        old, labels = logits[:, : head.grown_from], class_ids(logits, target)[:, None]
        any_old = old.logsumexp(1)
        merged = (any_old.detach() - UNSEEN)[:, None].expand_as(old).select_scatter(any_old, 1, head.background)
        labelled = (labels >= 0) & (labels < head.grown_from) & (labels != head.background)
        logits = torch.cat([torch.where(labelled, old, merged), logits[:, head.grown_from :]], 1)
    loss = criterion(logits, target)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise DenseCLError(f"criterion must return a scalar tensor, not {found}.")
    return plain(loss).reshape(())


def class_ids(logits: Tensor, target: Tensor) -> Tensor:
    """As (N, ...), also from one-hot masks."""
    if target.ndim < logits.ndim:
        return target.long()
    return target[:, 0].long() if target.shape[1] == 1 else widened(target).argmax(1)


def old_scores(head: HeadInfo, scores: Tensor, channels: int | None) -> Tensor:
    """A grown head's scores for its first `channels`. Where there is a background, the later classes count as that."""
    if channels is None or channels == scores.shape[1]:
        return scores
    old, new = scores[:, :channels], scores[:, channels:]
    if head.background is None:
        return old
    either = torch.logaddexp(widened(old[:, head.background]), widened(new).logsumexp(1))
    return old.to(either.dtype).select_scatter(either, 1, head.background)


def class_labels(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    """The class id under each pixel of `logits`, or −1 where the target is not valid."""
    target = shaped_target(head, logits, target)
    labels = torch.where(valid_targets(head, logits, target), target.long(), -1)
    return resized(labels[:, None], tuple(logits.shape[2:]))[:, 0]


def check_target(head: HeadInfo, logits: Tensor, target: Tensor) -> None:
    """Raise for labels that the head cannot predict."""
    if head.kind == "regression":
        _check_holes(head, logits, target)
        return
    target = shaped_target(head, logits, target)
    highest = logits.shape[1] - 1 if head.exclusive else 1
    values = target if target.is_floating_point() else target.long()
    wrong = (values < 0) | (values > highest)
    if head.exclusive and target.is_floating_point():
        wrong |= target != target.round()
    wrong &= valid_targets(head, logits, target)
    if wrong.any():
        raise DenseCLError(
            f"The target of head {head.name!r} holds {values[wrong].unique()[:10].tolist()}, but the head takes "
            f"{'class ids' if head.exclusive else 'values'} from 0 to {highest} and ignores "
            f"{head.ignore_index}. Map the labels, or set ignore_index."
        )
    if highest == 1 and head.ignore_index == VOID and _is_0_255_mask(values):
        # Not an error: a batch with void pixels and no positive one looks the same.
        warnings.warn(
            f"A target of the binary head {head.name!r} holds only 0 and 255, and 255 is ignored. "
            "If 255 means positive, divide the masks by 255.",
            stacklevel=2,
        )


def _check_holes(head: HeadInfo, logits: Tensor, target: Tensor) -> None:
    """Among positive values, zeros are holes in a depth map but real in a height map. Only the user knows which."""
    if head.ignore_index != VOID or head.holes or logits.shape[1] != 1:
        return
    values = widened(target)
    zeros = ((values == 0).sum() > HOLE_SHARE * values.numel()) & (values > 0).any() & ~(values < 0).any()
    if zeros | (values == HOLES[1]).any():
        raise DenseCLError(
            f"The target of head {head.name!r} holds {HOLES[not zeros]}, which marks holes in depth maps. If it does "
            "here, pass ignore_index=0 to densecl.Head or add_head. If it is a real value, pass ignore_index=None."
        )


def _is_0_255_mask(values: Tensor) -> bool:
    zero, void = values == 0, values == VOID
    return bool(zero.any() & void.any() & (zero | void).all())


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


def valid_targets(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    valid = target.isfinite()
    for hole in head.holes:
        valid &= widened(target) != hole
    void_is_real = head.kind == "regression" or (head.exclusive and logits.shape[1] > VOID)
    if head.ignore_index is None or (head.ignore_index == VOID and void_is_real):
        return valid
    return valid & ((target if target.is_floating_point() else target.long()) != head.ignore_index)


def _log_probabilities(head: HeadInfo, logits: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(1)
    if head.background is None or head.grown_from is None:
        return log_probabilities
    # In the new masks, "background" means any class that the head knew before it grew.
    any_old = log_probabilities[:, : head.grown_from].logsumexp(1)
    return log_probabilities.select_scatter(any_old, 1, head.background)
