"""What a program pays before its first step, in a new process."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator

from .timing import Comparison, Result, Settings

PROGRAM = """
import json, time
clock = [time.perf_counter()]
import torch
clock.append(time.perf_counter())
model = torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, 3) for _ in range(100)))
clock.append(time.perf_counter())
import densecl
clock.append(time.perf_counter())
densecl.wrap(model)
clock.append(time.perf_counter())
print(json.dumps([1e3 * (clock[end] - clock[end - 1]) for end in (1, 3, 4)]))
"""
PARTS = "import torch", "import densecl", "wrap"


def compare(settings: Settings) -> Iterator[Comparison]:
    if settings.device.type != "cpu":
        return
    runs = [json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM])) for _ in range(settings.rounds)]
    parts = zip(PARTS, zip(*runs, strict=True), strict=True)
    results = {name: Result(min(times), statistics.median(times), None) for name, times in parts}
    comparison = Comparison("start", "a network of 100 layers", "cpu", results)
    for name in PARTS[1:]:
        comparison.time_ratio(name, PARTS[0])
    yield comparison
