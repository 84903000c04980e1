"""`densecl speed`: what protection costs, side by side with its peers."""

import gc
from pathlib import Path

import torch
from rich.console import Console

import densecl

from . import avalanche_peer, bookkeeping, distillation, fisher, methods, penalty, report, scale, stacks, start, step
from .models import MODELS
from .timing import Comparison, Settings

SUITES = {
    suite.__name__.rpartition(".")[2]: suite
    for suite in (penalty, distillation, step, fisher, bookkeeping, methods, stacks, scale, start)
}


def run(
    suites: list[str] | None,
    models: list[str] | None,
    devices: list[str] | None,
    out: Path,
    *,
    rounds: int,
    small: bool,
    compiled: bool,
) -> None:
    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda"]
    choices = [("suite", suites, list(SUITES)), ("model", models, list(MODELS)), ("device", devices, available)]
    for what, chosen, known in choices:
        for name in chosen or ():
            densecl.check_choice(what, name, known)
    console = Console(markup=False, highlight=False)
    if not avalanche_peer.INSTALLED:
        console.print('Avalanche is left out, as it is not installed. In a clone: pip install ".[avalanche]"')
    comparisons: list[Comparison] = []
    for device in devices or available:
        settings = Settings(torch.device(device), models or list(MODELS), rounds, small, compiled)
        for name in suites or SUITES:
            torch.manual_seed(0)
            for comparison in SUITES[name].compare(settings):
                comparisons.append(comparison)
                report.show(comparison, console)
                report.save(comparisons, out)  # after each one, so that an interrupted run keeps its results
                gc.collect()
    if not comparisons:
        raise densecl.DenseCLError(f"The suites {suites} have no case for the models {models}.")
    console.print(f"Wrote {out}")
