"""The quadratic penalty for float32 on the CPU: one call a pass for all tensors, compiled by Numba and cached."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from .contract import Term
from .portable import softmax_divergence

__all__ = ["Quadratic", "softmax_divergence"]

RUN = 2**14  # elements summed in float32 before the sum is widened
# A core keeps more reads in flight when it works on several places in turn.
PLACES, PIECE = 2, 1024
LEAST_A_THREAD = 2**20  # elements: less is done before another thread wakes
inlined = numba.njit(inline="always", error_model="numpy")
# Sums may be reordered, which lets LLVM use vectors. NaN and infinity keep their meaning.
compiled = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


class Quadratic:
    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms  # keeps the addresses valid
        sizes = [term.weight.numel() for term in terms]
        runs = [
            (index, start, min(RUN, size - start)) for index, size in enumerate(sizes) for start in range(0, size, RUN)
        ]
        self._elements, self._runs = sum(sizes), np.array(runs or [(0, 0, 0)])  # a rank's shards may be empty
        self._ends = self._runs[:, 2].cumsum()
        self._addresses = np.array([[0 if each is None else each.data_ptr() for each in term] for term in terms])
        self._ones = np.ones(RUN, np.float32)

    def value(self) -> Tensor:
        total = _in_parallel(_value, self._elements, self._runs, self._ends, self._addresses, self._ones.ctypes.data)
        return torch.scalar_tensor(total, dtype=torch.float32, device="cpu")

    def gradient(self, outputs: Sequence[Tensor], add: Sequence[bool], scale: Tensor) -> None:
        tables = self._runs, self._ends, self._addresses, self._ones.ctypes.data
        targets = np.fromiter(map(Tensor.data_ptr, outputs), np.int64, len(outputs))
        _in_parallel(_gradient, self._elements, *tables, targets, np.array(add), np.float32(scale.item()))


def _in_parallel(loop: Callable[..., float], elements: int, *arguments: Any) -> float:
    """The sum of `loop(part, parts, *arguments)` over the parts, on as many threads as torch uses."""
    parts = max(1, min(torch.get_num_threads(), elements // LEAST_A_THREAD))
    others = [_pool(os.getpid()).submit(loop, part, parts, *arguments) for part in range(1, parts)]
    try:
        return loop(0, parts, *arguments) + sum(each.result() for each in others)
    finally:
        wait(others)  # they write to the caller's memory


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One a process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="densecl")


@intrinsic
def _float_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@inlined
def floats(address: int, start: int, count: int) -> Any:
    """`count` float32 values from index `start` of the array at `address`."""
    return numba.carray(_float_pointer(address + 4 * start), count)


@inlined
def _share(ends: Any, part: int, parts: int) -> Any:
    """The runs that make up one thread's equal share of the elements."""
    first = np.searchsorted(ends, ends[-1] * part // parts, side="right")
    return range(first, np.searchsorted(ends, ends[-1] * (part + 1) // parts, side="right"))


@inlined
def _operands(addresses: Any, ones: int, term: int, start: int) -> tuple[int, int, int]:
    importance = addresses[term, 1] + 4 * start if addresses[term, 1] else ones
    return addresses[term, 0] + 4 * start, importance, addresses[term, 2] + 4 * start


@inlined
def _piece_value(operands: Any, start: int, count: int) -> Any:
    weight, importance, anchor = (
        floats(operands[0], start, count),
        floats(operands[1], start, count),
        floats(operands[2], start, count),
    )
    total = np.float32(0)
    for i in range(count):
        total += importance[i] * (weight[i] - anchor[i]) * (weight[i] - anchor[i])
    return total


@inlined
def _piece_gradient(operands: Any, target: int, add: bool, scale: Any, start: int, count: int) -> None:
    weight, importance, anchor = (
        floats(operands[0], start, count),
        floats(operands[1], start, count),
        floats(operands[2], start, count),
    )
    output = floats(target, start, count)
    for i in range(count):
        output[i] = (output[i] if add else np.float32(0)) + scale * importance[i] * (weight[i] - anchor[i])


@compiled
def _value(part: int, parts: int, runs: Any, ends: Any, addresses: Any, ones: int) -> float:
    total = 0.0
    for run in _share(ends, part, parts):
        operands, count = _operands(addresses, ones, runs[run, 0], runs[run, 1]), runs[run, 2]
        apart = count // (PLACES * PIECE) * PIECE
        subtotal = _piece_value(operands, PLACES * apart, count - PLACES * apart)
        for start in range(0, apart, PIECE):
            for place in range(PLACES):
                subtotal += _piece_value(operands, start + place * apart, PIECE)
        total += subtotal
    return total


@compiled
def _gradient(
    part: int, parts: int, runs: Any, ends: Any, addresses: Any, ones: int, targets: Any, add: Any, scale: Any
) -> float:
    for run in _share(ends, part, parts):
        term, count = runs[run, 0], runs[run, 2]
        operands, target = _operands(addresses, ones, term, runs[run, 1]), targets[term] + 4 * runs[run, 1]
        adding, apart = add[term], count // (PLACES * PIECE) * PIECE
        for start in range(0, apart, PIECE):
            for place in range(PLACES):
                _piece_gradient(operands, target, adding, scale, start + place * apart, PIECE)
        _piece_gradient(operands, target, adding, scale, PLACES * apart, count - PLACES * apart)
    return 0.0
