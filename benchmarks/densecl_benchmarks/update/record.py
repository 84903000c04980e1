"""update.json: what an update did, and what the next one needs to know."""

from pathlib import Path

import msgspec

from densecl import DenseCLError

from ..data.class_lists import read_json
from .preprocessing import Preprocessing

RECORD, LEARNER, REPORT = "update.json", "learner.safetensors", "report.html"
WORK = ".densecl-work"
FORMAT = 1


class HeadNotes(msgspec.Struct):
    """What is known of a head beyond its weights.

    Attributes:
        names: By id, as far as they are known.
        void: The mask value that does not count.
        first: The id of the first channel. It is 1 where each channel says yes or no, and 0 stands for none of them.
        reduced: Whether its masks have 0 for void, and 1 for the first class.
        scale: The value of one metre in its depth maps.
        added: Whether it is no part of the model itself.
    """

    kind: str
    names: dict[int, str] = {}
    void: int | None = None
    first: int | None = None
    reduced: bool = False
    scale: float | None = None
    added: bool = False


class Scores(msgspec.Struct):
    """On one set of validation images. A new head has no score `before`."""

    head: str
    measure: str
    images: int
    before: float | None
    after: float
    classes: list[tuple[str, float | None, float]] = []


class Record(msgspec.Struct):
    """`heads` starts with the model's own. `function` is the one that builds the model, if its folder does not."""

    job: str
    function: str | None
    preprocessing: Preprocessing
    heads: dict[str, HeadNotes]
    steps: int
    learning_rate: float
    scores: dict[str, Scores]
    files: list[str]
    format: int = FORMAT


def read_record(folder: Path) -> Record | None:
    if not (path := folder / RECORD).is_file():
        return None
    try:
        record = msgspec.convert(read_json(path), Record, str_keys=True)
    except msgspec.ValidationError as error:
        raise DenseCLError(f"{path} is damaged, or was not written by densecl update: {error}") from error
    if record.format > FORMAT:
        raise DenseCLError(f"{path} was written by a newer densecl. Upgrade it.")
    record.heads = dict(sorted(record.heads.items(), key=lambda each: each[1].added))
    return record
