"""The fused loops as torch operations on blocks, for any device, type and layout."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from densecl._common.tensors import widened

from .contract import Term

Divergence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def block_size(tensor: Tensor) -> int:
    """Elements a block: what a CPU keeps in cache, or enough to keep an accelerator busy."""
    return 2**17 if tensor.is_cpu else 2**22


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split tensors of one shape into matching views, each small enough to stay in the cache."""
    first, size = tensors[0], block_size(tensors[0])
    if first.numel() <= size:
        yield tensors
    elif len(first) == 1:
        yield from blocks(*(tensor[0] for tensor in tensors))
    else:
        rows = max(1, size * len(first) // first.numel())
        for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from blocks(*parts)


def importance_of(term: Term) -> Tensor:
    return term.anchor.new_ones(()).expand_as(term.anchor) if term.importance is None else term.importance


class Quadratic:
    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = [(term.weight, importance_of(term), term.anchor) for term in terms]

    def value(self) -> Tensor:
        sums = [
            (weight - anchor).square_().mul_(importance).sum()
            for term in self._terms
            for weight, importance, anchor in blocks(*term)
        ]
        return torch.stack(sums).sum()

    def gradient(self, outputs: Sequence[Tensor], add: Sequence[bool], scale: Tensor) -> None:
        for term, whole, adding in zip(self._terms, outputs, add, strict=True):
            for weight, importance, anchor, output in blocks(*term, whole):
                pull = (weight - anchor).mul_(importance).mul_(scale)
                if adding:
                    output.add_(pull)
                else:
                    output.copy_(pull)


def softmax_pixels(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's divergence, and its gradient."""
    ours, theirs = student.log_softmax(1), teacher.log_softmax(1)
    target = theirs.exp()
    return torch.where(target == 0, 0, target * (theirs - ours)).sum(1), ours.exp() - target


def sigmoid_pixels(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The same for one yes-or-no question a channel."""
    target = teacher.sigmoid()
    positive = target * (F.logsigmoid(teacher) - F.logsigmoid(student))
    negative = (-teacher).sigmoid() * (F.logsigmoid(-teacher) - F.logsigmoid(-student))
    return (positive + negative).sum(1), student.sigmoid() - target


def softmax_divergence(
    student: Tensor,
    teacher: Tensor,
    weights: Tensor | None,
    temperature: float,
    gradient: Tensor | None,
    scale: float | Tensor,
    pixels: Divergence = softmax_pixels,
) -> Tensor:
    count, channels, size = student.shape
    width = max(1, block_size(student) // channels)
    height = max(1, width // size)
    sums = []
    for top in range(0, count, height):
        for left in range(0, size, width):
            rows, columns = slice(top, top + height), slice(left, left + width)
            ours = widened(student[rows, :, columns])
            values, slopes = pixels(ours / temperature, teacher[rows, :, columns].to(ours.dtype) / temperature)
            if weights is not None:
                values, slopes = values * weights[rows, columns], slopes * weights[rows, None, columns]
            sums.append(values.sum())
            if gradient is not None:
                gradient[rows, :, columns] = slopes * scale
    return torch.stack(sums).sum()
