"""The fused loops for float32 on the CPU, compiled by Numba on first use and cached on disk."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .contract import Term
from .intrinsics import VECTOR_MATH, exp, floats, inlined
from .threads import in_parallel

compiled = numba.njit(nogil=True, cache=True, fastmath=VECTOR_MATH, error_model="numpy")
RUN = 2**14  # elements summed in float32 before the sum is widened
TILE = 2**15  # logits of each network that stay in cache while their pixels are worked on


class Quadratic:
    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms  # keeps the addresses valid
        self._elements = sum(term.weight.numel() for term in terms)
        self._addresses = np.array([[0 if each is None else each.data_ptr() for each in term] for term in terms])
        self._runs = np.array(
            [
                (index, start, min(RUN, term.weight.numel() - start))
                for index, term in enumerate(terms)
                for start in range(0, term.weight.numel(), RUN)
            ]
        )
        self._runs = np.column_stack([self._runs, self._runs[:, 2].cumsum() - self._runs[:, 2]])

    def value(self) -> Tensor:
        total = in_parallel(_quadratic_value, self._elements, self._runs, self._addresses)
        return torch.tensor(total, dtype=torch.float32, device="cpu")

    def gradient(self, outputs: Sequence[Tensor], add: Sequence[bool], scale: Tensor) -> None:
        targets = np.array([output.data_ptr() for output in outputs])
        arguments = (self._runs, self._addresses, targets, np.array(add), np.float32(scale.item()))
        in_parallel(_quadratic_gradient, self._elements, *arguments)


@inlined
def _share(runs: Any, part: int, parts: int) -> Any:
    """The runs that make up one thread's equal share of the elements."""
    total = runs[-1, 3] + runs[-1, 2]
    first = np.searchsorted(runs[:, 3], total * part // parts)
    return runs[first : np.searchsorted(runs[:, 3], total * (part + 1) // parts)]


@compiled
def _quadratic_value(part: int, parts: int, runs: Any, addresses: Any) -> float:
    ones = np.ones(RUN, np.float32)
    total = 0.0
    for term, start, count, _ in _share(runs, part, parts):
        weight, anchor = floats(addresses[term, 0], start, count), floats(addresses[term, 2], start, count)
        importance = floats(addresses[term, 1], start, count) if addresses[term, 1] else ones
        subtotal = np.float32(0)
        for i in range(count):
            offset = weight[i] - anchor[i]
            subtotal += importance[i] * offset * offset
        total += float(subtotal)
    return total


@compiled
def _quadratic_gradient(
    part: int, parts: int, runs: Any, addresses: Any, targets: Any, add: Any, scale: np.float32
) -> float:
    ones = np.ones(RUN, np.float32)
    # Backwards, to begin with what the value's pass left in the cache.
    for term, start, count, _ in _share(runs, part, parts)[::-1]:
        weight, anchor = floats(addresses[term, 0], start, count), floats(addresses[term, 2], start, count)
        importance = floats(addresses[term, 1], start, count) if addresses[term, 1] else ones
        output = floats(targets[term], start, count)
        if add[term]:
            for i in range(count):
                output[i] += scale * importance[i] * (weight[i] - anchor[i])
        else:
            for i in range(count):
                output[i] = scale * importance[i] * (weight[i] - anchor[i])
    return 0.0


def softmax_divergence(
    student: Tensor,
    teacher: Tensor,
    weights: Tensor | None,
    temperature: float,
    gradient: Tensor | None,
    scale: float | Tensor,
) -> Tensor:
    places = [
        (0, 0, 0, 0) if each is None else (each.data_ptr(), *each.stride()) for each in (student, teacher, gradient)
    ]
    total = in_parallel(
        _softmax_divergence,
        8 * student.numel(),  # each takes about as long as eight of the quadratic's
        tuple(student.shape),
        *places,
        0 if weights is None else weights.data_ptr(),
        np.float32(1 / temperature),
        np.float32(scale),
    )
    return torch.tensor(total, dtype=torch.float32, device="cpu")


@inlined
def _row(place: Any, image: int, channel: int, start: int, count: int) -> Any:
    """The memory that spans one channel of `count` pixels, which lie `place[3]` apart."""
    return floats(place[0], image * place[1] + channel * place[2] + start * place[3], (count - 1) * place[3] + 1)


@inlined
def _load(tile: Any, highest: Any, place: Any, image: int, start: int, count: int) -> None:
    """Copy logits into `tile`, and find each pixel's highest."""
    highest[:count] = -np.inf
    step = place[3]
    for channel in range(len(tile)):
        source, row = _row(place, image, channel, start, count), tile[channel]
        if step == 1:
            for i in range(count):
                row[i] = source[i]
        else:
            for i in range(count):
                row[i] = source[np.uint64(i * step)]
        for i in range(count):
            highest[i] = row[i] if row[i] > highest[i] else highest[i]


@compiled
def _softmax_divergence(
    part: int,
    parts: int,
    shape: tuple[int, int, int],
    student: Any,
    teacher: Any,
    gradient: Any,
    weights: int,
    coldness: np.float32,
    scale: np.float32,
) -> float:
    images, channels, pixels = shape
    width = min(pixels, max(256, TILE // channels // 16 * 16))
    tiles = -(-pixels // width)
    ours, theirs = np.empty((channels, width), np.float32), np.empty((channels, width), np.float32)
    our_top, their_top, our_sum, their_sum, gap = np.empty((5, width), np.float32)
    ones = np.ones(width, np.float32)
    total = 0.0
    for index in range(images * tiles * part // parts, images * tiles * (part + 1) // parts):
        image, start = index // tiles, index % tiles * width
        count = min(width, pixels - start)
        _load(ours, our_top, student, image, start, count)
        _load(theirs, their_top, teacher, image, start, count)
        our_sum[:], their_sum[:], gap[:] = 0, 0, 0
        for channel in range(channels):
            our_row, their_row = ours[channel], theirs[channel]
            for i in range(count):
                our, their = (our_row[i] - our_top[i]) * coldness, (their_row[i] - their_top[i]) * coldness
                our_row[i], their_row[i] = exp(our), exp(their)
                our_sum[i] += our_row[i]
                their_sum[i] += their_row[i]
                gap[i] += np.float32(0) if their < np.float32(-60) else their_row[i] * (their - our)
        weight = floats(weights, image * pixels + start, count) if weights else ones
        for i in range(count):
            total += weight[i] * (gap[i] / their_sum[i] + np.log(our_sum[i] / their_sum[i]))
        if not gradient[0]:
            continue
        for i in range(count):
            our_sum[i], their_sum[i] = np.float32(1) / our_sum[i], np.float32(1) / their_sum[i]
            gap[i] = weight[i] * scale
        step = gradient[3]
        for channel in range(channels):
            output, our_row, their_row = _row(gradient, image, channel, start, count), ours[channel], theirs[channel]
            for i in range(count):
                our_row[i] = (our_row[i] * our_sum[i] - their_row[i] * their_sum[i]) * gap[i]
            if step == 1:
                for i in range(count):
                    output[i] = our_row[i]
            else:
                for i in range(count):
                    output[np.uint64(i * step)] = our_row[i]
    return total
