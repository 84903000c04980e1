"""What a scenario file says: its tasks, how they are trained, and any methods of its own."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

import densecl
from densecl import DenseCLError

BUILT_IN = Path(__file__).with_name("scenarios")
LARGEST_FILE = 2**20
MOST_TASKS = 500

Count = Annotated[int, msgspec.Meta(ge=1)]
Side = Annotated[int, msgspec.Meta(ge=16, le=4096)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w -]*$")]
Value = Annotated[int, msgspec.Meta(ge=0, le=65535)] | Annotated[str, msgspec.Meta(pattern="^#[0-9a-fA-F]{6}$")]
OptimizerName = Literal["adamw", "sgd"]
Shift = Literal["fog", "blur", "noise", "cast"]
Reader = Literal["masks", "depth", "classes", "views", "voc", "context", "cityscapes", "ade20k", "nyuv2"]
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
    angles: tuple[int, ...] = ()
    files: str = "*"
    last: Count | None = None
    shift: Shift | None = None

    def __post_init__(self) -> None:
        _require((self.steps is None) != (self.epochs is None), "give either `steps` or `epochs`")
        for key, reader in ONLY_FOR.items():
            _require(getattr(self, key) in (None, ()) or self.reader == reader, f"`{key}` is for the {reader} reader")
        _require(self.reader != "masks" or len(self.classes) > 1, "name two or more `classes`, background included")
        _require(self.reader != "depth" or self.scale, "give `scale`, the stored value of one metre")
        _require(len(self.values) in (0, len(self.classes)), "give one of `values` for each of `classes`")
        for key in ("classes", "values", "keep", "angles"):
            _require(len(set(getattr(self, key))) == len(getattr(self, key)), f"`{key}` holds an entry twice")
        _require(not self.keep or self.kind != "regression", "a depth task has no classes to `keep`")
        _require(self.part[0] <= self.part[1], "`part` is [which, out of how many]")

    @property
    def kind(self) -> Literal["segmentation", "regression", "classification"]:
        if self.reader in ("depth", "nyuv2"):
            return "regression"
        return "classification" if self.reader in ("classes", "views") else "segmentation"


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
    regularizers: dict[str, dict[str, Any]] | Literal["default"] = {}
    branch: bool = False
    norm: Literal["frozen", "live"] = "frozen"
    balance: Share | None = None
    trains: Literal["all", "head", "every task", "together"] = "all"
    background: bool = True
    rates: tuple[Rate, ...] = ()
    old_data: bool = True
    exact: bool = False

    @property
    def named(self) -> dict[str, dict[str, Any]]:
        """The regularizers that it names, with their options."""
        return {} if self.regularizers == "default" else self.regularizers


class Scenario(Table, frozen=True):
    tasks: tuple[Task, ...]
    title: str = ""
    training: Recipe = Recipe()
    methods: dict[str, Method] = {}
    compare: tuple[str, ...] = ("default",)
    rates: Annotated[tuple[Rate, ...], msgspec.Meta(min_length=1)] = (1.0, 3.0, 10.0)
    balances: tuple[Share, ...] = ()
    single_head: bool = False
    disjoint: bool = False
    starts: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)] = (1,)
    reverse: bool = False

    def __post_init__(self) -> None:
        tasks = self.sequence()
        names = [task.name for task in tasks]
        _require(2 <= len(tasks) <= MOST_TASKS, f"give 2 to {MOST_TASKS} tasks")
        _require(max(self.starts) <= len(tasks), f"`starts` are numbers of tasks, from 1 to {len(tasks)}")
        _require(len(set(names)) == len(names), "two tasks have the same name")
        for index, task in enumerate(tasks):
            _require(task.copy in (None, *names[:index]), f"task {task.name!r} must `copy` an earlier task")
        dense = {task.kind != "classification" for task in self.tasks}
        _require(len(dense) == 1, "class folders and dense tasks cannot share a network")
        reordered = self.reverse or self.starts != (1,)
        copies = any(task.copy for task in tasks)
        _require(not copies or not (self.single_head or reordered), "`copy` needs several heads in one order")
        alike = len({(task.kind, bool(task.keep)) for task in tasks}) == 1
        _require(alike or not self.single_head, "with `single_head`, tasks are of one kind, and all or none `keep`")
        _require(self.single_head or not self.disjoint, "`disjoint` needs `single_head`")

    def sequence(self) -> list[Task]:
        """The tasks, with one for each of a task's `angles`."""
        return [
            task if angle is None else msgspec.structs.replace(task, name=f"{task.name} {angle}", angles=(angle,))
            for task in self.tasks
            for angle in task.angles or [None]
        ]

    def orders(self) -> dict[str, list[Task]]:
        """By name, which is empty if there is only the given order."""
        tasks = self.sequence()
        orders = {f"from-{start}": tasks[start - 1 :] + tasks[: start - 1] for start in self.starts}
        if self.starts == (1,):
            orders = {"forward" if self.reverse else "": tasks}
        return orders | ({"reversed": tasks[::-1]} if self.reverse else {})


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
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        shared = msgspec.convert(tables.pop("every_task", {}), dict[str, Any])
        tasks = [shared | task for task in msgspec.convert(tables.get("tasks", []), list[dict[str, Any]])]
        return msgspec.convert(tables | {"tasks": tasks}, Scenario)
    except UnicodeError as error:
        raise DenseCLError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise DenseCLError(f"{path}: {error}") from error
