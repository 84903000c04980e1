"""The few collective calls that densecl makes. In a single process each of them does nothing."""

import collections
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def gathered[Value](value: Value, group: Any = None) -> list[Value]:
    """Every rank's value, in the ranks' order."""
    if not is_distributed():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, _for_the_host(group))
    return values


def add_up(tensor: Tensor, group: Any = None) -> Tensor:
    """Replace `tensor` by its sum over the ranks."""
    if is_distributed():
        total = tensor.contiguous()
        dist.all_reduce(total, group=_for_the_host(group) if total.is_cpu else group)
        tensor.copy_(total)
    return tensor


def take_from_first_rank(tensors: Iterable[Tensor], group: Any = None) -> None:
    """In one message for each device and type."""
    alike = collections.defaultdict(list)
    for tensor in tensors if is_distributed() else ():
        alike[tensor.device, tensor.dtype].append(tensor.data)
    for values in alike.values():
        flat = torch.cat([each.flatten() for each in values])
        dist.broadcast(flat, group=_for_the_host(group) if flat.is_cpu else group, group_src=0)
        for each, part in zip(values, flat.split([each.numel() for each in values]), strict=True):
            each.copy_(part.view(each.shape))


def _for_the_host(group: Any) -> Any:
    """The same ranks over Gloo. NCCL takes no CPU tensor, and sends objects through whichever GPU is current."""
    group = group or dist.group.WORLD
    if "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _host_groups:
        ranks, some = dist.get_process_group_ranks(group), group is not dist.group.WORLD
        _host_groups[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=some)
    return _host_groups[group]
