"""Finding the convolutions that read a model's input, by running it."""

from typing import Any

import torch
from torch import Tensor, nn

import densecl
from densecl.extend import evaluating

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@densecl.hookimpl(trylast=True)
def densecl_find_stem(model: nn.Module, example: densecl.Inputs | None) -> densecl.Stem | None:
    if example is None:
        return None
    readers = _readers(model, example)
    layers: dict[str, Any] = {path: each for path, each in readers.items() if isinstance(each, CONVOLUTIONS)}
    sizes = {layer.in_channels if layer.groups == 1 else None for layer in layers.values()}
    axis = next((axis for axis in (1, -1) if sizes == {example.shape[axis]}), None)
    if axis is None:
        return None
    bands = example.shape[axis]
    bandwise = [
        f"{path}.{name}".lstrip(".")
        for path, module in readers.items()
        for name, each in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        if path not in layers and each.is_floating_point() and each.ndim and each.numel() == max(each.shape) == bands
    ]
    return densecl.Stem(tuple(layers), tuple(bandwise), axis)


def _readers(model: nn.Module, example: densecl.Inputs) -> dict[str, nn.Module]:
    """The modules that are given the input before any weighted layer has mixed its bands.

    Only the input needs a gradient, and each such layer's output is detached, so only these modules see one that does.
    """
    paths, found = {module: path for path, module in model.named_modules()}, {"": model}

    def see(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        if any(each.requires_grad for each in densecl.Inputs(args, kwargs).tensors):
            found[paths[module]] = module
        return output.detach() if isinstance(module, (*CONVOLUTIONS, nn.Linear)) else None

    for module in paths:
        module.register_forward_hook(see, with_kwargs=True)
    weights = {name: each.detach() for name, each in model.named_parameters()}
    with torch.inference_mode(False), torch.enable_grad(), evaluating(model):
        call = example.map(lambda each: each.clone().requires_grad_(each.is_floating_point()).clone())
        torch.func.functional_call(model, weights, call.args, call.kwargs)
    return found
