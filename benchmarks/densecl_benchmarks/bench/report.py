"""One HTML page that needs no other file."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec
import numpy as np
from matplotlib.figure import Figure

from ..data import TaskData
from ..storage import replacing
from . import figures, orders, tables
from .results import Results

Part = tables.Table | dict[str, str]
Predictions = Mapping[tuple[str, str], Mapping[str, np.ndarray]]  # by architecture and method, then by task


class Experiment(NamedTuple):
    """The runs of one order of the tasks."""

    results: Results
    tasks: Sequence[TaskData]
    predictions: Predictions


def write(experiments: Mapping[str, Experiment], path: Path) -> None:
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    by_order = {order: each.results for order, each in experiments.items()}
    results, sections = next(iter(by_order.values())), {}
    for name in results.architectures:
        if len(results.tasks) > 2 or len(by_order) > 1:
            along: list[Part] = [orders.comparison(by_order, name)] if len(by_order) > 1 else []
            sections[f"{name}, along the tasks"] = [*along, _picture("Curves", orders.curves(by_order, name))]
        for order, experiment in experiments.items():
            sections[f"{name}, {order}" if order else name] = _parts(name, *experiment)
    page = template.render(results=results, recipe=msgspec.structs.asdict(results.recipe), sections=sections)
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")


def _parts(name: str, results: Results, tasks: Sequence[TaskData], predictions: Predictions) -> list[Part]:
    parts: list[Part] = [tables.summary(results, name), _picture("Trade-off", figures.trade_off(results, name))]
    parts += [shares] if (shares := tables.shares(results, name)).rows else []
    parts += [tables.transfer(results, name), tables.task_by_task(results, name), *tables.by_class(results, name)]
    own = {label: found for (architecture, label), found in predictions.items() if architecture == name}
    for data in (tasks[index] for index in tables.some_tasks(len(tasks))):
        figure = figures.side_by_side(data, {label: own[label][data.task.name] for label in own})
        parts.append(_picture(f"Predictions after the last task: {data.task.name}", figure))
    return parts


def _picture(title: str, figure: Figure) -> dict[str, str]:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return {"title": title, "source": f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"}
