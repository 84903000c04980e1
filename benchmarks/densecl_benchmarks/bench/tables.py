"""Results as tables of text, for the terminal and the report."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from .methods import BASELINE, CONTROLS
from .results import GAIN, Entry, Results, TaskFacts
from .scoring import ALL, mean

MOST_COLUMNS = 6


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def spread(values: Iterable[float | None], digits: int = 1) -> str:
    """The mean, and the standard deviation if there are several values."""
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    return f"{statistics.fmean(known):.{digits}f}" + (f" ± {statistics.stdev(known):.{digits}f}" if known[1:] else "")


def summary(results: Results, architecture: str) -> Table:
    finished = [entry.outcome.scores[-1] for entry in results.runs if not entry.outcome.diverged]
    incremental = finished and ALL in finished[0][0].measures
    return old_new_all(results, architecture) if incremental else before_and_after(results, architecture)


def old_new_all(results: Results, architecture: str) -> Table:
    """The last mIoU over the first task's classes with the background, over the later ones, and over all."""
    rows = []
    for label, entries in results.groups(architecture).items():
        finals = [entry.outcome.scores[-1] for entry in entries if not entry.outcome.diverged]
        old = spread(final[0].value for final in finals)
        new = spread(mean([iou for score in final[1:] for iou in score.class_iou]) for final in finals)
        rows.append([label, f"{entries[0].learning_rate:.2g}", old, new, spread(f[0].measures[ALL] for f in finals)])
    return Table("Old, new and all classes", ["method", "learning rate", "old mIoU", "new mIoU", "all mIoU"], rows)


def before_and_after(results: Results, architecture: str) -> Table:
    last, shown = len(results.tasks) - 1, some_tasks(len(results.tasks))
    tasks = [results.tasks[index] for index in shown]
    header = ["method", "learning rate", f"{tasks[0].name} before", *map(_heading, tasks), "kept %", "learned %"]
    rows = []
    for label, entries in results.groups(architecture).items():
        failed = sum(entry.outcome.diverged for entry in entries)
        rows.append(
            [
                f"{label} ({failed} of {len(entries)} diverged)" if failed else label,
                f"{entries[0].learning_rate:.2g}",
                _scores(results, entries, 0, 0),
                *(_scores(results, entries, last, task) for task in shown),
                *_summaries(entries, ["kept", "learned"]),
            ]
        )
    return Table("Before and after", header, rows)


def shares(results: Results, architecture: str) -> Table:
    """Of each control that has run, apart from the two that always do."""
    groups = results.groups(architecture)
    names = [GAIN, *(f"share of {name}" for name in CONTROLS if name not in (BASELINE, "frozen"))]
    names = [name for name in names if any(name in each.summary for entries in groups.values() for each in entries)]
    rows = [[label, *_summaries(entries, names)] for label, entries in groups.items()]
    return Table("Shares of the controls", ["method", *(f"{name} %" for name in names)], rows if names else [])


def transfer(results: Results, architecture: str) -> Table:
    names = ["forgetting", "backward transfer", "forward transfer"]
    rows = [
        [label, *_summaries(entries, names), spread((entry.outcome.seconds for entry in entries), 0)]
        for label, entries in results.groups(architecture).items()
    ]
    return Table("Forgetting and transfer", ["method", *(f"{name} %" for name in names), "seconds"], rows)


def task_by_task(results: Results, architecture: str) -> Table:
    indices = range(len(results.tasks))
    rows = [
        ["" if after else label, task.name, *(_scores(results, entries, after, each) for each in indices)]
        for label, entries in results.groups(architecture).items()
        for after, task in enumerate(results.tasks)
    ]
    return Table("Task by task", ["method", "after learning", *map(_heading, results.tasks)], rows)


def by_class(results: Results, architecture: str) -> list[Table]:
    groups, tables = results.groups(architecture), []
    for index in some_tasks(len(results.tasks)):
        task = results.tasks[index]
        columns = {} if index else {"before": (next(iter(groups.values())), 0)}
        columns |= {label: (entries, len(results.tasks) - 1) for label, entries in groups.items()}
        rows = [
            [name, *(_iou(entries, after, index, row) for entries, after in columns.values())]
            for row, name in enumerate(task.classes)
        ]
        tables += [Table(f"IoU by class: {task.name}", ["class", *columns], rows)] if rows else []
    return tables


def some_tasks(count: int) -> list[int]:
    """All tasks or, of many, the first, middle and last."""
    return list(range(count)) if count <= MOST_COLUMNS else [0, count // 2, count - 1]


def _heading(task: TaskFacts) -> str:
    return f"{task.name}, {task.measure} {'↓' if task.is_error else '↑'}"


def _reached(entries: list[Entry], after: int) -> list[Entry]:
    return [entry for entry in entries if len(entry.outcome.scores) > after]


def _scores(results: Results, entries: list[Entry], after: int, task: int) -> str:
    if task > after:
        return ""
    values = (entry.outcome.scores[after][task].value for entry in _reached(entries, after))
    return spread(values, 3 if results.tasks[task].is_error else 1)


def _iou(entries: list[Entry], after: int, task: int, row: int) -> str:
    return spread(entry.outcome.scores[after][task].class_iou[row] for entry in _reached(entries, after))


def _summaries(entries: list[Entry], names: list[str]) -> list[str]:
    return [spread(entry.summary.get(name) for entry in entries) for name in names]
