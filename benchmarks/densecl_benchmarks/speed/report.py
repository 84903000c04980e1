"""Comparisons as tables and as JSON."""

import dataclasses
import json
import platform
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from densecl import DenseCLError

from .timing import Comparison


def show(comparison: Comparison, console: Console) -> None:
    figures = [Column(name, justify="right") for name in ("best ms", "median ms", "extra peak MB")]
    title = f"{comparison.suite} on {comparison.device}: {comparison.case}"
    table = Table("", *figures, title=title, title_justify="left", box=box.SIMPLE, min_width=len(title))
    for name, result in comparison.results.items():
        peak = "" if result.extra_peak_mb is None else f"{result.extra_peak_mb:,.0f}"
        table.add_row(name, f"{result.best_ms:,.2f}", f"{result.median_ms:,.2f}", peak)
    console.print(table)
    for name, ratio in comparison.ratios.items():
        console.print(f"{ratio:8.2f}  {name}", soft_wrap=True)
    console.print()


def save(comparisons: list[Comparison], path: Path) -> None:
    machine = {
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    results = {"format": 1, "machine": machine, "comparisons": list(map(dataclasses.asdict, comparisons))}
    try:
        path.write_text(json.dumps(results, indent=2) + "\n")
    except OSError as error:
        raise DenseCLError(f"Could not write {path}: {error}") from error
