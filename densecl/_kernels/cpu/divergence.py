"""The softmax divergence and its gradient, one cache-sized tile of pixels at a time.

A *place* is (address, image stride, channel stride, pixel stride), with the strides in elements.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .intrinsics import EXP_LIMIT, compiled, exp, floats, inlined, log, prefer_wide_vectors
from .threads import in_parallel

TILE = 2**16  # logits of each network
# While every sum of exponentials is in this range, the clamp in `exp` changes nothing that float32 can show.
LOWEST_SUM, HIGHEST_SUM = np.float32(np.exp(-20)), np.float32(np.exp(25))


def softmax_divergence(
    student: Tensor,
    teacher: Tensor,
    weights: Tensor | None,
    temperature: float,
    gradient: Tensor | None,
    scale: float | Tensor,
) -> Tensor:
    total = in_parallel(
        _with_scratch,
        4 * student.numel(),  # each takes about as long as four of the quadratic's
        tuple(student.shape),
        *((0, 0, 0, 0) if each is None else (each.data_ptr(), *each.stride()) for each in (student, teacher, gradient)),
        0 if weights is None else weights.data_ptr(),
        np.float32(1 / temperature),
        np.float32(scale),
    )
    return torch.scalar_tensor(total, dtype=torch.float32, device="cpu")


def _with_scratch(part: int, parts: int, shape: tuple[int, int, int], *arguments: Any) -> float:
    _, channels, pixels = shape
    width = min(pixels, max(16, min(TILE // channels, 2048) // 16 * 16))
    scratch = torch.empty(2 * channels + 8, width, dtype=torch.float32, device="cpu")
    # By address, since Numba would count references to each of an array's rows.
    total: float = _divergence(part, parts, shape, scratch.data_ptr(), width, *arguments)
    return total


@inlined
def _row(place: Any, image: int, channel: int, start: int, count: int) -> Any:
    """The memory that spans one channel of `count` pixels."""
    return floats(place[0], image * place[1] + channel * place[2] + start * place[3], (count - 1) * place[3] + 1)


@inlined
def _adjacent(place: Any, image: int, channel: int, start: int, count: int, spare: Any) -> Any:
    """One channel of `count` pixels side by side: where they are, or gathered into `spare`."""
    row = _row(place, image, channel, start, count)
    if place[3] == 1:
        return row
    for i in range(count):
        spare[i] = row[np.uint64(i * place[3])]
    return spare


@inlined
def _find_highest(highest: Any, place: Any, image: int, channels: int, start: int, count: int, spare: Any) -> None:
    highest[:] = -np.inf
    for channel in range(channels):
        row = _adjacent(place, image, channel, start, count, spare)
        for i in range(count):
            highest[i] = row[i] if row[i] > highest[i] else highest[i]


@compiled
def _divergence(
    part: int,
    parts: int,
    shape: tuple[int, int, int],
    scratch: int,
    width: int,
    student: Any,
    teacher: Any,
    gradient: Any,
    weights: int,
    coldness: np.float32,
    scale: np.float32,
) -> float:
    prefer_wide_vectors()
    images, channels, pixels = shape
    tiles = -(-pixels // width)
    our_top, their_top, our_sum, their_sum, gap, our_spare, their_spare, ones = [
        floats(scratch, (2 * channels + row) * width, width) for row in range(8)
    ]
    ones[:] = 1
    total = 0.0
    for index in range(images * tiles * part // parts, images * tiles * (part + 1) // parts):
        image, start = index // tiles, index % tiles * width
        count = min(width, pixels - start)
        our_top[:], their_top[:] = 0, 0
        # Usual logits need no shift, which saves a pass and lets the arithmetic hide the wait for memory.
        for shifted in (False, True):
            if shifted:
                _find_highest(our_top, student, image, channels, start, count, our_spare)
                _find_highest(their_top, teacher, image, channels, start, count, their_spare)
            our_sum[:], their_sum[:], gap[:] = 0, 0, 0
            for channel in range(channels):
                our_row = _adjacent(student, image, channel, start, count, our_spare)
                their_row = _adjacent(teacher, image, channel, start, count, their_spare)
                ours, theirs = (
                    floats(scratch, 2 * channel * width, count),
                    floats(scratch, (2 * channel + 1) * width, count),
                )
                for i in range(count):
                    our, their = (our_row[i] - our_top[i]) * coldness, (their_row[i] - their_top[i]) * coldness
                    ours[i], theirs[i] = our_exp, their_exp = exp(our), exp(their)
                    our_sum[i] += our_exp
                    their_sum[i] += their_exp
                    gap[i] += np.float32(0) if their < -EXP_LIMIT else their_exp * (their - our)
            usual = True
            for i in range(count):
                usual &= (our_sum[i] > LOWEST_SUM) & (our_sum[i] < HIGHEST_SUM)
                usual &= (their_sum[i] > LOWEST_SUM) & (their_sum[i] < HIGHEST_SUM)
            if usual:
                break
        weight = floats(weights, image * pixels + start, count) if weights else ones
        subtotal = np.float32(0)
        for i in range(count):
            subtotal += weight[i] * (gap[i] / their_sum[i] + log(our_sum[i] / their_sum[i]))
            our_sum[i], their_sum[i] = weight[i] * scale / our_sum[i], weight[i] * scale / their_sum[i]
        total += float(subtotal)
        for channel in range(channels if gradient[0] else 0):
            ours, theirs = (
                floats(scratch, 2 * channel * width, count),
                floats(scratch, (2 * channel + 1) * width, count),
            )
            output = _row(gradient, image, channel, start, count)
            slopes = output if gradient[3] == 1 else our_spare
            for i in range(count):
                slopes[i] = ours[i] * our_sum[i] - theirs[i] * their_sum[i]
            for i in range(count if gradient[3] != 1 else 0):
                output[np.uint64(i * gradient[3])] = slopes[i]
    return total
