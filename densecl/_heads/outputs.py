"""Picking a prediction out of whatever a module returns, and bringing it into the usual shape."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch import Tensor

from densecl._common.errors import DenseCLError, unknown
from densecl._common.inputs import Inputs, resized
from densecl._heads.info import HeadInfo

USUAL_KEYS = ("out", "logits", "output", "prediction", "pred", "main", "predicted_depth")
Form = Literal["first", "last", "squeezed", "pooled"]  # where the channels are


def _fields(returned: Any) -> Any:
    if dataclasses.is_dataclass(returned) and not isinstance(returned, Mapping):
        return {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    return returned


def select_output(returned: Any, head: str, key: str | int | None = None) -> Any:
    """The prediction in a tuple, dict or dataclass: `key`, a tuple's first item, or the one obvious field."""
    returned = _fields(returned)
    if isinstance(returned, (tuple, list)):
        names = getattr(returned, "_fields", ())
        if key is None:
            key = next((name for name in (head, *USUAL_KEYS) if name in names), _finest(returned))
        key = key + len(returned) if isinstance(key, int) and key < 0 else key
        returned = dict(enumerate(returned)) | dict(zip(names, returned, strict=False))
    if not isinstance(returned, Mapping):
        return returned
    if key is None:
        key = _obvious_key(returned, head)
    if key not in returned:
        raise unknown(f"output of head {head!r}:", key, map(str, returned))
    return select_output(returned[key], head)


def _finest(items: tuple[Any, ...] | list[Any]) -> int:
    """The first item that is no loss or, of levels that run from coarse to fine, the finest."""
    places = [place for place, each in enumerate(items) if not _is_loss(each)] or [0]
    if not items or not isinstance(first := items[places[0]], Tensor):
        return places[0]
    outline = first.ndim, first.shape[:2]
    tensors = [place for place in places if isinstance(items[place], Tensor)]
    levels = [place for place in tensors if (items[place].ndim, items[place].shape[:2]) == outline]
    return max(levels, key=lambda place: items[place].numel())


def _is_loss(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _obvious_key(returned: Mapping[Any, Any], head: str) -> Any:
    candidates = [
        key for key, value in returned.items() if value is not None and "aux" not in str(key) and not _is_loss(value)
    ]
    for key in (head, *USUAL_KEYS):
        if key in candidates:
            return key
    if len(candidates) != 1:
        raise DenseCLError(
            f"Head {head!r} returns {list(returned)}. Say which is the prediction: densecl.Head(..., output=key)."
        )
    return candidates[0]


def all_outputs(returned: Any, key: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor that is no loss, with the names that lead to it. Items of a list share their list's."""
    returned = _fields(returned)
    if isinstance(returned, Mapping):
        for name, value in returned.items():
            yield from all_outputs(value, f"{key}/{name}")
    elif isinstance(returned, (tuple, list)):
        for name, value in zip(getattr(returned, "_fields", [""] * len(returned)), returned, strict=True):
            yield from all_outputs(value, f"{key}/{name}" if name else key)
    elif isinstance(returned, Tensor) and returned.ndim:
        yield key, returned


def form_of(values: Tensor, head: HeadInfo, inputs: Inputs, *, last: bool) -> Form:
    """`last` settles the case in which both the second and the last dimension could be the channels."""
    shape, channels = values.shape, head.channels
    if values.ndim > 2 and shape[-1] == channels and (last or shape[1] != channels):
        return "last"
    if head.rules.per_image and values.ndim > 2 and shape[2:].numel() == 1:
        return "pooled"
    lacks_one = values.ndim > 2 and values.ndim == len(inputs.shape) - 1
    if values.ndim == 1 or (channels == 1 and shape[1] != 1):
        return "squeezed"
    undecided = channels is None or (channels == 1 and values.ndim == 3) or not values.is_floating_point()
    return "squeezed" if lacks_one and undecided else "first"


def channels_first(values: Tensor, form: Form) -> Tensor:
    """As (N, C) or (N, C, ...)."""
    match form:
        case "last":
            return values.movedim(-1, 1)
        case "squeezed":
            return values.unsqueeze(1)
        case "pooled":
            return values.flatten(1)
    return values


def in_form(values: Tensor, form: Form) -> Tensor:
    return values.movedim(1, -1) if form == "last" else values.squeeze(1) if form == "squeezed" else values


def enlarged(dense: Tensor, inputs: Inputs) -> Tensor:
    """`dense` (N, C, ...) at the input's size, if it is smaller."""
    own, size = tuple(dense.shape[2:]), inputs.shape[2:]
    smaller = len(own) == len(size) and all(map(int.__le__, own, size, strict=True))
    return resized(dense, size) if smaller and own != inputs.shape[1:-1] else dense  # an input may be channels-last
