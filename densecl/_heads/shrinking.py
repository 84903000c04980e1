"""Taking classes out of a head's layers, and out of any tensor that is shaped like one of theirs."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.kinds.base import NOTHING, VOID
from densecl._heads.surgery import row_axis, set_vector_size, set_width


class Shrunk(NamedTuple):
    """A parameter or buffer that has taken the place of a larger one.

    Attributes:
        shape: Of the larger one.
        axes: Those that have lost rows.
        layout, kept: How rows belong to channels, and the channels that remain.
    """

    parameter: Tensor
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    layout: HeadLayout
    kept: Sequence[int]

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.parameter, nn.Parameter)

    def places(self, size: int) -> Tensor:
        """The rows that remain of so many. A tensor from before the head grew has fewer than `shape` says."""
        channels = (size - self.layout.trailing) // self.layout.rows
        return self.layout.rows_of(channels, [each for each in self.kept if each < channels])

    def fits(self, values: Tensor) -> bool:
        """Whether `values` has a row for each of the larger tensor's, or for those that it had before it grew."""
        if values.ndim != len(self.shape) or any(map(int.__gt__, values.shape, self.shape, strict=True)):
            return False
        return all(values.shape[axis] > 1 for axis in self.axes)

    def applied(self, values: Tensor) -> Tensor:
        """`values` without the rows that are gone, in the same memory format. One that does not fit stays as it is."""
        if not self.fits(values):
            return values
        rows = values.detach()
        for axis in self.axes:
            rows = rows.index_select(axis, self.places(rows.shape[axis]).to(rows.device))
        last = values.ndim == 4 and not values.is_contiguous()
        return rows.clone(memory_format=torch.channels_last if last else torch.contiguous_format)


def shrink(module: nn.Module, layout: HeadLayout, kept: Sequence[int]) -> dict[Tensor, Shrunk]:
    """Leave `module`'s layers only the channels `kept`, in place. This gives what replaces each tensor."""
    found: dict[Tensor, Shrunk] = {}

    def cut(owner: nn.Module, key: str, *axes: int) -> None:
        old: Tensor = getattr(owner, key)
        shrunk = Shrunk(old, tuple(old.shape), axes, layout, kept)
        new = shrunk.applied(old)
        found[old] = shrunk._replace(parameter=nn.Parameter(new, old.requires_grad) if shrunk.is_parameter else new)
        setattr(owner, key, found[old].parameter)

    size = layout.size(len(kept))
    for path in layout.layers + layout.mixers:
        layer, mixer = module.get_submodule(path), path in layout.mixers
        set_width(layer, size, mixer=mixer)
        for key, old in list(layer.named_parameters(recurse=False)):
            cut(layer, key, *((0,) if old.ndim == 1 else (0, 1) if mixer else (row_axis(layer),)))
    for name in layout.channelwise:
        path, _, key = name.rpartition(".")
        values = getattr(owner := module.get_submodule(path), key)
        set_vector_size(owner, values.numel(), size)
        cut(owner, key, values.shape.index(values.numel()))
    return found


def with_only(head: HeadInfo, kept: Sequence[int]) -> HeadInfo:
    """What is known of `head` once it has only those of its channels, which are numbered from 0 again."""
    before = head.channels or 0
    ids = {old: new for new, old in enumerate(kept) if old < before}
    if len(ids) == before:
        return head
    void = head.ignore_index
    if void is not None and head.exclusive and 0 <= void < before:  # one of its classes is not counted
        void = ids.get(void, VOID if len(ids) <= VOID else NOTHING)
    return dataclasses.replace(
        head,
        channels=len(ids),
        shrunk=True,
        ignore_index=void,
        background=None if head.background is None else ids.get(head.background),
        grown_from=head.grown_from and sum(old < head.grown_from for old in ids),
        labels={ids[old]: label for old, label in head.labels.items() if old in ids},
    )
