"""What an added head needs before it runs beside its host, the head whose input it shares."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from densecl._common.inputs import Inputs
from densecl._compat import fsdp_units, own_parameters
from densecl._heads.capacity import Capacity


def move_to_host(module: nn.Module, host: nn.Module) -> None:
    """Move an added head to its host, since `model.to(...)` does not know of it."""
    own, theirs = next(module.parameters(), None), next(host.parameters(), None)
    if own is None or theirs is None or fsdp_units([module]):
        return
    if (own.device, own.dtype) != (theirs.device, theirs.dtype):
        with torch.inference_mode(False):
            module.to(theirs.device, theirs.dtype)


def head_arguments(module: nn.Module, host: nn.Module, inputs: Inputs, maps: Mapping[str, Any]) -> Inputs:
    """The host's `inputs`, after the feature `maps` if the head has capacity."""
    if isinstance(module, Capacity):
        neck = module.features.neck if module.features else None
        inputs = Inputs((maps if neck is None else maps[neck], *inputs.args), inputs.kwargs)
    return inputs.map(Tensor.clone) if _starts_in_place(module) or _starts_in_place(host) else inputs


@contextlib.contextmanager
def finite_statistics(module: nn.Module) -> Iterator[None]:
    """One batch with a NaN would spoil running statistics for good, even if its step is skipped."""
    buffers = [each.data for each in module.buffers() if each.ndim == 1] if module.training else []
    buffers = [each for each in buffers if each.is_floating_point()]
    before = torch.cat(buffers) if buffers else None
    yield
    if before is not None:
        after = torch.cat(buffers)
        torch.foreach.copy_(buffers, torch.where(after.isfinite(), after, before).split(list(map(len, buffers))))


def _starts_in_place(module: nn.Module) -> bool:
    for part in module.modules():
        if getattr(part, "inplace", False) or own_parameters(part):
            return not own_parameters(part)
    return False
