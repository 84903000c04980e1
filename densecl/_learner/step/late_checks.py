"""The two checks of each step that need a value from the device. On an accelerator they hear of it a step later."""

import collections
import weakref

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.late import Late
from densecl._heads.info import HeadInfo, only_detached_heads_learn
from densecl._heads.losses import checked_target, shaped_target

AT_ONCE = 8  # a head's first batches, in which most mistakes show


class LateChecks:
    def __init__(self) -> None:
        self._batches: collections.Counter[tuple[str, int | None]] = collections.Counter()
        self._wrong, self._moved = Late(), Late()
        self._last: tuple[HeadInfo, Tensor, int] | None = None
        self._watched: tuple[int | None, list[int]] | None = None
        self._lengths: Tensor | None = None

    def wrong_target(self, head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor | None:
        """Raise if the head cannot predict the target.

        Returns:
            None if it has been checked. Otherwise, whether the next call is going to raise for this target.
        """
        self._batches[head.name, head.channels] += 1
        late = not target.is_cpu and torch.is_grad_enabled() and self._batches[head.name, head.channels] > AT_ONCE
        shaped, channels = shaped_target(head, logits, target), logits.shape[1]
        wrong = head.rules.is_wrong(head, shaped, channels) if late else None
        if wrong is None:
            checked_target(head, logits, target)
            return None
        last, self._last = self._last, (head, shaped.clone(), channels)
        if self._wrong.swap(wrong) and last:
            last[0].rules.check(*last)
        return wrong

    def is_still(self, network: Network) -> bool:
        """Whether the old weights are as `consolidate` left them, and the heads that learn do not move them.

        Not under DDP, which gives every weight a gradient, and so lets weight decay move it.
        """
        if not only_detached_heads_learn(network.heads.values()) or network.shares_batches or network.checksum is None:
            self._watched = None
            return False
        if network.weight.is_cpu:
            return network.protected_checksum() == network.checksum
        weights = [each.data for each in network.protected_parameters().values() if each.is_floating_point()]
        watched = network.checksum, [each.data_ptr() for each in weights]
        if watched != self._watched:
            self._watched, self._moved = watched, Late()
            self._lengths = _lengths(weights) if network.protected_checksum() == network.checksum else None
        elif self._lengths is not None and self._moved.swap((_lengths(weights) != self._lengths).any()):
            self._lengths = None
        return self._lengths is not None


_checks: weakref.WeakKeyDictionary[Network, LateChecks] = weakref.WeakKeyDictionary()


def late_checks(network: Network) -> LateChecks:
    if network not in _checks:
        _checks[network] = LateChecks()
    return _checks[network]


def _lengths(weights: list[Tensor]) -> Tensor:
    return torch.stack([each.to(weights[0].device) for each in torch.foreach.norm(weights)])
