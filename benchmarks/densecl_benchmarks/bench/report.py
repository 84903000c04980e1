"""One HTML page that needs no other file."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import msgspec
import numpy as np
from matplotlib.figure import Figure

from ..data import TaskData
from ..storage import replacing
from . import figures, tables
from .results import Results

Predictions = Mapping[tuple[str, str], Mapping[str, np.ndarray]]  # by architecture and method, then by task


def write(results: Results, tasks: Sequence[TaskData], predictions: Predictions, path: Path) -> None:
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    sections = [_section(results, name, tasks, predictions) for name in results.architectures]
    page = template.render(results=results, recipe=msgspec.structs.asdict(results.recipe), sections=sections)
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")


def _section(results: Results, name: str, tasks: Sequence[TaskData], predictions: Predictions) -> dict[str, object]:
    own = {label: found for (architecture, label), found in predictions.items() if architecture == name}
    pictures = {
        data.task.name: _embedded(figures.side_by_side(data, {label: own[label][data.task.name] for label in own}))
        for data in tasks
    }
    return {
        "name": name,
        "summary": tables.before_and_after(results, name),
        "trade_off": _embedded(figures.trade_off(results, name)),
        "tables": [tables.transfer(results, name), tables.task_by_task(results, name), *tables.by_class(results, name)],
        "pictures": pictures,
    }


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
