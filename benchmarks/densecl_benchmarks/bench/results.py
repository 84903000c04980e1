"""What the runs of one command add up to, and its JSON and CSV files."""

import csv
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from densecl import metrics

from ..evaluation import Score
from ..scenario import Recipe
from ..storage import replacing
from .methods import BASELINE, CONTROLS, JOINT_TRAINING
from .run import Outcome
from .scoring import ALL

GAIN = f"share of {JOINT_TRAINING}'s gain"


class TaskFacts(msgspec.Struct):
    name: str
    measure: str
    is_error: bool
    classes: list[str]
    training_images: int
    validation_images: int


class Entry(msgspec.Struct):
    """One run. `tried` has the new tasks' held-out scores at each rate, if this seed chose between several."""

    architecture: str
    method: str
    balance: float | None
    seed: int
    learning_rate: float
    checkpoint: str | None
    outcome: Outcome
    alone: list[float] = []
    tried: dict[str, list[float]] = {}
    summary: dict[str, float | None] = {}

    @property
    def label(self) -> str:
        return self.method if self.balance is None else f"{self.method}, balance {self.balance:g}"

    def learned_scores(self) -> list[float]:
        """Each task's score when it had just been learned."""
        return [row[-1].value for row in self.outcome.scores]


class Results(msgspec.Struct):
    title: str
    tasks: list[TaskFacts]
    recipe: Recipe
    validation: str
    device: str
    runs: list[Entry] = []
    format: int = 1

    def add(self, entry: Entry) -> None:
        self.runs.append(entry)
        for each in self.runs:
            each.summary = {} if each.outcome.diverged else self._summary(each)

    def groups(self, architecture: str) -> dict[str, list[Entry]]:
        """The seeds of each method."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.runs:
            if entry.architecture == architecture:
                groups.setdefault(entry.label, []).append(entry)
        return groups

    @property
    def architectures(self) -> list[str]:
        return list(dict.fromkeys(entry.architecture for entry in self.runs))

    def percentages(self, scores: Iterable[float], references: Iterable[float]) -> list[float]:
        parts = zip(scores, references, self.tasks, strict=False)
        return [100 * metrics.ratio(score, reference, error=task.is_error) for score, reference, task in parts]

    def _summary(self, entry: Entry) -> dict[str, float | None]:
        """In percent of each task's score when it was learned, so that IoUs and errors can be averaged."""
        learned = entry.learned_scores()
        matrix = [self.percentages((score.value for score in row), learned) for row in entry.outcome.scores]
        summary = {"kept": statistics.fmean(matrix[-1][:-1])}
        for other in self.runs:
            alike = (other.architecture, other.seed) == (entry.architecture, entry.seed)
            if alike and other.method in CONTROLS and not other.outcome.diverged:
                summary |= self._shares(entry, other)
        summary["forgetting"] = metrics.forgetting(matrix)
        summary["backward transfer"] = metrics.backward_transfer(matrix)
        if entry.alone:
            over_alone = [self.percentages((score.value for score in row), entry.alone) for row in entry.outcome.scores]
            summary["forward transfer"] = metrics.forward_transfer(over_alone, [100] * len(matrix))
        return {name: value if math.isfinite(value) else None for name, value in summary.items()}

    def _shares(self, entry: Entry, control: Entry) -> dict[str, float]:
        """Of the control's scores on the new tasks or, on a grown head, of its mIoU over all classes."""
        ours, theirs = entry.learned_scores(), control.learned_scores()
        share = statistics.fmean(self.percentages(ours, theirs)[1:])
        shares = {"learned": share} if control.method == BASELINE else {}
        if ALL in (last := entry.outcome.scores[-1][0].measures):
            share = 100 * metrics.ratio(last[ALL], control.outcome.scores[-1][0].measures[ALL], error=False)
        if control.method == JOINT_TRAINING and (before := entry.outcome.unlearned):
            gained, possible = (sum(each[1:]) - sum(before) for each in (ours, theirs))
            shares[GAIN] = 100 * gained / possible if possible else math.nan
        return shares | {f"share of {control.method}": share}

    def write(self, folder: Path) -> None:
        with replacing(folder / "results.json") as partial:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        with replacing(folder / "results.csv") as partial, partial.open("w", encoding="utf-8", newline="") as file:
            header = ["architecture", "method", "balance", "seed", "learning_rate", "after", "task", "measure", "value"]
            csv.writer(file).writerows([header, *(map(_as_text, row) for row in self._rows())])

    def _rows(self) -> Iterator[Sequence[object]]:
        for entry in self.runs:
            run = [entry.architecture, entry.method, entry.balance, entry.seed, entry.learning_rate]
            for after, row in zip(self.tasks, entry.outcome.scores, strict=False):
                for task, score in zip(self.tasks, row, strict=False):
                    yield from ([*run, after.name, task.name, *measure] for measure in _measures(task, score))
            yield from ([*run, self.tasks[-1].name, "", *measure] for measure in entry.summary.items())


def _measures(task: TaskFacts, score: Score) -> list[tuple[str, float | None]]:
    by_class = zip(task.classes, score.class_iou, strict=False)
    return [*score.measures.items(), *((f"IoU of {name}", iou) for name, iou in by_class)]


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
