"""What a scenario file says: its tasks, how they are trained, and any methods of its own."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli

import densecl
from densecl import DenseCLError

BUILT_IN = Path(__file__).with_name("scenarios")
LARGEST_FILE = 2**20

Count = Annotated[int, msgspec.Meta(ge=1)]
Side = Annotated[int, msgspec.Meta(ge=16, le=4096)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w -]*$")]
Value = Annotated[int, msgspec.Meta(ge=0, le=65535)] | Annotated[str, msgspec.Meta(pattern="^#[0-9a-fA-F]{6}$")]
OptimizerName = Literal["adamw", "sgd"]
Reader = Literal["masks", "depth", "classes", "voc", "context", "cityscapes", "ade20k", "nyuv2"]
ONLY_FOR = {"classes": "masks", "values": "masks", "void": "masks", "scale": "depth", "sbd": "voc"}


class Table(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """A table of the file. docs/bench.md explains every key."""


class Task(Table, frozen=True):
    name: Name
    reader: Reader
    folder: str = "."
    steps: Count | None = None
    epochs: Count | None = None
    classes: tuple[str, ...] = ()
    values: tuple[Value, ...] = ()
    void: Value | None = None
    scale: Rate | None = None
    sbd: str | None = None
    exif: Literal["upright", "stored"] | None = None
    keep: tuple[int | str, ...] = ()
    part: tuple[Count, Count] = (1, 1)
    copy: str | None = None

    def __post_init__(self) -> None:
        _require((self.steps is None) != (self.epochs is None), "give either `steps` or `epochs`")
        for key, reader in ONLY_FOR.items():
            _require(getattr(self, key) in (None, ()) or self.reader == reader, f"`{key}` is for the {reader} reader")
        _require(self.reader != "masks" or len(self.classes) > 1, "name two or more `classes`, background included")
        _require(self.reader != "depth" or self.scale, "give `scale`, the stored value of one metre")
        _require(len(self.values) in (0, len(self.classes)), "give one of `values` for each of `classes`")
        for key in ("classes", "values", "keep"):
            _require(len(set(getattr(self, key))) == len(getattr(self, key)), f"`{key}` holds an entry twice")
        _require(not self.keep or self.kind != "regression", "a depth task has no classes to `keep`")
        _require(self.part[0] <= self.part[1], "`part` is [which, out of how many]")

    @property
    def kind(self) -> Literal["segmentation", "regression", "classification"]:
        if self.reader in ("depth", "nyuv2"):
            return "regression"
        return "classification" if self.reader == "classes" else "segmentation"


class Recipe(Table, frozen=True):
    size: tuple[Side, Side] = (96, 128)
    batch: Count = 8
    first_optimizer: OptimizerName = "adamw"
    first_learning_rate: Rate | None = None
    optimizer: OptimizerName = "adamw"
    learning_rate: Rate | None = None
    weight_decay: Share | None = None
    schedule: Literal["linear", "constant"] = "linear"
    warm_start: Share = 0.0
    summed: bool = False
    flip: bool = True
    crop: Annotated[float, msgspec.Meta(ge=0.25, le=1)] = 1.0
    rotation: Annotated[float, msgspec.Meta(ge=0, le=180)] = 0.0
    precision: Literal["float32", "bfloat16"] = "float32"


class Method(Table, frozen=True):
    regularizers: dict[str, dict[str, Any]] = {}
    branch: bool = False
    norm: Literal["frozen", "live"] = "frozen"
    balance: Share | None = None
    trains: Literal["all", "head", "every task"] = "all"
    rates: Annotated[tuple[Rate, ...], msgspec.Meta(min_length=1)] = (1.0,)


class Scenario(Table, frozen=True):
    tasks: Annotated[tuple[Task, ...], msgspec.Meta(min_length=2)]
    title: str = ""
    training: Recipe = Recipe()
    methods: dict[str, Method] = {}
    compare: tuple[str, ...] = ("default",)
    balances: tuple[Share, ...] = ()

    def __post_init__(self) -> None:
        names = [task.name for task in self.tasks]
        _require(len(set(names)) == len(names), "two tasks have the same name")
        for index, task in enumerate(self.tasks):
            _require(task.copy in (None, *names[:index]), f"task {task.name!r} must `copy` an earlier task")
        dense = {task.kind != "classification" for task in self.tasks}
        _require(len(dense) == 1, "class folders and dense tasks cannot share a network")


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)  # msgspec adds the place


def built_in() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_scenario(name: str) -> Scenario:
    """A built-in scenario, or the TOML file at that path."""
    path = Path(name).expanduser()
    if name in built_in() or not (path.suffix or path.is_file()):
        densecl.check_choice("scenario", name, built_in())
        path = BUILT_IN / f"{name}.toml"
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise ValueError("a scenario file may have 1 MB at most")
        return msgspec.convert(tomli.loads(path.read_text(encoding="utf-8-sig")), Scenario)
    except UnicodeError as error:
        raise DenseCLError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise DenseCLError(f"{path}: {error}") from error
