"""Giving new layers the learning rate that suits them, whatever the optimizer's groups."""

from collections.abc import Callable

import torch

import densecl
from densecl.extend import Update, local


class CapacityPace(densecl.UpdateTransform):
    """Multiplies the steps of each capacity's `parameter_groups` by their factors."""

    name, automatic = "capacity-pace", True

    def transform_update(self, update: Update) -> Callable[[], None] | None:
        capacities = [each for each in self.network.added.modules() if isinstance(each, densecl.Capacity)]
        owned = set(update.parameters.values()) if capacities else set()
        stretched = []
        for group, factor in (pair for each in capacities for pair in each.parameter_groups(update.adaptive)):
            moving = [each for each in group if each in owned and each.grad is not None and factor != 1]
            if moving and update.adaptive:  # which would undo a factor on the gradient
                weights = [local(each).data for each in moving]
                stretched.append((weights, [each.clone() for each in weights], factor))
            elif moving:
                torch.foreach.mul_([local(each.grad) for each in moving], factor)

        def stretch() -> None:
            for weights, before, factor in stretched:
                torch.foreach.lerp_(weights, before, 1 - factor)

        return stretch if stretched else None
