"""Scoring each head on its own data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import metrics
from ._batches import Batches, Unpack, required
from ._errors import DenseCLError, NotFinite
from ._heads import HeadInfo
from ._inputs import resized
from ._isolation import evaluating
from ._learner import Learner
from ._losses import check_target, shaped_target, valid_targets
from ._ranks import gathered
from ._tensors import widened


def evaluate(
    cl: Learner, loaders: Mapping[str, Iterable[Any]], *, unpack: Unpack | None = None
) -> dict[str, dict[str, Any]]:
    """Each named head's scores over the whole of its loader, in eval mode and without side effects.

    Classes get "mIoU" and "mDice" (background included), "accuracy", and the lists "IoU" and "Dice", all from 0 to 1.
    Regression gets "absolute error" and, over positive targets, "relative error", "RMSE" and "δ<1.25".
    """
    if not isinstance(cl, Learner) or not isinstance(loaders, Mapping):
        raise DenseCLError('Call evaluate(cl, {"head name": loader, ...}) with the learner that wrap gave.')
    network, scores = cl._network, {}
    network.follow_model()
    for name in [network.head(each).name for each in loaders]:
        batches = Batches(loaders[name], network.model, unpack, name)
        if not network.surveyed:
            network.survey(batches.first()[0])
        sums: Any = 0
        with evaluating(network.root), torch.no_grad():
            for inputs, target in batches.read():
                kind, head = network.head(name).kind, network.see_target(name, target := required(target, name))
                part = _sums(head, network.run(inputs, [name]).logits(name), target)
                sums = sums + part if head.kind == kind else part
        scores[name] = _scores(head, sum(gathered(sums)) if batches.is_one_ranks_share() else sums)
    return scores


def _sums(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    if (logits.isnan() | logits.isposinf() if head.kind != "regression" else ~logits.isfinite()).any():
        raise NotFinite(f"Head {head.name!r} predicts NaN or infinite values. Look at the weights and the images.")
    check_target(head, logits, target)
    target = shaped_target(head, logits, target)
    valid = valid_targets(head, logits, target)
    logits = resized(widened(logits), tuple(target.shape[1 if head.exclusive else 2 :]))
    if head.exclusive:
        labels = torch.where(valid, target.long(), -1)
        return metrics.confusion_matrix(logits.max(1).indices, labels, logits.shape[1]).cpu()
    if head.kind == "multilabel":
        labels = torch.where(valid, target > 0.5, -1)
        channels = zip((logits > 0).unbind(1), labels.unbind(1), strict=True)
        return torch.stack([metrics.confusion_matrix(*each, 2) for each in channels]).cpu()
    found, wanted = logits[valid].cpu().double(), target[valid].cpu().double()
    absolute = torch.tensor([len(found), (found - wanted).abs().sum()], dtype=torch.float64)
    return torch.cat([absolute, metrics.depth_sums(found, wanted)])


def _scores(head: HeadInfo, sums: Any) -> dict[str, Any]:
    if not sums.any():
        raise DenseCLError(f"No target of head {head.name!r} is valid, so there is nothing to score.")
    if head.kind == "regression":
        return {"absolute error": float(sums[1] / sums[0])} | metrics.depth_errors(sums[2:])
    found: dict[str, Any] = {"accuracy": metrics.accuracy(sums if head.exclusive else sums.sum(0))}
    for name, measure in {"Dice": metrics.class_dice, "IoU": metrics.class_iou}.items():
        by_class = measure(sums) if head.exclusive else torch.stack([measure(each)[1] for each in sums])
        found = {f"m{name}": float(by_class.nanmean())} | found | {name: by_class.tolist()}
    return found
