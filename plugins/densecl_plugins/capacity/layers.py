"""The side branch's layers, in one to three dimensions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from densecl.extend import widened

CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORMS: dict[int, Any] = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
# With one image a batch, BatchNorm uses statistics over about so many images, and stores them over more.
BLENDED, REMEMBERED = 8, 32


def block(axes: int, inputs: int, outputs: int, kernel: int = 1) -> nn.Module:
    convolution = CONVOLUTIONS[axes](inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, NORMS[axes](outputs), nn.ReLU(inplace=True))


def scorer(axes: int, inputs: int, channels: int) -> nn.Module:
    """Its input is centred, or the mean that a ReLU leaves would take up most of every step."""
    return nn.Sequential(NORMS[axes](inputs, affine=False), CONVOLUTIONS[axes](inputs, channels, 1, bias=False))


def pooled(values: Tensor, axes: int) -> Any:
    """At half the size."""
    if axes == 3:  # whose average pooling refuses a side shorter than its kernel
        return F.max_pool3d(values, 2, ceil_mode=True)
    return (F.avg_pool1d if axes == 1 else F.avg_pool2d)(values, 3, 2, 1, count_include_pad=False)


def through(layers: Any, values: Tensor) -> Any:
    if not layers.training or len(values) > 1:
        return layers(values)
    if values[0, 0].numel() == 1:  # one image's 1×1 map has no statistics of its own
        try:
            return layers.eval()(values)
        finally:
            layers.train()
    for layer in layers:
        values = _renormalised(layer, values) if isinstance(layer, tuple(NORMS.values())) else layer(values)
    return values


def _renormalised(norm: Any, image: Tensor) -> Tensor:
    """Batch renormalisation (Ioffe). One image's own statistics would erase what tells it from other images."""
    values = widened(image)
    variance, mean = torch.var_mean(values[0].flatten(1), 1, correction=0)
    with torch.no_grad():
        count, gap = norm.num_batches_tracked.add_(1), mean - norm.running_mean

        def blended(images: int) -> tuple[Tensor, Tensor]:
            share = 1 / count.clamp_max(images)
            return norm.running_mean + share * gap, (1 - share) * (norm.running_var + share * gap**2) + share * variance

        (usual_mean, usual_variance), running = blended(BLENDED), blended(REMEMBERED)
        unit = (usual_variance + norm.eps).rsqrt()
        scale, shift = (variance + norm.eps).sqrt() * unit, (mean - usual_mean) * unit
        torch.foreach.copy_([norm.running_mean, norm.running_var], list(running))
    scale = scale * (variance + norm.eps).rsqrt()
    shift = shift - mean * scale
    if norm.affine:
        scale, shift = scale * norm.weight, shift * norm.weight + norm.bias
    return torch.addcmul(shift[:, None], values.flatten(2), scale[:, None]).view_as(image).to(image.dtype)
