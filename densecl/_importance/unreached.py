"""Gradients for the weights that a pass in eval mode does not reach.

Those are the weights of auxiliary heads, and those that a module has cached or merged into others.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.inputs import Inputs
from densecl._common.tensors import widened
from densecl._heads.info import HeadInfo
from densecl._isolation.copying import plain_copy
from densecl._isolation.side_effects import in_mode, unchanged


class Unreached:
    """Runs a copy of the network in train mode, without noise, for as long as that reaches any of `names`."""

    def __init__(self, network: Network, head: HeadInfo, names: Collection[str]) -> None:
        others = [network.module(name) for name in network.heads if name != head.name]
        elsewhere = {each for module in others if module is not network.model for each in module.parameters()}
        self.names = [name for name in sorted(names) if network.parameters[name] not in elsewhere]
        self._head = head
        if self.names:
            self._copy = network.on(plain_copy(network.root).train())  # which drops caches, and undoes merges
            self._copy.hooks.measuring = True
        self._tried = False

    def gradients(self, image: Inputs, objective: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Of `objective`, summed over the head's prediction and its levels."""
        if not self.names:
            return {}
        first, self._tried, root, head = not self._tried, True, self._copy.root, self._head
        try:
            with unchanged(root.modules()), in_mode(root, training=True):
                captured = self._copy.hooks.run(image, heads=[head.name])
            levels = [captured.outputs.scores[key] for key in head.level_keys if key in captured.outputs.scores]
            value = sum(objective(widened(each).contiguous()) for each in [captured.logits(head.name), *levels])
            weights = [self._copy.parameters[name] for name in self.names]
            slopes: Any = torch.autograd.grad(value, weights, allow_unused=True)  # type: ignore[arg-type]
        except Exception as error:
            if not first or isinstance(error, torch.OutOfMemoryError):
                raise
            slopes = (None,) * len(self.names)  # in train mode, a model may insist on labels
        found = {name: each.to_dense() for name, each in zip(self.names, slopes, strict=True) if each is not None}
        self.names = list(found) if first else self.names
        return found
