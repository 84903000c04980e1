"""Modeling the background (Cermelli, Mancini, Rota Bulò, Ricci and Caputo)."""

import math

import torch
from torch import Tensor, nn

import densecl

from .distill import Distill


class MiB(Distill):
    """Distillation for heads that grow, where old classes are background in the new masks and new ones in the old.

    Its unbiased cross-entropy is what `cl.loss` gives any grown head with a background. Until a head grows, MiB is
    plain distillation.
    """

    def counted(self, forward: densecl.Forward, head: densecl.HeadInfo, scores: Tensor) -> Tensor | None:
        return None  # whatever the labels say

    def head_grown(self, head: densecl.HeadInfo, module: nn.Module, old_channels: int) -> None:
        share_background(head, module, old_channels)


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
