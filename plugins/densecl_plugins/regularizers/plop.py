"""Pseudo-labelling and local pooled distillation (Douillard, Chen, Dapogny and Cord)."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import densecl

from ..background import share_background
from .features import Features

SCALES = (1, 2, 4)
BINS = 100


class PLOP(Features):
    """Keeps the row and column means of inner maps and old logits, in 1, 4 and 16 regions, close to the teacher's.

    On a grown head, `cl.loss` also gives background pixels the teacher's class where its entropy is at most that
    class's median over the task so far. The others are left out, and each image weighs as much as the share kept.
    """

    def __init__(self, strength: float = 1.0, **options: Any) -> None:
        super().__init__(strength, **options)
        self.entropies: dict[str, Tensor] = {}  # for each head, a histogram for each old class

    def head_grown(self, head: densecl.HeadInfo, module: nn.Module, old_channels: int) -> None:
        share_background(head, module, old_channels)

    def task_end(self) -> None:
        self.entropies = {}

    def distances(self, forward: densecl.Forward) -> Iterator[Tensor]:
        yield from super().distances(forward)
        for head in forward.old_heads:
            ours, theirs = (each.scores[head.name][:, : head.grown_from] for each in (forward.student, forward.teacher))
            # Logits have a unit of their own, and an unsure teacher's are all near zero.
            yield self.distance(ours, theirs, least_size=0.0 if head.rules.continuous else 1.0)

    def embed(self, maps: Tensor) -> Tensor:
        if maps.ndim != 4:  # tokens and vectors have no rows and columns
            return super().embed(maps)
        rows, columns = (_bands(size, maps) for size in maps.shape[2:])
        with torch.autocast(maps.device.type, enabled=False):
            return torch.cat([(maps @ columns.T).flatten(1), (rows @ maps).flatten(1)], 1)

    def supervised_loss(self, forward: densecl.Forward, head: densecl.HeadInfo, target: Tensor) -> Tensor | None:
        if head.grown_from is None or head.background is None:
            return None
        logits = forward.logits(head.name)
        labels = densecl.class_labels(head, logits, target)
        teacher = forward.teacher.scores[head.name][:, : head.grown_from].to(logits.dtype)
        if teacher.shape[2:] != logits.shape[2:]:
            teacher = F.interpolate(
                teacher, logits.shape[2:], mode=("linear", "bilinear", "trilinear")[logits.ndim - 3]
            )
        guesses, background = teacher.max(1).indices, labels == head.background
        entropy = torch.special.entr(teacher.softmax(1)).sum(1) / math.log(head.grown_from)
        bins = (entropy * BINS).long().clamp(0, BINS - 1)
        sure = background & (bins <= self._medians(forward, head, guesses * BINS + bins, background)[guesses])
        labels = torch.where(sure, guesses, torch.where(background, -1, labels))
        plain = dataclasses.replace(head, grown_from=None, ignore_index=-1)
        losses = [densecl.supervised_loss(plain, *each) for each in zip(logits.split(1), labels.split(1), strict=True)]
        kept, asked = (each.reshape(len(each), -1).sum(1) for each in (sure, background))
        return (torch.stack(losses) * torch.where(asked > 0, kept / asked.clamp_min(1), 1)).mean()

    def _medians(self, forward: densecl.Forward, head: densecl.HeadInfo, cells: Tensor, counted: Tensor) -> Tensor:
        """The bin of each old class's median entropy, this batch included."""
        counts = cells.new_zeros((head.grown_from or 0) * BINS)  # bincount would make the host wait
        counts.scatter_add_(0, cells.flatten(), counted.flatten().long())
        counts = forward.over_ranks(counts).view(-1, BINS) + self.entropies.get(head.name, 0)
        if torch.is_grad_enabled():
            self.entropies = self.entropies | {head.name: counts}
        return (2 * counts.cumsum(1) < counts.sum(1, keepdim=True)).sum(1)


def _bands(size: int, like: Tensor) -> Tensor:
    """The matrix that averages a side over the whole of it, each half and each quarter."""
    identity = torch.eye(size, dtype=like.dtype, device=like.device)
    return torch.cat([F.adaptive_avg_pool1d(identity, scale) for scale in SCALES], 1).T
