"""Small tensor helpers."""

import json
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

from densecl._distributed.shards import is_sharded, whole


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type to keep sums and state in: never less than float32."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider."""
    return tensor.to(sum_dtype(tensor.dtype))


def plain(tensor: Tensor) -> Tensor:
    """Without any tensor subclass, which would spread to all that is computed from it."""
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) or is_sharded(tensor) else tensor.as_subclass(Tensor)


def agree(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether two outputs of a network that computes in `dtype` differ by no more than its rounding."""
    if found.shape != wanted.shape or not dtype.is_floating_point:
        return found.shape == wanted.shape and bool((found != wanted).float().mean() < 1e-2)
    # Rounding alone reaches 1e-4 in a deep network, and accelerators convolve float32 in a shorter format.
    tolerance = max(1e-3 if wanted.is_cpu else 1e-2, 4 * torch.finfo(dtype).eps)
    found, wanted = (each.nan_to_num(0, 0, 0) for each in (found, wanted))
    return bool((found - wanted).abs().max() <= tolerance * wanted.abs().max())


def corner(tensor: Tensor) -> tuple[slice, ...]:
    """The index of `tensor`'s place in a tensor that has grown from it."""
    return tuple(map(slice, tensor.shape))


def digest(values: Iterable[object]) -> str:
    """A hash of tensors' shapes and values, whatever their device, layout and float width."""
    state = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, Tensor):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            # A copy, because .numpy() would fix the original's size for good.
            plain = whole(value).detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            state.update(repr(tuple(plain.shape)).encode())
            state.update(plain.numpy().data)
        else:
            state.update(repr(value).encode())
    return state.hexdigest()


def to_json(value: object, block: int) -> Tensor:
    """`value` as JSON in a tensor of bytes, which is all that a checkpoint may hold.

    Spaces fill it to a multiple of `block`, so that it keeps its size from step to step, as an EMA expects.
    """
    text = json.dumps(value, default=int).encode()
    return torch.frombuffer(bytearray(text + b" " * (-len(text) % block)), dtype=torch.uint8)


def from_json(tensor: Tensor) -> Any:
    """The value that `to_json` was given."""
    return json.loads(bytes(tensor.tolist()))


def spread(variance: Tensor, mean: Tensor) -> Tensor:
    """The unit of a regression output, which is never zero.

    Returns:
        The standard deviation. For a constant output it is the size of `mean`, or 1 if that is zero too.
    """
    deviation, size = variance.sqrt(), mean.abs()
    return torch.where(deviation > 1e-5 * size, deviation, torch.where(size > 0, size, 1))
