"""Making new heads and changing the number of channels of existing ones."""

import math
from typing import Any

import torch
from torch import nn

from ._errors import DenseCLError
from ._heads import HeadInfo
from ._hooks import plain_copy
from ._layout import count_channels
from ._tensors import corner

Replacements = dict[nn.Parameter, nn.Parameter]


def new_head(template: nn.Module, head: HeadInfo, channels: int) -> nn.Module:
    """A freshly initialised module shaped like `template`."""
    _require_layers(head)
    module = plain_copy(template)
    for path in head.layout.layers:
        _reshape(module.get_submodule(path), channels, mixer=False)
    for path in head.layout.mixers:
        _reshape(module.get_submodule(path), channels, mixer=True)
    for part in module.modules():
        if reset := getattr(part, "reset_parameters", None):
            reset()
    if head.layout.initialise:
        head.layout.initialise(module)
    return module.requires_grad_()


@torch.no_grad()
def resize_head(module: nn.Module, head: HeadInfo, channels: int) -> Replacements:
    """Give `module` that many channels, in place. Rows that it already has keep their weights."""
    _require_layers(head)
    if count_channels(module, head.layout) == channels:
        return {}
    fresh = new_head(module, head, channels)
    replacements: Replacements = {}
    for path in head.layout.layers + head.layout.mixers:
        layer, model = module.get_submodule(path), fresh.get_submodule(path)
        for name, old in list(layer.named_parameters(recurse=False)):
            new = model.get_parameter(name)
            new.requires_grad_(old.requires_grad)
            kept = corner(min(old, new, key=torch.numel))
            new[kept] = old[kept]
            # A new Parameter, because a graph that is still alive remembers the old one's shape.
            setattr(layer, name, new)
            replacements[old] = new
        for size in ("in_channels", "out_channels", "out_features"):
            if hasattr(model, size):
                setattr(layer, size, getattr(model, size))
    return replacements


@torch.no_grad()
def start_as_background(module: nn.Module, head: HeadInfo, old_channels: int) -> None:
    """Make each new class a fainter copy of the background, which is what its pixels have been so far."""
    background, new = head.background, slice(old_channels, None)
    for path in head.layout.layers + head.layout.mixers:
        layer: Any = module.get_submodule(path)
        rows = layer.weight.transpose(0, 1) if getattr(layer, "transposed", False) else layer.weight
        rows[new] = rows[background].clone()
        if layer.bias is not None:
            layer.bias[new] = layer.bias[background].clone()
        if path in head.layout.mixers:  # what the background takes from itself, each new class takes from itself
            rows[:, new] = 0
            rows[new, new].diagonal().copy_(rows[background, background][..., None])
            rows[new, background] = 0
    first: Any = module.get_submodule(head.layout.layers[0])
    if first.bias is not None:
        first.bias[new] -= math.log(len(first.bias) - old_channels + 1)


def _require_layers(head: HeadInfo) -> None:
    if not head.layout.layers:
        raise DenseCLError(
            f"Head {head.name!r} does not end in a single convolution or linear layer: it has several "
            "branches, or code that cannot be traced, so densecl cannot reshape it. Pass a head of your own "
            "to add_head(..., module=...), or name its last layer in wrap(heads=...)."
        )


def _reshape(layer: nn.Module, channels: int, *, mixer: bool) -> None:
    """Give `layer` uninitialised weights for that many output channels."""
    weight = layer._parameters.get("weight")
    if weight is None or getattr(layer, "groups", 1) != 1:
        raise DenseCLError(
            f"densecl cannot reshape the grouped or reparametrised layer {layer}. "
            "Pass a head of your own to add_head(..., module=...)."
        )
    shape = list(weight.shape)
    shape[1 if getattr(layer, "transposed", False) else 0] = channels
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", channels)
    if mixer:
        shape[:2] = channels, channels
        layer.in_channels = channels  # type: ignore[assignment]
    channels_last = weight.ndim == 4 and not weight.is_contiguous()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    layer.weight = nn.Parameter(torch.empty(shape, dtype=weight.dtype, device=weight.device, memory_format=layout))
    if layer.bias is not None:
        layer.bias = nn.Parameter(weight.new_empty(channels))
