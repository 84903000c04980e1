"""The demo's picture: for each task, an input and what each model predicts."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor

from . import scenes

METHODS = ("before", "fine-tuned", "densecl")
PALETTE = ListedColormap(["#9ecae1", "#d9c9a8", "#f28e2b", "#2166ac", "#3b3b3b"])


class Row(NamedTuple):
    """One task. `predictions` are of `image`, and `scores` of all held-out scenes. Both are keyed by method."""

    task: str
    image: Tensor
    predictions: dict[str, Tensor]
    scores: dict[str, float]

    @property
    def is_depth(self) -> bool:
        return self.task == "depth"

    @property
    def heading(self) -> str:
        return "depth error ↓" if self.is_depth else f"{self.task} mIoU ↑"

    def text(self, method: str) -> str:
        return f"{self.scores[method]:.3f}" if self.is_depth else f"{100 * self.scores[method]:.1f}"


def draw(panels: dict[str, list[Row]]) -> Figure:
    figure = Figure(figsize=(6.2 * len(panels), 3.4), layout="constrained")
    [columns] = figure.subfigures(1, len(panels), squeeze=False, wspace=0.05)
    for panel, (title, rows) in zip(columns, panels.items(), strict=True):
        panel.suptitle(title, fontweight="bold")
        grid = panel.subplots(len(rows), 1 + len(METHODS), subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
        for cell, heading in zip(grid[0], ("input", *METHODS), strict=True):
            cell.set_title(heading)
        for (first, *cells), row, age in zip(grid, rows, ("old", "new"), strict=True):
            first.imshow((row.image.permute(1, 2, 0).numpy() + 1) / 2, interpolation="nearest")
            first.set_xlabel(f"{age}: {row.task}")
            for cell, method in zip(cells, METHODS, strict=True):
                _show(cell, row, method)
    return figure


def _show(cell: Axes, row: Row, method: str) -> None:
    if method not in row.predictions:
        cell.text(0.5, 0.5, "no such head", ha="center", va="center", color="grey")
    elif row.is_depth:
        cell.imshow(
            row.predictions[method][0].numpy(), cmap="magma_r", vmin=1, vmax=scenes.FAR, interpolation="nearest"
        )
        cell.set_xlabel(f"error {row.text(method)}")
    else:
        cell.imshow(
            row.predictions[method].argmax(0).numpy(), cmap=PALETTE, vmin=0, vmax=PALETTE.N - 1, interpolation="nearest"
        )
        cell.set_xlabel(f"mIoU {row.text(method)}")
