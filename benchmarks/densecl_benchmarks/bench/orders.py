"""Scores along a sequence of tasks, and how they depend on its order."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from .figures import TEXT
from .results import Entry, Results
from .tables import Table, spread

Orders = Mapping[str, Results]
CURVES: dict[str, Callable[[Sequence[float]], float]] = {
    "first task": lambda row: row[0],
    "current task": lambda row: row[-1],
    "earlier tasks, mean": lambda row: statistics.fmean(row[:-1]) if row[:-1] else np.nan,
}


def _curve(entry: Entry, name: str) -> list[float]:
    return [CURVES[name]([score.value for score in row]) for row in entry.outcome.scores]


def _finished(results: Results, architecture: str) -> dict[str, list[Entry]]:
    groups = results.groups(architecture).items()
    return {label: [each for each in entries if not each.outcome.diverged] for label, entries in groups}


def curves(orders: Orders, architecture: str) -> Figure:
    """A colour for each method and a line style for each order. The band is the standard deviation over seeds."""
    tasks = next(iter(orders.values())).tasks
    names = list(CURVES)[: 3 if len({task.measure for task in tasks}) == 1 else 1]
    figure = Figure(figsize=(3.4 * len(names) + 2.2, 3.6), layout="constrained")
    panels, lines = figure.subplots(1, len(names), sharey=True, squeeze=False)[0], {}
    steps = np.arange(1, len(tasks) + 1)
    for axes, name in zip(panels, names, strict=True):
        for number, (order, results) in enumerate(orders.items()):
            for index, (label, entries) in enumerate(_finished(results, architecture).items()):
                if entries:
                    values, colour = np.array([_curve(each, name) for each in entries]), f"C{index}"
                    mean, deviation = values.mean(0), values.std(0, ddof=min(1, len(values) - 1))
                    style = ["-", "--", ":", "-."][number % 4]
                    [lines[f"{label}, {order}" if order else label]] = axes.plot(steps, mean, style, color=colour)
                    axes.fill_between(steps, mean - deviation, mean + deviation, color=colour, alpha=0.12, linewidth=0)
        axes.set(title=name, xlabel="tasks learned")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(tasks[0].measure)
    legend = figure.legend(lines.values(), lines, loc="outside right upper", frameon=False, fontsize=7)
    for text in legend.get_texts():
        text.set(**TEXT)
    return figure


def comparison(orders: Orders, architecture: str) -> Table:
    """Each order's score on earlier tasks, as the mean over the run. The asymmetry is paired by seed."""
    means: dict[str, dict[str, dict[int, float]]] = {}
    for order, results in orders.items():
        for label, entries in _finished(results, architecture).items():
            found = {each.seed: statistics.fmean(_curve(each, "earlier tasks, mean")[1:]) for each in entries}
            means.setdefault(label, {})[order] = found
    first, *others = orders
    digits = 3 if orders[first].tasks[0].is_error else 1
    rows = []
    for label, by_order in means.items():
        base = by_order[first]
        gaps = ([base[seed] - value for seed, value in by_order[each].items() if seed in base] for each in others)
        rows.append(
            [label, *(spread(each, digits) for each in [*(seeds.values() for seeds in by_order.values()), *gaps])]
        )
    header = ["method", *orders, *(f"asymmetry: {first} − {each}" for each in others)]
    return Table("Earlier tasks, by order", header, rows)
