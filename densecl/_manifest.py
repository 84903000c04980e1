"""The part of a checkpoint that describes it, as JSON, and its migration from earlier formats."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import msgspec
from torch import Tensor

from ._branch import Branched
from ._errors import DenseCLError
from ._files import check_format
from ._heads import Features, HeadInfo, HeadLayout
from ._network import Network
from ._tensors import from_json, to_json

FORMAT = 2
BLOCK = 2**14  # bytes
CODE = ("initialise", "predict")  # of a layout. An adapter gives them again.


class SavedBranch(msgspec.Struct):
    """`maps` has each map's path or position, and its channels."""

    maps: list[tuple[str | int, int]]
    context: int
    neck: str | None

    def features(self) -> Features:
        return Features(dict(self.maps), self.context, self.neck)  # type: ignore[arg-type]


class SavedRegularizer(msgspec.Struct):
    """`unsaved` names the options that JSON cannot hold."""

    options: dict[str, Any] = {}
    unsaved: list[str] = []


class SavedTeacher(msgspec.Struct):
    heads: list[str]
    channels: dict[str, int | None]


class Progress(msgspec.Struct):
    current: str | None
    started: bool
    steps: int = 0
    seed: int | None = None


class Manifest(msgspec.Struct):
    """`heads` has the fields of each `HeadInfo`, and `settings` are `wrap`'s keyword arguments."""

    heads: list[dict[str, Any]]
    branches: dict[str, SavedBranch]
    regularizers: dict[str, SavedRegularizer]
    teacher: SavedTeacher | None
    progress: Progress
    settings: dict[str, Any]
    format: int = FORMAT

    def tensor(self) -> Tensor:
        return to_json(msgspec.to_builtins(self, enc_hook=_number), BLOCK)


def _number(value: Any) -> Any:
    """One of NumPy's."""
    return value.item()


def saved_heads(network: Network) -> tuple[list[dict[str, Any]], dict[str, SavedBranch]]:
    def described(layout: HeadLayout) -> dict[str, Any]:
        return {name: value for name, value in vars(layout).items() if name not in CODE}

    heads = [
        vars(head) | {"layout": described(head.layout), "rest": list(map(described, head.rest))}
        for head in network.heads.values()
    ]
    features = {name: each.features for name, each in network.added.items() if isinstance(each, Branched)}
    return heads, {
        name: SavedBranch(list(each.channels.items()), each.context, each.neck) for name, each in features.items()
    }


def head_fields(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved head's fields, in the types that `HeadInfo` has."""

    def layout(fields: dict[str, Any]) -> HeadLayout:
        lists = {name: tuple(each) for name, each in fields.items() if isinstance(each, list)}
        return HeadLayout(**ChainMap[str, Any](lists, fields))

    readers: dict[str, Any] = {
        "layout": layout,
        "rest": lambda parts: tuple(map(layout, parts)),
        "levels": tuple,
        "declared": tuple,
        "labels": lambda names: {int(number): name for number, name in names.items()},
        "held": lambda rows: {name: tuple(each) for name, each in rows.items()},
    }
    return {name: readers[name](value) if name in readers else value for name, value in saved.items()}


def read(tensor: Tensor | None) -> Manifest:
    if tensor is None:
        raise DenseCLError(
            "This is not a checkpoint of a densecl learner. Load plain weights with cl.model.load_state_dict."
        )
    try:
        fields = from_json(tensor)
        if fields["format"] == 1:
            fields = _from_format_1(fields)
        check_format(fields["format"], FORMAT, "The checkpoint")
        manifest = msgspec.convert(fields, Manifest)
        for head in manifest.heads:
            HeadInfo(**ChainMap[str, Any](head_fields(head), {"layout": HeadLayout()}))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DenseCLError(f"The checkpoint's manifest is damaged: {error!r}. Use another copy.") from error
    return manifest


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """That format has no options, layouts or branch shapes. They come from `wrap` and the adapters, as they did."""
    heads = [
        head
        | {"found": False, "surveyed": False, "rest": [], "levels": [], "declared": [head["path"], head["kind"]]}
        | ({} if head["origin"] in ("model", "copy") else {"tail": "none"})  # they were trained without one
        for head in fields["heads"]
    ]
    regularizers: dict[str, Any] = {name: {} for name in fields["regularizers"]}
    return fields | {"format": 2, "heads": heads, "branches": {}, "regularizers": regularizers, "settings": {}}
