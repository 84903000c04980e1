"""Keeping old weights bit for bit as they are."""

import functools
from collections.abc import Callable

import torch

import densecl
from densecl.extend import Update, is_exact, local


class Exact(densecl.UpdateTransform):
    """Holds what must not train: the old rows of a frozen layer that has grown and, for an exact head, all that is old.

    A zero gradient would not do, as weight decay and momentum move a weight anyway.
    """

    automatic = True

    @densecl.hookimpl(trylast=True)
    def transform_update(self, update: Update) -> Callable[[], None] | None:
        heads = self.network.heads.values()
        held = {name: rows for head in heads for name, rows in head.held.items()}
        if is_exact(heads):
            new = self.network.new_parameters()
            for name, each in update.parameters.items():
                each.grad = each.grad if name in held or each in new else None
        kept = []
        for name, (axis, rows) in held.items():
            if (weight := update.parameters.get(name)) is not None and local(weight) is weight:
                index = _index(tuple(rows), weight.device)
                kept.append((weight.data, axis, index, weight.data.index_select(axis, index)))

        def put_back() -> None:
            for values, axis, index, before in kept:
                values.index_copy_(axis, index, before)

        return put_back if kept else None


@functools.lru_cache
def _index(rows: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Kept, because a copy to the device would make every step wait."""
    return torch.tensor(rows, device=device)
