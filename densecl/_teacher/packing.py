"""Keeping a frozen network's convolution weights in the CPU library's own format, which saves arranging them."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from densecl._compat import convolution_forward, forward_hooks, own_parameters, pack_weight, packed_convolution
from densecl._isolation.hooks import Hook, has_own_forward


def pack_convolutions(root: nn.Module, untouched: Iterable[nn.Module]) -> None:
    """Replace the `forward` of each plain convolution outside `untouched`. No tensor is changed."""
    spared = {part for module in untouched for part in module.modules()}
    for module in root.modules():
        if module not in spared and _can_pack(module):
            # A shallow copy, because a reference cycle would keep the weights until the next garbage collection.
            original = copy.copy(module)
            vars(original).pop("forward", None)
            module.forward = _Packed(original)


def _can_pack(module: Any) -> bool:
    return (
        convolution_forward(type(module)) == convolution_forward(nn.Conv2d)
        and has_own_forward(module)
        and all(isinstance(hook, Hook) for hook in forward_hooks(module).values())
        and "weight" in own_parameters(module)
        and module.weight.dtype == torch.float32
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


class _Packed:
    """A convolution whose weights oneDNN rearranges once, not at every call.

    The arrangement suits one input shape and is slow for others. So an odd shape, such as a last small batch,
    takes the ordinary way, and the weights are only packed again for a shape that keeps coming.
    """

    def __init__(self, convolution: Any) -> None:
        self._convolution = convolution
        self._settings = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        self._shape: torch.Size | None = None
        self._recent: collections.deque[torch.Size] = collections.deque(maxlen=4)

    def __call__(self, images: Tensor) -> Any:
        images, shape = images.contiguous(memory_format=torch.channels_last), images.shape
        self._recent.append(shape)
        if shape != self._shape and len(set(self._recent)) == 1:
            self._weight, self._shape = pack_weight(self._convolution.weight, self._settings, shape), shape
        if shape != self._shape:
            return self._convolution.forward(images)
        return packed_convolution(images, self._weight, self._convolution.bias, self._settings)
