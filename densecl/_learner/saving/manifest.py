"""The part of a checkpoint that describes it, as JSON, and its migration from earlier formats."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from torch import Tensor

from densecl._common.errors import DenseCLError
from densecl._common.files import check_format
from densecl._common.tensors import from_json, to_json
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.stem import Stem
from densecl._learner.options import SavedRegularizer
from densecl._plugins.registry import registry

CHECKPOINT_FORMAT = 2
BLOCK = 2**14  # bytes
LAYOUT_CODE = ("initialise", "predict")  # of a layout. An adapter gives them again.


class SavedInput(msgspec.Struct):
    """A widened input: the fields of its `Stem`, and every number of bands that it has had."""

    stem: Stem
    widths: tuple[int, ...]


class SavedTeacher(msgspec.Struct):
    heads: list[str]
    channels: dict[str, int | None]
    bands: int | None = None


class Progress(msgspec.Struct):
    current: str | None
    started: bool
    steps: int = 0
    seed: int | None = None
    checksum: int | None = None


class SavedSnapshot(msgspec.Struct):
    """The fields of a `Snapshot` that hold no tensors."""

    heads: list[dict[str, Any]]
    widths: tuple[int, ...]
    current: str | None
    steps: int
    training: bool
    grown: tuple[str, ...]
    thawed: tuple[str, ...]
    renamed: dict[str, str]


class Manifest(msgspec.Struct):
    """`heads` has each `HeadInfo`'s fields, `capacities` their shapes by head, and `settings` are `wrap`'s."""

    heads: list[dict[str, Any]]
    capacities: dict[str, dict[str, Any]]
    regularizers: dict[str, SavedRegularizer]
    teacher: SavedTeacher | None
    progress: Progress
    settings: dict[str, Any]
    input: SavedInput | None = None
    rollback: SavedSnapshot | None = None
    format: int = CHECKPOINT_FORMAT

    def tensor(self) -> Tensor:
        return to_json(msgspec.to_builtins(self, enc_hook=_number), BLOCK)


def _number(value: Any) -> Any:
    """One of NumPy's."""
    return value.item()


def saved_heads(heads: Iterable[HeadInfo]) -> list[dict[str, Any]]:
    def described(layout: HeadLayout) -> dict[str, Any]:
        return {name: value for name, value in vars(layout).items() if name not in LAYOUT_CODE}

    return [vars(head) | {"layout": described(head.layout), "rest": list(map(described, head.rest))} for head in heads]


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


def read_manifest(tensor: Tensor | None) -> Manifest:
    if tensor is None:
        raise DenseCLError(
            "This is not a checkpoint of a densecl learner. Load plain weights with cl.model.load_state_dict."
        )
    try:
        fields = from_json(tensor)
        if fields["format"] == 1:
            fields = _from_format_1(fields)
        check_format(fields["format"], CHECKPOINT_FORMAT, "The checkpoint")
        manifest = msgspec.convert(fields, Manifest)
        for head in manifest.heads + (manifest.rollback.heads if manifest.rollback else []):
            HeadInfo(**ChainMap[str, Any](head_fields(head), {"layout": HeadLayout()}))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DenseCLError(f"The checkpoint's manifest is damaged: {error!r}. Use another copy.") from error
    return manifest


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """That format has no options, layouts or shapes. They come from `wrap`, the adapters and the plugins."""
    heads = [
        head
        | {"found": False, "surveyed": False, "rest": [], "levels": [], "declared": [head["path"], head["kind"]]}
        | ({} if head["origin"] in ("model", "copy") else {"tail": "none"})  # they were trained without one
        for head in fields["heads"]
    ]
    regularizers: dict[str, Any] = {name: {} for name in fields["regularizers"]}
    fields |= {"format": 2, "heads": heads, "capacities": {}, "regularizers": regularizers, "settings": {}}
    registry().call("densecl_migrate", manifest=fields, found_format=1)
    return fields
