"""Running a compiled loop on as many threads as torch uses."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

LEAST_A_THREAD = 2**17  # elements: less is done before another thread wakes


def in_parallel(loop: Callable[..., float], elements: int, *arguments: Any) -> float:
    """The sum of `loop(part, parts, *arguments)` over the parts."""
    parts = max(1, min(torch.get_num_threads(), elements // LEAST_A_THREAD))
    others = [_pool(os.getpid()).submit(loop, part, parts, *arguments) for part in range(1, parts)]
    try:
        first = loop(0, parts, *arguments)
    finally:  # the other threads hold addresses, so they must end before the tensors can
        rest = sum(other.result() for other in others)
    return first + rest


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One a process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="densecl")
