"""Keeping the old rows of a frozen layer as they are, while its new rows train."""

from collections.abc import Callable

import torch

import densecl
from densecl.extend import Update, local


class FrozenRows(densecl.UpdateTransform):
    """Puts those rows back after each step. A zero gradient would not do, as weight decay moves them anyway."""

    name, automatic = "frozen-rows", True

    def transform_update(self, update: Update) -> Callable[[], None] | None:
        kept = []
        for name, (axis, rows) in (each for head in self.network.heads.values() for each in head.held.items()):
            if (weight := update.parameters.get(name)) is not None and local(weight) is weight:
                index = torch.tensor(rows, device=weight.device)
                kept.append((weight.data, axis, index, weight.data.index_select(axis, index)))

        def put_back() -> None:
            for values, axis, index, before in kept:
                values.index_copy_(axis, index, before)

        return put_back if kept else None
