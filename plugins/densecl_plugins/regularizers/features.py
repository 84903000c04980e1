"""Distillation of inner layers (as in Michieli and Zanuttigh's incremental segmentation)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import densecl


class Features(densecl.Regularizer):
    """Keeps inner maps close to the teacher's: the mean over maps and images of ‖student − teacher‖² / ‖teacher‖².

    Args:
        layers: Paths in the model. Left out, they are its largest parts outside the heads.
    """

    needs_teacher = needs_features = rests = True

    def __init__(self, strength: float = 1.0, layers: str | Sequence[str] = ()) -> None:
        super().__init__(strength)
        self.layers = (layers,) if isinstance(layers, str) else tuple(layers)
        self._named = bool(self.layers)

    def distances(self, forward: densecl.Forward) -> Iterator[Tensor]:
        for layer in self.layers:
            pairs = list(zip(forward.student.maps(layer), forward.teacher.maps(layer), strict=False))
            if self._named and not pairs:
                raise densecl.DenseCLError(f"Layer {layer!r} gave no feature map in the last forward pass.")
            yield from (self.distance(*pair) for pair in pairs)

    def distance(self, student: Tensor, teacher: Tensor, least_size: float = 0.0) -> Tensor:
        ours, theirs = (
            self.embed(each.to(torch.promote_types(each.dtype, torch.float32))) for each in (student, teacher)
        )
        size = theirs.square().mean(1).clamp_min(least_size)
        return ((ours - theirs).square().mean(1) / torch.where(size > 0, size, 1)).mean()

    def embed(self, maps: Tensor) -> Tensor:
        """One vector an image."""
        return maps.reshape(len(maps), -1)

    def penalty(self, forward: densecl.Forward) -> Tensor:
        distances = list(self.distances(forward))
        if not distances:
            raise densecl.DenseCLError("The model has no inner layer that gave a feature map. Name some in layers=.")
        return self.strength * torch.stack(distances).mean()
