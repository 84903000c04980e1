"""What the command was asked for. docs/update.md explains each option."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import densecl
from densecl import DenseCLError

KEEP = 0.99
PLACES = "model", "new", "out", "old", "weights", "classes"


@dataclass(frozen=True)
class Options:
    model: str
    new: Path
    out: Path
    old: Path | None = None
    weights: Path | None = None
    steps: int | None = None
    keep: float | None = None
    new_classes: bool = False
    new_head: str | None = None
    head: str | None = None
    overwrite: bool = False
    classes: Path | None = None
    void: int | None = None
    old_void: int | None = None
    background: str | None = None
    reduce_labels: bool | None = None
    scale: float | None = None
    size: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    value_range: tuple[float, float] | None = None
    standardise: bool = False
    bands: Sequence[int] | None = None
    exif: str | None = None
    learning_rate: float | None = None
    batch: int | None = None
    flip: bool = False
    bfloat16: bool = False
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        numbers = [self.keep, self.scale, self.learning_rate, *(self.mean or ()), *(self.std or ())]
        low, high = self.value_range or (0, 1)
        mistakes = {
            "Give either --new-classes or --new-head.": self.new_classes and self.new_head is not None,
            "--new-head takes a name of letters, digits and underscores.": self.new_head is not None
            and not self.new_head.replace("-", "_").isidentifier(),
            "--keep needs --old, the images on which the old score is measured.": self.keep and not self.old,
            "Give --mean and --std together.": bool(self.mean) != bool(self.std),
            "Give either --standardise or --mean and --std.": self.standardise and self.mean,
            "--range takes the low value, then the high one.": not -math.inf < low < high < math.inf,
            "--learning-rate must be above 0.": self.learning_rate == 0,
            "An option's number is not finite.": not all(math.isfinite(each or 0) for each in numbers),
        }
        for message, made in mistakes.items():
            if made:
                raise DenseCLError(message)
        densecl.check_choice("--exif", self.exif or "upright", ["upright", "stored"])

    @property
    def share(self) -> float:
        return KEEP if self.keep is None else self.keep

    def settings(self) -> dict[str, Any]:
        """Those that the result depends on, apart from the files' contents."""
        unimportant = {*PLACES, "overwrite", "device"}
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in unimportant}
