"""From the command's options to runs, and from their outcomes to files."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import rich.table
import torch
from rich import box
from rich.console import Console
from torch import nn

import densecl
from densecl import DenseCLError

from ..data import TaskData, load
from ..evaluation import MEASURES
from ..scenario import Method, Recipe, Scenario, read_scenario
from ..storage import claimed
from . import report, tables
from .methods import BASELINE, find_method, with_thesis_recipe
from .networks import Architecture
from .results import Entry, Results, TaskFacts
from .run import Run, wrapped


@dataclass(frozen=True)
class Options:
    """The options of `densecl bench`. `recipe` replaces keys of the scenario's [training]."""

    data: Path
    out: Path = Path("densecl-bench")
    architectures: Sequence[str] = ("deeplabv3plus",)
    methods: Sequence[str] = ()
    seeds: Sequence[int] = (0,)
    thesis: bool = False
    recipe: dict[str, object] = dataclasses.field(default_factory=dict)
    weights: Path | None = None
    pretrained: bool = True
    holdout: bool = False
    forward_transfer: bool = True
    device: str | None = None


def bench(name: str, options: Options) -> Results:
    """Run a built-in scenario or a scenario file. Whatever `options.out` already holds is not run again."""
    scenario = read_scenario(name)
    recipe, methods, device = _recipe(scenario, options), _methods(scenario, options), _device(options.device)
    chosen = dict.fromkeys(Architecture.parse(each, pretrained=options.pretrained) for each in options.architectures)
    for seed in options.seeds:
        densecl.check_number("seed", seed, 0, 2**32, whole=True)
    tasks = _tasks(scenario, recipe, options)
    for architecture in chosen if len(chosen) > 1 or options.weights else ():
        dataclasses.replace(architecture, pretrained=False).build(tasks[0], recipe, options.weights)  # fails now

    validation = "a fifth of the training split" if options.holdout else "the validation split"
    results = Results(scenario.title or Path(name).stem, list(map(_facts, tasks)), recipe, validation, device.type)
    folder = options.out / Path(name).stem
    pictured: dict[tuple[str, str], Run] = {}
    console = Console(markup=False, highlight=False, emoji=False)
    for architecture, (label, method) in itertools.product(chosen, methods):
        start = Run(tasks, architecture, recipe, method, 0, 0, device, options.out / "runs", options.weights)
        for run, entry in _seeds(start, label, results, options):
            results.add(entry)
            if not entry.outcome.diverged:
                pictured.setdefault((entry.architecture, entry.label), run)
            console.print(_line(entry), soft_wrap=True)
            with claimed(folder):
                results.write(folder)
    with claimed(folder):
        report.write(results, tasks, {key: run.predictions() for key, run in pictured.items()}, folder / "report.html")
    for each in results.architectures:
        table = tables.before_and_after(results, each)
        columns = [rich.table.Column(heading, overflow="fold") for heading in table.header]
        shown = rich.table.Table(*columns, title=f"{results.title}: {each}", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
        for row in table.rows:
            shown.add_row(*row)
        console.print(shown)
    console.print(f"Wrote report.html, results.json and results.csv to {folder}", soft_wrap=True)
    return results


def _recipe(scenario: Scenario, options: Options) -> Recipe:
    recipe = with_thesis_recipe(scenario.training) if options.thesis else scenario.training
    try:
        return msgspec.convert(msgspec.structs.asdict(recipe) | options.recipe, Recipe)
    except msgspec.ValidationError as error:
        raise DenseCLError(f"Cannot train with {options.recipe}: {error}") from error


def _methods(scenario: Scenario, options: Options) -> list[tuple[str, Method]]:
    """The two baselines and the chosen methods. Those with a penalty come once for each of the scenario's balances."""
    methods = []
    for name in dict.fromkeys([BASELINE, "frozen", *(options.methods or scenario.compare)]):
        method = find_method(name, scenario.methods, thesis=options.thesis)
        wrapped(nn.Linear(2, 2), {"check": densecl.Head("")}, _without_layers(method))  # bad options fail now
        balances = scenario.balances if method.regularizers and scenario.balances else [method.balance]
        methods += [(name, msgspec.structs.replace(method, balance=balance)) for balance in dict.fromkeys(balances)]
    return methods


def _without_layers(method: Method) -> Method:
    """Regularizers that name a model's layers can only be checked on that model."""
    known = densecl.plugins().regularizers
    plain = {
        name: options
        for name, options in method.regularizers.items()
        if not ("layers" in options or (name in known and known[name].layers))
    }
    return msgspec.structs.replace(method, regularizers=plain)


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise DenseCLError(f"Cannot use the device {name!r}: {error}") from error


def _tasks(scenario: Scenario, recipe: Recipe, options: Options) -> tuple[TaskData, ...]:
    cache = options.out / "cache"
    tasks = {each.name: load(each, options.data, recipe, cache, holdout=options.holdout) for each in scenario.tasks}
    for name, data in tasks.items():
        if data.task.copy and tasks[data.task.copy].classes != data.classes:
            raise DenseCLError(f"Task {name!r} copies the head of {data.task.copy!r}, so it needs the same classes.")
        if hasattr(nn.ModuleDict(), name):
            raise DenseCLError(f"{name!r} is an attribute of torch's modules, so it cannot name a task.")
    return tuple(tasks.values())


def _facts(data: TaskData) -> TaskFacts:
    kind = data.task.kind
    return TaskFacts(data.task.name, MEASURES[kind], kind == "regression", data.classes, len(data.train), len(data.val))


def _seeds(start: Run, name: str, results: Results, options: Options) -> Iterator[tuple[Run, Entry]]:
    """The first seed tries each of the method's learning rates, and the others take its best."""
    rates = [start.architecture.learning_rate(start.recipe, first=False) * factor for factor in start.method.rates]
    for seed in dict.fromkeys(options.seeds):
        runs = [dataclasses.replace(start, rate=rate, seed=seed) for rate in rates]
        entries = [_entry(run, name, options) for run in runs]
        run, best = max(zip(runs, entries, strict=True), key=lambda pair: _merit(pair[1], results))
        if len(entries) > 1:
            best.tried = {f"{entry.learning_rate:.2g}": entry.learned_scores()[1:] for entry in entries}
        rates = [run.rate]
        yield run, best


def _entry(run: Run, name: str, options: Options) -> Entry:
    outcome = run.outcome(f"{name}, rate {run.rate:.2g}, seed {run.seed}")
    checkpoint = None if outcome.diverged else run.checkpoint.relative_to(options.out).as_posix()
    entry = Entry(str(run.architecture), name, run.method.balance, run.seed, run.rate, checkpoint, outcome)
    if options.forward_transfer:
        later = [run.alone(task).outcome(f"alone, seed {run.seed}").scores[0][0].value for task in run.tasks[1:]]
        entry.alone = [outcome.scores[0][0].value, *later]
    return entry


def _merit(entry: Entry, results: Results) -> float:
    """Ranks like the product of the new tasks' scores, whatever their units."""
    if entry.outcome.diverged:
        return -math.inf
    shares = results.percentages(entry.learned_scores(), itertools.repeat(1.0))[1:]
    return statistics.fmean(math.log(share) if share > 0 else -1e9 for share in shares)


def _line(entry: Entry) -> str:
    figures = [f"{name} {tables.spread([entry.summary.get(name)])}%" for name in ("kept", "learned")]
    outcome = "diverged" if entry.outcome.diverged else f"{', '.join(figures)}; {entry.checkpoint}"
    return f"{entry.architecture}, {entry.label}, seed {entry.seed}: {outcome}"
