"""Which runs a method needs, and which process does them."""

import dataclasses
import itertools
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console

from ..storage import claimed
from . import report, tables
from .options import Options
from .results import Entry, Results
from .run import Run
from .scoring import ALL

Starts = Sequence[tuple[str, Run]]  # a run for each method and network, still without its seed and rate


def run_all(starts: Starts, results: Results, options: Options, folder: Path, console: Console) -> report.Predictions:
    pictured: dict[tuple[str, str], Run] = {}
    for label, start in starts:
        for run, entry in _seeds(start, label, results, options):
            results.add(entry)
            if not entry.outcome.diverged:
                pictured.setdefault((entry.architecture, entry.label), run)
            console.print(_line(entry), soft_wrap=True)
            with claimed(folder):
                results.write(folder)
    return {key: run.predictions() for key, run in pictured.items()}


def place() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun tells them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def take_a_share(starts: Starts, results: Results, options: Options) -> None:
    """Whole runs are dealt out, so they need no communication and give the same weights as in one process."""
    rank, ranks = place()

    def deal(runs: Iterable[Run]) -> None:
        for run in list({each.folder: each for each in runs}.values())[rank::ranks]:
            run.outcome(f"rank {rank}")

    seeded = [dataclasses.replace(start, seed=seed) for _, start in starts for seed in options.seeds]
    alone = slice(options.weights is not None, None if options.forward_transfer else 1)
    deal(run.alone(task) for run in seeded for task in run.tasks[alone])
    deal(dataclasses.replace(run, rate=rate) for run in seeded if run.seed == options.seeds[0] for rate in _rates(run))
    best = [next(_seeds(start, label, results, options))[0] for label, start in starts if options.seeds[1:]]
    deal(dataclasses.replace(run, seed=seed) for run in best for seed in options.seeds[1:])


def _seeds(start: Run, name: str, results: Results, options: Options) -> Iterator[tuple[Run, Entry]]:
    """The first seed tries each of the method's learning rates, and the others take its best."""
    rates = _rates(start)
    for seed in dict.fromkeys(options.seeds):
        runs = [dataclasses.replace(start, rate=rate, seed=seed) for rate in rates]
        entries = [_entry(run, name, options) for run in runs]
        run, best = max(zip(runs, entries, strict=True), key=lambda pair: _merit(pair[1], results))
        if len(entries) > 1:
            best.tried = {f"{entry.learning_rate:.2g}": entry.learned_scores()[1:] for entry in entries}
        rates = [run.rate]
        yield run, best


def _rates(run: Run) -> list[float]:
    first = run.method.trains == "together"
    return [run.architecture.learning_rate(run.recipe, first=first) * factor for factor in run.method.rates]


def _entry(run: Run, name: str, options: Options) -> Entry:
    outcome = run.outcome(f"{name}, rate {run.rate:.2g}, seed {run.seed}")
    checkpoint = None if outcome.diverged else run.checkpoint.relative_to(options.out).as_posix()
    entry = Entry(str(run.architecture), name, run.method.balance, run.seed, run.rate, checkpoint, outcome)
    if options.forward_transfer:
        later = [run.alone(task).outcome(f"alone, seed {run.seed}").scores[0][0].value for task in run.tasks[1:]]
        entry.alone = [outcome.scores[0][0].value, *later]
    return entry


def _merit(entry: Entry, results: Results) -> float:
    """Ranks like the product of the new tasks' scores, whatever their units; or like the mIoU of a grown head."""
    if entry.outcome.diverged:
        return -math.inf
    if ALL in (last := entry.outcome.scores[-1][0].measures):
        return last[ALL]
    shares = results.percentages(entry.learned_scores(), itertools.repeat(1.0))[1:]
    return statistics.fmean(math.log(share) if share > 0 else -1e9 for share in shares)


def _line(entry: Entry) -> str:
    figures = [f"{name} {tables.spread([entry.summary.get(name)])}%" for name in ("kept", "learned")]
    outcome = "diverged" if entry.outcome.diverged else f"{', '.join(figures)}; {entry.checkpoint}"
    return f"{entry.architecture}, {entry.label}, seed {entry.seed}: {outcome}"
