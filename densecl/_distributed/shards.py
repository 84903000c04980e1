"""Tensors that FSDP2 has split over the ranks. A plain tensor passes through each function as it is."""

from typing import Any

from torch import Tensor

from densecl._compat import shard_of


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # by name, since its module is slow to import


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor that FSDP has sharded, in the same memory. Any other tensor as it is."""
    part: Tensor = shard_of(tensor) if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. Every rank must call this."""
    result: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return result


def from_local(part: Tensor, like: Any) -> Tensor:
    if not is_sharded(like):
        return part
    result: Tensor = type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return result


def from_whole(tensor: Tensor, like: Any) -> Tensor:
    """A whole tensor, sharded as `like` is."""
    if is_sharded(tensor) or not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def over_shards(value: Tensor, like: Any) -> Tensor:
    """The sum of a value that each rank has worked out on its part of `like`."""
    if not is_sharded(like):
        return value
    from torch.distributed.tensor import Partial

    placements = [each if each.is_replicate() else Partial() for each in like.placements]
    return whole(type(like).from_local(value, like.device_mesh, placements))
