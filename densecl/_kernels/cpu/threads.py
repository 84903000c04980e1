"""Running a compiled loop on torch's own threads.

After each torch operation its OpenMP threads spin for some milliseconds, and would take the cores from any
threads of ours. So the loop is handed to them. Where torch has no GNU OpenMP, a thread pool stands in.
"""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from ..._compat import EXTENSION

LEAST_A_THREAD = 2**17  # elements: less is done before another thread wakes
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp = getattr(ctypes.CDLL(EXTENSION), "GOMP_parallel", None)


def in_parallel(loop: Callable[..., float], elements: int, *arguments: Any) -> float:
    """The sum of `loop(part, parts, *arguments)` over the parts. The loop must release the GIL."""
    threads = torch.get_num_threads()
    parts = min(threads, elements // LEAST_A_THREAD)
    if parts <= 1:
        return loop(0, 1, *arguments)
    waiting = iter(range(parts))
    sums = [math.nan] * parts
    errors: list[BaseException] = []

    def work(_: object = None) -> None:
        try:
            for part in waiting:
                sums[part] = loop(part, parts, *arguments)
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    if _openmp:
        _openmp(_Work(work), None, threads, 0)  # the whole team: a smaller one would end torch's other threads
    else:
        others = [_pool(os.getpid()).submit(work) for _ in range(1, parts)]
        work()
        wait(others)
    if errors:
        raise errors[0]
    return sum(sums)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One a process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="densecl")
