"""Modeling the background (Cermelli, Mancini, Rota Bulò, Ricci and Caputo)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import densecl

from .distill import Distill


class MiB(Distill):
    """Distillation for heads that grow, where old classes are background in the new masks and new ones in the old.

    Its unbiased cross-entropy is what `cl.loss` gives any grown head with a background. Until a head grows, MiB is
    plain distillation.
    """

    def counted(self, forward: densecl.Forward, head: densecl.HeadInfo) -> Tensor | None:
        return None  # whatever the labels say

    def head_grown(self, head: densecl.HeadInfo, module: nn.Module, old_channels: int) -> None:
        share_background(head, module, old_channels)


@torch.no_grad()
def share_background(head: densecl.HeadInfo, module: nn.Module, old_channels: int) -> None:
    """Split the background's probability evenly between it and the new classes, which start as copies of it."""
    if head.background is None:
        needs = "Declare it: densecl.Head(..., background=0)" if head.exclusive else f"A {head.kind} head has none"
        raise densecl.DenseCLError(f"To grow, head {head.name!r} needs a background class. {needs}; or use 'distill'.")
    bias: Any = module.get_submodule(head.layout.layers[0]).bias
    if bias is None:
        raise densecl.DenseCLError(f"The score layer of head {head.name!r} needs a bias. Use 'distill' instead.")
    bias[head.background] -= math.log(len(bias) - old_channels + 1)
    bias[old_channels:] = bias[head.background].clone()
