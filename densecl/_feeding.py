"""What an added head needs before it runs beside its host, the head whose input it shares."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._branch import DAMPING, Branched, with_gradient_times
from ._compat import fsdp_units, own_parameters
from ._inputs import Inputs


def follow(module: nn.Module, host: nn.Module) -> None:
    """Move an added head to its host, since `model.to(...)` does not know of it."""
    own, theirs = next(module.parameters(), None), next(host.parameters(), None)
    if own is None or theirs is None or fsdp_units([module]):
        return
    if (own.device, own.dtype) != (theirs.device, theirs.dtype):
        with torch.inference_mode(False):
            module.to(theirs.device, theirs.dtype)


def arguments(module: nn.Module, host: nn.Module, inputs: Inputs, maps: Mapping[str, Any], *, undamp: bool) -> Inputs:
    """The host's `inputs`, after the `maps` that a side branch reads. `undamp` makes up for a branch's damping."""
    if isinstance(module, Branched):
        neck = module.features.neck
        inputs = Inputs((maps if neck is None else maps[neck], *inputs.args), inputs.kwargs)
        if undamp:
            inputs = inputs.map(functools.partial(with_gradient_times, 1 / DAMPING))
    return inputs.map(Tensor.clone) if _starts_in_place(module) or _starts_in_place(host) else inputs


def _starts_in_place(module: nn.Module) -> bool:
    for part in module.modules():
        if getattr(part, "inplace", False) or own_parameters(part):
            return not own_parameters(part)
    return False
