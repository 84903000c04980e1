"""From the command's options to runs, and from their outcomes to files."""

import dataclasses
import functools
import itertools
import os
from pathlib import Path

import msgspec
import rich.table
import torch
from rich import box
from rich.console import Console
from torch import nn

import densecl
from densecl import DenseCLError

from ..data import TaskData
from ..data.loading import load
from ..data.single_head import on_one_head
from ..evaluation import MEASURES
from ..scenario import Method, Recipe, Scenario, read_scenario
from ..storage import claimed
from . import orders, report, schedule, tables
from .methods import BASELINE, find_method, with_thesis_recipe
from .networks import Architecture
from .options import Options
from .rates import Start
from .results import Results, TaskFacts
from .run import Run, wrapped


def bench(name: str, options: Options) -> dict[str, Results]:
    """Run a built-in scenario or a scenario file. Whatever `options.out` already holds is not run again.

    Gives the results of each order of the tasks. Under torchrun the ranks share the runs, and the first reports.
    """
    scenario = read_scenario(name)
    recipe, methods, device = _recipe(scenario, options), _methods(scenario, options), _device(options.device)
    chosen = dict.fromkeys(Architecture.parse(each, pretrained=options.pretrained) for each in options.architectures)
    for seed in options.seeds:
        densecl.check_number("seed", seed, 0, 2**32, whole=True)
    rates = tuple(options.rates or scenario.rates)
    for rate in rates:
        densecl.check_number("rate", rate, 1e-9, 1e9)
    reported = _orders(scenario, recipe, options)
    held_out = _held_out(scenario, recipe, options) if any((each.rates or rates)[1:] for _, each in methods) else {}
    validation = "a fifth of the training split" if options.holdout else "the validation split"
    folder, experiments = options.out / Path(name).stem, {}
    console = Console(markup=False, highlight=False, emoji=False)
    for order, tasks in reported.items():
        results = Results(scenario.title or Path(name).stem, list(map(_facts, tasks)), recipe, validation, device.type)
        for each in chosen:  # so that one that cannot be built fails before any training
            dataclasses.replace(each, pretrained=False).build(tasks[0], recipe, options.weights)
        run = functools.partial(Run, tasks, recipe=recipe, rate=0, seed=0, device=device, store=options.out / "runs")
        starts = [
            Start(label, run(each, method=method, weights=options.weights), held_out.get(order, ()), rates)
            for each, (label, method) in itertools.product(chosen, methods)
        ]
        if schedule.place()[1] > 1:
            schedule.take_a_share(starts, results, options)
        if schedule.place()[0] == 0:
            pictured = schedule.run_all(starts, results, options, folder / order, console)
            experiments[order] = report.Experiment(results, tasks, pictured)
    by_order = {order: each.results for order, each in experiments.items()}
    if experiments:
        with claimed(folder):
            report.write(experiments, folder / "report.html")
        _show(by_order, console)
        console.print(f"Wrote report.html, results.json and results.csv to {folder}", soft_wrap=True)
    return by_order


def _show(by_order: dict[str, Results], console: Console) -> None:
    first = next(iter(by_order.values()))
    for name in first.architectures:
        found = {f"{name} {order}": tables.summary(results, name) for order, results in by_order.items()}
        if (shares := tables.shares(first, name)).header[1:] and len(by_order) == 1:
            found[f"{name}, shares of the controls"] = shares
        if len(by_order) > 1:
            found[f"{name}, earlier tasks by order"] = orders.comparison(by_order, name)
        for title, table in found.items():
            columns = [rich.table.Column(heading, overflow="fold") for heading in table.header]
            shown = rich.table.Table(
                *columns, title=f"{first.title}: {title}", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
            )
            for row in table.rows:
                shown.add_row(*row)
            console.print(shown)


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
        for name, options in method.named.items()
        if not ("layers" in options or (name in known and known[name].layers))
    }
    return msgspec.structs.replace(method, regularizers=plain) if method.named else method


def _device(name: str | None) -> torch.device:
    own = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.empty(0, device=name or (own if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise DenseCLError(f"Cannot use the device {name!r}: {error}") from error


def _orders(scenario: Scenario, recipe: Recipe, options: Options) -> dict[str, tuple[TaskData, ...]]:
    for name in options.orders:
        densecl.check_choice("order", name, filter(None, scenario.orders()))
    tasks, found = _tasks(scenario, recipe, options), {}
    for name, order in scenario.orders().items():
        if name in (options.orders or [name]):
            ordered = [tasks[task.name] for task in order]
            found[name] = tuple(on_one_head(ordered, disjoint=scenario.disjoint) if scenario.single_head else ordered)
    return found


def _held_out(scenario: Scenario, recipe: Recipe, options: Options) -> dict[str, tuple[TaskData, ...]]:
    try:
        return _orders(scenario, recipe, dataclasses.replace(options, holdout=True))
    except DenseCLError as error:
        raise DenseCLError(
            f"Learning rates are chosen on a fifth of the training split, which is too little here: {error} "
            "Give one rate instead, such as --rates 1."
        ) from error


def _tasks(scenario: Scenario, recipe: Recipe, options: Options) -> dict[str, TaskData]:
    read = functools.partial(load, root=options.data, recipe=recipe, cache=options.out / "cache", memo={})
    bands = read(scenario.sequence()[0], holdout=options.holdout, bands=None).bands
    tasks = {each.name: read(each, holdout=options.holdout, bands=bands) for each in scenario.sequence()}
    for name, data in tasks.items():
        if data.task.copy and tasks[data.task.copy].classes != data.classes:
            raise DenseCLError(f"Task {name!r} copies the head of {data.task.copy!r}, so it needs the same classes.")
        if hasattr(nn.ModuleDict(), name):
            raise DenseCLError(f"{name!r} is an attribute of torch's modules, so it cannot name a task.")
    return tasks


def _facts(data: TaskData) -> TaskFacts:
    kind, classes = data.task.kind, [data.classes[place] for place in data.own]
    return TaskFacts(data.task.name, MEASURES[kind], kind == "regression", classes, len(data.train), len(data.val))
