"""Timing contenders in turn, and measuring their peak memory."""

import ctypes
import gc
import platform
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from densecl import DenseCLError

Contender = Callable[[], object]
LEAST_SECONDS = 5.0  # quick contenders get more rounds, which steadies their best time
MOST_ROUNDS = 200


@dataclass(frozen=True)
class Settings:
    device: torch.device
    models: list[str]
    rounds: int
    small: bool
    compiled: bool


@dataclass(frozen=True)
class Result:
    best_ms: float
    median_ms: float
    extra_peak_mb: float | None


@dataclass
class Comparison:
    suite: str
    case: str
    device: str
    results: dict[str, Result]
    ratios: dict[str, float] = field(default_factory=dict)

    def time_ratio(self, over: str, under: str) -> None:
        if over in self.results and under in self.results:
            self.ratios[f"time, {over} / {under}"] = self.results[over].best_ms / self.results[under].best_ms

    def memory_ratio(self, over: str, under: str) -> None:
        top, bottom = self.results[over].extra_peak_mb, self.results[under].extra_peak_mb
        if top is not None and bottom:
            self.ratios[f"extra peak memory, {over} / {under}"] = top / bottom


def race(
    suite: str, case: str, contenders: Mapping[str, Contender], settings: Settings, *, quick: bool = False
) -> Comparison:
    """Run every contender once a round, so that a slow spell of the machine hits them all.

    A `quick` race takes no more rounds than asked for, and does not measure memory.
    """
    device = settings.device
    for contender in contenders.values():
        contender()  # compilation and caches are not timed
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + (0 if settings.small or quick else LEAST_SECONDS)
    for done in range(max(MOST_ROUNDS, settings.rounds)):
        if done >= settings.rounds and time.perf_counter() > deadline:
            break
        for name in reversed(times) if done % 2 else times:  # so that none always follows the same one
            times[name].append(_milliseconds(contenders[name], device))
    results = {
        name: Result(min(taken), statistics.median(taken), None if quick else _extra_peak(contenders[name], device))
        for name, taken in times.items()
    }
    return Comparison(suite, case, device.type, results)


def check_same(name: str, found: list[Tensor], wanted: list[Tensor]) -> None:
    """A time counts only if the contender computes the same thing."""
    for ours, theirs in zip(found, wanted, strict=True):
        if not (error := float((ours - theirs).norm() / theirs.norm())) < 1e-3:
            raise DenseCLError(f"{name} differs from the reference by {error:.1e}, so its time would mean nothing.")


def host_waits(contender: Contender) -> int:
    """How often a call makes the host wait for the GPU."""
    with warnings.catch_warnings(record=True, action="always") as found:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            contender()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in found)


def _milliseconds(contender: Contender, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    contender()
    synchronize()
    return 1e3 * (time.perf_counter() - start)


def _extra_peak(contender: Contender, device: torch.device) -> float | None:
    """The most memory that one call needs on top of what is held before it, in MB."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contender()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = _status("VmHWM")
    contender()
    return (_status("VmHWM") - before) / 1e6


def resident_mb() -> float | None:
    return _status("VmRSS") / 1e6 if platform.system() == "Linux" else None


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
