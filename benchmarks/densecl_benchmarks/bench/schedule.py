"""Which runs a method needs, and which process does them."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console

from ..storage import claimed
from . import report, tables
from .options import Options
from .rates import Start
from .results import Entry, Results
from .run import Run

Starts = Sequence[Start]


def run_all(starts: Starts, results: Results, options: Options, folder: Path, console: Console) -> report.Predictions:
    pictured: dict[tuple[str, str], Run] = {}
    for start in starts:
        for run, entry in _seeds(start, results, options):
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

    first = options.seeds[0]
    trials = [start.trial(rate, first) for start in starts for rate in start.rates() if start.rates()[1:]]
    seeded = [dataclasses.replace(start.run, seed=seed) for start in starts for seed in options.seeds]
    alone = slice(options.weights is not None, None if options.forward_transfer else 1)
    firsts = [run.alone(run.tasks[0]) for run in trials if options.weights is None]
    deal([*firsts, *(run.alone(task) for run in seeded for task in run.tasks[alone])])
    deal(trials)
    best = [dataclasses.replace(start.run, rate=start.choose(first, results)[0]) for start in starts]
    deal(dataclasses.replace(run, seed=seed) for run in best for seed in options.seeds)


def _seeds(start: Start, results: Results, options: Options) -> Iterator[tuple[Run, Entry]]:
    """The first seed chooses the learning rate for all."""
    rate, tried = start.choose(options.seeds[0], results)
    for seed in dict.fromkeys(options.seeds):
        run = dataclasses.replace(start.run, rate=rate, seed=seed)
        entry = _entry(run, start.label, options)
        if seed == options.seeds[0]:
            entry.tried = {f"{each:.2g}": [row[-1].value for row in tried[each].scores[1:]] for each in tried}
        yield run, entry


def _entry(run: Run, name: str, options: Options) -> Entry:
    outcome = run.outcome(f"{name}, rate {run.rate:.2g}, seed {run.seed}")
    checkpoint = None if outcome.diverged else run.checkpoint.relative_to(options.out).as_posix()
    entry = Entry(str(run.architecture), name, run.method.balance, run.seed, run.rate, checkpoint, outcome)
    if options.forward_transfer:
        later = [run.alone(task).outcome(f"alone, seed {run.seed}").scores[0][0].value for task in run.tasks[1:]]
        entry.alone = [outcome.scores[0][0].value, *later]
    return entry


def _line(entry: Entry) -> str:
    figures = [f"{name} {tables.spread([entry.summary.get(name)])}%" for name in ("kept", "learned")]
    outcome = "diverged" if entry.outcome.diverged else f"{', '.join(figures)}; {entry.checkpoint}"
    return f"{entry.architecture}, {entry.label}, seed {entry.seed}: {outcome}"
