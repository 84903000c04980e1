"""Before and after: the scores, and one HTML page that needs no other file."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
import torch
from PIL import Image
from torch import Tensor

import densecl

from ..data.targets import VOID
from ..progress import shown
from .plan import Plan
from .record import Scores
from .scoring import Tally, predict
from .store import Entry
from .windows import Windows

PICTURED, WIDTH = 4, 320
_HUES = [matplotlib.colormaps[name](index, bytes=True)[:3] for name in ("tab20", "tab20b") for index in range(20)]
HUES = np.array(_HUES[::2] + _HUES[1::2], np.uint8)


@dataclass(frozen=True)
class Pictured:
    """`pictures` are data URLs by their titles, and `change` is the share of pixels that got another prediction."""

    name: str
    change: float
    pictures: dict[str, str]


@dataclass(frozen=True)
class Comparison:
    scores: Scores
    colours: list[str]
    pictured: list[Pictured]
    legend: dict[str, str]

    @property
    def share(self) -> float | None:
        """After over before, inverted for an error."""
        before, error = self.scores.before, "error" in self.scores.measure
        found = math.nan if before is None else densecl.metrics.ratio(self.scores.after, before, error=error)
        return None if math.isnan(found) else 100 * found


def compare(before: densecl.Learner, after: densecl.Learner, plan: Plan, head: str, windows: Windows) -> Comparison:
    learners = {"Before": before, "After": after} if head in before.heads else {"After": after}
    tallies, changes = {name: Tally(windows.labelling) for name in learners}, []

    def predictions(entry: Entry) -> dict[str, Tensor]:
        found = {name: predict(cl, head, windows, entry) for name, cl in learners.items()}
        return {"Labels": found["After"][1]} | {name: each[0] for name, each in found.items()}

    for entry in shown(windows.entries, "Scoring"):
        maps = predictions(entry)
        for name, tally in tallies.items():
            tally.add(maps[name], maps["Labels"])
        changes.append(float(_changed(maps).float().mean()))
    most = np.argsort(np.negative(changes), kind="stable")[:PICTURED]
    pictured, seen = [], set()
    for row in most:
        maps = predictions(entry := windows.entries[row])
        pictured.append(Pictured(entry.label, changes[row], _pictures(windows.arrays(entry)[0], maps, plan, head)))
        seen |= {own for each in maps.values() if not each.is_floating_point() for own in each.unique().tolist()}
    then, now = tallies.get("Before"), tallies["After"]
    old = then.by_class() if then else {}
    classes = [(_name(plan, head, windows, own), old.get(own), iou) for own, iou in now.by_class().items()]
    scores = Scores(head, now.measure, len(windows), then.value() if then else None, now.value(), classes)
    legend = {_name(plan, head, windows, own): _css(own) for own in sorted(seen)} if now.measure == "mIoU" else {}
    return Comparison(scores, list(map(_css, now.by_class())), pictured, legend)


def _name(plan: Plan, head: str, windows: Windows, own: int) -> str:
    if own == windows.labelling.background:
        return f"{plan.name(head, own)}, or any class not labelled"
    return "void" if own == VOID else plan.name(head, own)


def _colours(ids: np.ndarray) -> np.ndarray:
    return np.where(ids[..., None] == VOID, np.uint8(0), HUES[ids % len(HUES)])


def _css(own: int) -> str:
    return f"#{_colours(np.array(own)).tobytes().hex()}"


def _changed(maps: Mapping[str, Tensor]) -> Tensor:
    """For a new head, which has no earlier prediction, where it is wrong."""
    now, then = maps["After"], maps.get("Before", maps["Labels"])
    return (now - then).abs() > 0.1 * then.abs() if now.is_floating_point() else (now != then) & (then != VOID)


def _pictures(image: np.ndarray, maps: dict[str, Tensor], plan: Plan, head: str) -> dict[str, str]:
    if image.ndim == 4:  # the slice that changed most, across the volume's shortest axis
        axis = 2 - int(np.argmin(image.shape[2::-1]))
        place = int(_changed(maps).movedim(axis, 0).flatten(1).sum(1).argmax())
        image, maps = image.take(place, axis), {name: each.select(axis, place) for name, each in maps.items()}
    pictures = {"Image": _url(_visible(image), "jpeg")}
    if not maps["After"].ndim:
        return pictures | {f"{name}: {plan.name(head, int(each))}": "" for name, each in maps.items()}
    if not maps["After"].is_floating_point():
        return pictures | {name: _url(_colours(each.numpy()), "png") for name, each in maps.items()}
    far, scale = torch.nan_to_num(maps["Labels"]).max(), matplotlib.colormaps["magma_r"]
    return pictures | {
        name: _url(scale((each / far).numpy(), bytes=True)[..., :3], "jpeg") for name, each in maps.items()
    }


def _visible(image: np.ndarray) -> np.ndarray:
    """The first three bands, or the first in grey. Deep pixels are stretched."""
    image = image[..., [0, 1, 2] if image.shape[-1] > 2 else [0, 0, 0]]
    if image.dtype == np.uint8:
        return image
    values = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    low, high = np.quantile(values, [0.01, 0.99])
    return (255 * (values - low) / max(high - low, 1e-9)).clip(0, 255).astype(np.uint8)


def _url(pixels: np.ndarray, kind: str) -> str:
    picture, buffer = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    picture.thumbnail((WIDTH, WIDTH), Image.Resampling.NEAREST if kind == "png" else Image.Resampling.BILINEAR)
    picture.save(buffer, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_report(path: Path, title: str, comparisons: Mapping[str, Comparison], lines: Sequence[str]) -> None:
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = template.render(title=title, comparisons=comparisons, lines=lines, figure=figure)
    path.write_text(page, encoding="utf-8", errors="replace")


def figure(value: float | None, measure: str = "") -> str:
    return "–" if value is None else f"{value:.3f}" if "error" in measure else f"{value:.1f}"
