"""Picking a head's prediction out of whatever its module returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ._errors import DenseCLError, unknown
from ._heads import HeadInfo
from ._inputs import Inputs

USUAL_KEYS = ("out", "logits", "output", "prediction", "pred", "main")


def select_output(returned: Any, head: str, key: str | int | None = None) -> Any:
    """The prediction in a tuple, dict or dataclass: `key`, a tuple's first item, or the one obvious field."""
    if dataclasses.is_dataclass(returned) and not isinstance(returned, Mapping):
        returned = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    if isinstance(returned, (tuple, list)):
        names = getattr(returned, "_fields", ())
        returned = dict(enumerate(returned)) | dict(zip(names, returned, strict=False))
        key = key if key is not None else next((name for name in (head, *USUAL_KEYS) if name in names), 0)
    if not isinstance(returned, Mapping):
        return returned
    if key is None:
        key = _obvious_key(returned, head)
    if key not in returned:
        raise unknown(f"output of head {head!r}:", key, map(str, returned))
    return select_output(returned[key], head)


def _obvious_key(returned: Mapping[Any, Any], head: str) -> Any:
    candidates = [
        key
        for key, value in returned.items()
        if value is not None and "aux" not in str(key) and not (isinstance(value, Tensor) and value.ndim == 0)
    ]
    for key in (head, *USUAL_KEYS):
        if key in candidates:
            return key
    if len(candidates) != 1:
        raise DenseCLError(
            f"Head {head!r} returns {list(returned)}. Say which is the prediction: densecl.Head(..., output=key)."
        )
    return candidates[0]


def with_channels(scores: Tensor, head: HeadInfo, inputs: Inputs) -> Tensor:
    """Scores as (N, C) or (N, C, ...), also from heads that put channels last, squeeze them or keep a 1×1 map."""
    if head.layout.channels_last and scores.ndim > 2 and scores.shape[-1] == head.channels:
        return scores.movedim(-1, 1)
    if head.kind == "classification" and scores.ndim > 2 and scores.shape[2:].numel() == 1:
        return scores.flatten(1)
    squeezed = scores.ndim == 1 or (scores.ndim > 2 and scores.ndim == len(inputs.shape) - 1)
    return scores.unsqueeze(1) if squeezed and head.channels in (1, None) else scores
