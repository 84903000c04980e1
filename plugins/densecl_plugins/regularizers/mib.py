"""Modeling the background (Cermelli, Mancini, Rota Bulò, Ricci and Caputo)."""

from torch import Tensor, nn

import densecl

from ..background import share_background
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
