"""Background shift, after Cermelli et al., *Modeling the Background*.

Once a head has grown, the new masks may call old classes background, and the teacher calls the new classes that.
"""

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import densecl
from densecl.extend import Criterion, class_ids, row_axis, widened

UNSEEN = 30.0  # how far below the background a logit counts for nothing
FAINT = math.log(100)  # how far a query's new classes start below its "no object"


@densecl.hookimpl(trylast=True)
def densecl_head_loss(
    head: densecl.HeadInfo, logits: Tensor, target: Tensor, criterion: Criterion | None
) -> Tensor | None:
    """In the new masks, "background" means any class that the head knew before it grew."""
    if head.background is None or head.grown_from is None:
        return None
    if criterion is None and head.kind in ("segmentation", "classification"):  # the same in fewer passes
        labels, logarithms = densecl.class_labels(head, logits, target), logits.log_softmax(1)
        merged = logarithms.select_scatter(logarithms[:, : head.grown_from].logsumexp(1), 1, head.background)
        return F.nll_loss(merged, labels, ignore_index=-1, reduction="sum") / (labels >= 0).sum().clamp_min(1)
    old, labels = logits[:, : head.grown_from], class_ids(logits, target)[:, None]
    any_old = old.logsumexp(1)
    merged = (any_old.detach() - UNSEEN)[:, None].expand_as(old).select_scatter(any_old, 1, head.background)
    labelled = (labels >= 0) & (labels < head.grown_from) & (labels != head.background)
    logits = torch.cat([torch.where(labelled, old, merged), logits[:, head.grown_from :]], 1)
    return densecl.supervised_loss(dataclasses.replace(head, grown_from=None), logits, target, criterion)


def old_scores(head: densecl.HeadInfo, scores: Tensor, channels: int | None) -> Tensor:
    """A grown head's scores for its first `channels`. Where there is a background, the later classes count as that."""
    if channels is None or channels == scores.shape[1]:
        return scores
    old, new = scores[:, :channels], scores[:, channels:]
    if head.background is None:
        return old
    either = torch.logaddexp(widened(old[:, head.background]), widened(new).logsumexp(1))
    return old.to(either.dtype).select_scatter(either, 1, head.background)


@densecl.hookimpl(tryfirst=True)
def densecl_start_classes(
    head: densecl.HeadInfo, module: nn.Module, layout: densecl.HeadLayout, old_channels: int
) -> None:
    """A query's "no object", which is the row after its classes, is a background too."""
    if layout.trailing or head.background is not None:
        _start_as(module, layout, None if layout.trailing else head.background, old_channels, head.channels or 0)


@torch.no_grad()
def _start_as(module: nn.Module, layout: densecl.HeadLayout, source: int | None, before: int, after: int) -> None:
    """Make each new class a fainter copy of class `source` or, with None, of the row that follows the classes."""
    rows = layout.class_rows(after)
    new = rows[before:].flatten()
    old = (torch.tensor([-1], device="cpu") if source is None else rows[source]).repeat(after - before)
    for path in layout.layers + layout.mixers:
        layer: Any = module.get_submodule(path)
        weight = layer.weight.movedim(row_axis(layer), 0)
        weight[new] = weight[old]
        if layer.bias is not None:
            layer.bias[new] = layer.bias[old]
        if path in layout.mixers:  # what the background takes from itself, each new class takes from itself
            weight[new, new] = weight[old, old]
            weight[new, old] = 0
    for name in layout.channelwise:
        path, _, key = name.rpartition(".")
        values = getattr(module.get_submodule(path), key).view(-1)
        values[new] = values[old]
    biases = (module.get_submodule(path).bias for path in layout.mixers + layout.layers)
    if (bias := next((each for each in biases if isinstance(each, Tensor)), None)) is not None:
        bias[new] -= math.log(after - before + 1) + (FAINT if source is None else 0)


@torch.no_grad()
def share_background(head: densecl.HeadInfo, module: nn.Module, old_channels: int) -> None:
    """Split the background's probability evenly between it and the new classes, which start as copies of it."""
    if head.background is None:
        needs = "Declare it: densecl.Head(..., background=0)" if head.exclusive else f"A {head.kind} head has none"
        raise densecl.DenseCLError(f"To grow, head {head.name!r} needs a background class. {needs}; or use 'distill'.")
    biases = (module.get_submodule(path).bias for path in head.layout.mixers + head.layout.layers)
    bias = next((each for each in biases if isinstance(each, Tensor)), None)
    if bias is None or head.layout.trailing:
        raise densecl.DenseCLError(f"Head {head.name!r} needs a bias for each pixel's scores. Use 'distill' instead.")
    rows = head.layout.class_rows(head.channels or 0)
    bias[rows[head.background]] -= math.log(len(rows) - old_channels + 1)
    bias[rows[old_channels:]] = bias[rows[head.background]]
