"""`densecl demo`: daytime segmentation, then night-time depth, by fine-tuning and with densecl."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import densecl

from . import scenes
from .data import Samples
from .evaluation import predict, score
from .scenario import Recipe
from .training import Training, make_optimizer

HEADS = {"classes": "head"}
RECIPE = Recipe(size=(scenes.HEIGHT, scenes.WIDTH))
EXAMPLES = 4
PALETTE = ListedColormap(["#9ecae1", "#74a965", "#d6452f", "#f2b134", "#7b4fa3"])


class SmallUNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(3, 16, 1), _block(16, 32, 2), _block(32, 48, 2), _block(48, 64, 2)])
        self.up = nn.ModuleList([_block(64 + 48, 48, 1), _block(48 + 32, 32, 1), _block(32 + 16, 16, 1)])
        self.head = nn.Conv2d(16, classes, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(features := block(features))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            features = block(torch.cat([F.interpolate(features, scale_factor=2), skip], 1))
        scores: Tensor = self.head(features)
        return scores


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def run(picture: Path, steps: int, seed: int) -> None:
    day, day_val = scenes.generate(400, scenes.DAY, seed).masks, scenes.generate(100, scenes.DAY, seed + 1).masks
    night = scenes.generate(400, scenes.NIGHT, seed + 2).depth
    night_val = scenes.generate(100, scenes.NIGHT, seed + 3).depth
    torch.manual_seed(seed)
    model = SmallUNet(len(scenes.CLASSES))
    first = densecl.wrap(model, HEADS, trained=False)
    Training(first, {"classes": day}, make_optimizer(first, "adamw", 5e-3), steps, RECIPE, seed).run("Day")
    learners = {
        "before": first,
        "fine-tuning": densecl.wrap(copy.deepcopy(model), HEADS, regularizers=(), norm="live"),
        "densecl": densecl.wrap(copy.deepcopy(model), HEADS),
    }
    for name, cl in list(learners.items())[1:]:
        torch.manual_seed(seed)
        cl.consolidate(batch.tensors() for batch in day.batches(RECIPE.batch))
        cl.add_head("depth", 1, kind="regression")
        Training(cl, {"depth": night}, make_optimizer(cl, "adamw", 5e-3), steps, RECIPE, seed).run(f"Night, {name}")
    Console().print(_table(learners, day_val, night_val))
    try:
        _figure(learners, day_val, night_val).savefig(picture, dpi=110)
    except (OSError, ValueError) as error:
        raise densecl.DenseCLError(f"Could not write {picture}: {error}") from error
    print(f"Wrote {picture}")


def _table(learners: dict[str, densecl.Learner], day: Samples, night: Samples) -> Table:
    table = Table("", "old task: mIoU ↑", "kept", "new task: depth error ↓", title="Day segmentation, then night depth")
    ious = {name: score(cl, "classes", day).value for name, cl in learners.items()}
    for name, cl in learners.items():
        error = f"{score(cl, 'depth', night).value:.3f}" if "depth" in cl.heads else ""
        table.add_row(name, f"{ious[name]:.1f}", f"{ious[name] / ious['before']:.0%}", error)
    return table


def _figure(learners: dict[str, densecl.Learner], day: Samples, night: Samples) -> Figure:
    as_mask = {"cmap": PALETTE, "vmin": 0, "vmax": PALETTE.N - 1, "interpolation": "nearest"}
    as_depth = {"cmap": "magma_r", "vmin": 1, "vmax": scenes.FAR}
    columns: list[tuple[str, Any, dict]] = []
    for title, head, samples, style in [("old task", "classes", day, as_mask), ("new task", "depth", night, as_depth)]:
        few = samples[:EXAMPLES]
        columns += [(title, few.images[few.rows], {}), ("truth", few.labels(), style)]
        columns += [(name, predict(cl, head, few)[0], style) for name, cl in learners.items() if head in cl.heads]
    figure = Figure(figsize=(1.5 * len(columns), 1.2 * EXAMPLES + 0.2), layout="constrained")
    for axes, (title, values, style) in zip(figure.subplots(EXAMPLES, len(columns)).T, columns, strict=True):
        axes[0].set_title(title)
        for cell, shown in zip(axes, values, strict=True):
            cell.imshow(shown, **style)
            cell.set_axis_off()
    return figure
