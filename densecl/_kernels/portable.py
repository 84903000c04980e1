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
    """Each operation takes a bundle of blocks, so their number follows the weights' size and not their tensors'."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = [(term.weight, importance_of(term), term.anchor) for term in terms]
        self._bundles = list(_bundles(self._terms))

    def value(self) -> Tensor:
        sums = [self._terms[0][2].new_zeros(())]
        for weights, importances, anchors in self._bundles:
            squares = torch.foreach.sub(weights, anchors)
            torch.foreach.mul_(squares, squares)
            torch.foreach.mul_(squares, importances)
            sums += torch.foreach.norm(squares, ord=1) if len(squares) > 1 else [squares[0].sum()]
        return torch.stack(sums).sum()

    def gradient(self, outputs: Sequence[Tensor], add: Sequence[bool], scale: Tensor) -> None:
        if fresh := [output for output, adding in zip(outputs, add, strict=True) if not adding]:
            torch.foreach.zero_(fresh)
        rows = [(*term, output) for term, output in zip(self._terms, outputs, strict=True)]
        for weights, importances, anchors, targets in _bundles(rows):
            offsets = torch.foreach.sub(weights, anchors)
            torch.foreach.mul_(offsets, scale.to(offsets[0].device))
            torch.foreach.addcmul_(targets, offsets, importances)


def _bundles(rows: Sequence[tuple[Tensor, ...]]) -> Iterator[list[list[Tensor]]]:
    """The columns of runs of blocks that are together no larger than one block may be."""
    bundle: list[tuple[Tensor, ...]] = []
    size = 0
    for block in (each for row in rows if row[0].numel() for each in blocks(*row)):
        if bundle and size + block[0].numel() > block_size(block[0]):
            yield list(map(list, zip(*bundle, strict=True)))
            bundle, size = [], 0
        bundle.append(block)
        size += block[0].numel()
    if bundle:
        yield list(map(list, zip(*bundle, strict=True)))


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
