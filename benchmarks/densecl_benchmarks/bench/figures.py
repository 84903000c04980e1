"""The report's pictures."""

import statistics
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..data import TaskData
from ..data.samples import IGNORED
from .results import Entry, Results
from .run import examples

_HUES = [matplotlib.colormaps[name](index) for name in ("tab20", "tab20b") for index in range(20)]
PALETTE = np.array([(0.93, 0.93, 0.93, 1), *np.resize(_HUES[::2] + _HUES[1::2], (IGNORED - 1, 4)), (0, 0, 0, 1)])
TEXT: dict[str, Any] = {"parse_math": False}  # users' names stay text


def trade_off(results: Results, architecture: str) -> Figure:
    """Kept against learned: a point for each method, or a curve over its balances."""
    curves: dict[str, list[tuple[float | None, float, float]]] = {}
    for entries in results.groups(architecture).values():
        learned, kept = _mean(entries, "learned"), _mean(entries, "kept")
        if learned is not None and kept is not None:
            curves.setdefault(entries[0].method, []).append((entries[0].balance, learned, kept))
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = []
    for index, points in enumerate(curves.values()):
        _, x, y = zip(*sorted(points, key=lambda point: point[0] or 0), strict=True)
        lines += axes.plot(x, y, marker="os^Dv<>P"[index % 8], linestyle="-" if len(points) > 1 else "")
        for balance, *place in points:
            if balance is not None:
                axes.annotate(f"{balance:g}", (place[0], place[1]), (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="learned: new tasks, % of fine-tuning", ylabel="kept: old tasks, % of before")
    axes.grid(alpha=0.3)
    for text in figure.legend(lines, curves, loc="outside right upper", frameon=False).get_texts() if lines else ():
        text.set(**TEXT)
    return figure


def _mean(entries: list[Entry], name: str) -> float | None:
    values = [value for entry in entries if (value := entry.summary.get(name)) is not None]
    return statistics.fmean(values) if values else None


def side_by_side(data: TaskData, predictions: Mapping[str, np.ndarray]) -> Figure:
    """A few validation images, their targets, and each method's predictions."""
    samples = examples(data.val)
    images, truth = samples.images[samples.rows], samples.labels()
    columns = {"image": images, "truth": truth, **predictions}
    width = 1.6
    size = width * len(columns), width * len(images) * images.shape[1] / images.shape[2] + 0.5
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(images), len(columns), squeeze=False)
    for column, (title, values) in enumerate(columns.items()):
        grid[0, column].set_title(title.replace(", ", "\n"), fontsize=9, **TEXT)
        for axes, value, wanted in zip(grid[:, column], values, truth, strict=True):
            axes.set_axis_off()
            if column == 0:
                axes.imshow(value[..., :3] if value.shape[-1] > 2 else value[..., 0])
            elif data.task.kind == "classification":
                axes.text(0.5, 0.5, data.classes[value], ha="center", color="k" if value == wanted else "r", **TEXT)
            elif data.task.kind == "regression":
                axes.imshow(value, "magma_r", vmin=0, vmax=np.nan_to_num(truth).max())
            else:
                axes.imshow(PALETTE[value], interpolation="nearest")
    return figure
