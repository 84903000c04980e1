"""The few collective calls that densecl makes. In a single process each of them does nothing."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 2**28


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
    dist.all_gather_object(values, value, group)
    return values


def add_up(tensor: Tensor, group: Any = None) -> Tensor:
    """Replace `tensor` by its sum over the ranks."""
    if is_distributed():
        total = tensor.contiguous()
        dist.all_reduce(total, group=group)
        tensor.copy_(total)
    return tensor


def take_from_first_rank(tensors: Iterable[Tensor], group: Any = None) -> None:
    if is_distributed() and (values := [tensor.data for tensor in tensors]):
        dist._broadcast_coalesced(group or dist.group.WORLD, values, BUCKET_BYTES, 0)  # type: ignore[arg-type]
