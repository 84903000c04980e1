"""Moving the protected weights back towards the last `consolidate`, until the old scores are good enough."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, check_number
from densecl._common.tensors import corner
from densecl._distributed.shards import from_whole, whole
from densecl._importance.batches import Unpack
from densecl._learner.regularizers import Regularizers
from densecl._learner.reports.scores import head_sums
from densecl._teacher.teacher import Teacher

HALVINGS = 5


def old_weights(regularizers: Regularizers, teacher: Teacher | None) -> dict[str, Tensor]:
    """The teacher's, which are exact, or else the weight penalties' anchors."""
    if teacher:
        return teacher.network.parameters | dict(teacher.network.root.named_buffers())
    anchors: list[Any] = [getattr(each, "anchor", {}) for each in regularizers.values()]
    return {name: values for each in anchors for name, values in each.items()}


def keep(
    network: Network,
    before: dict[str, Tensor],
    share: float,
    loaders: Mapping[str, Iterable[Any]],
    unpack: Unpack | None,
) -> dict[float, dict[str, float]]:
    _check(network, before, share, loaders)
    loaders = {name: list(each) if isinstance(each, Iterator) else each for name, each in loaders.items()}
    line, tried = _Line(network, before), {}

    def merits(back: float) -> list[float]:
        line.go_to(back)
        sums = head_sums(network, loaders, unpack)
        tried[back] = {name: network.heads[name].rules.main_score(each) for name, each in sums.items()}
        return [tried[back][name] for name in loaders]

    def is_enough(back: float) -> bool:
        pairs = zip(merits(back), reference, (network.heads[name].rules.continuous for name in loaders), strict=True)
        return all(now * share <= then if error else now >= share * then for now, then, error in pairs)

    enough = 0.0
    try:
        reference, short, found = merits(1.0), 0.0, 1.0
        if is_enough(0.0):
            found = 0.0
        for _ in range(HALVINGS if found else 0):
            middle = (short + found) / 2
            short, found = (short, middle) if is_enough(middle) else (middle, found)
        enough = found
    finally:
        line.go_to(enough)
    return dict(sorted(tried.items()))


def _check(network: Network, before: dict[str, Tensor], share: float, loaders: object) -> None:
    check_number("share", share, 0, 1)
    if not isinstance(loaders, Mapping) or not loaders:
        raise DenseCLError('Call keep(share, {"head name": loader, ...}).')
    if new := [name for name in loaders if not network.head(name).consolidated]:
        raise DenseCLError(f"Head {new[0]!r} has not been consolidated, so it has no old score to keep.")
    if not before:
        raise DenseCLError("No regularizer in use holds the old weights. Use one with a teacher, or a weight penalty.")
    if any(before.keys().isdisjoint(own) for _, own in network.weight_changes().values()):
        raise DenseCLError(
            "keep cannot take back an adapter that came after consolidate. Merge it into the model first."
        )


class _Line:
    """From the weights as they are to those in `before`. Rows that are new since then stay."""

    def __init__(self, network: Network, before: dict[str, Tensor]) -> None:
        self._network = network
        live = network.protected_parameters() | dict(network.root.named_buffers())
        layouts = [each for head in network.heads.values() for each in (head.layout, *head.rest)]
        rows_moved = any(each.trailing or each.interleaved for each in layouts)
        self._ends = [
            (tensor, whole(tensor).detach().clone(), whole(before[name]))
            for name, tensor in live.items()
            if name in before and tensor.is_floating_point() and (tensor.shape == before[name].shape or not rows_moved)
        ]

    @torch.no_grad()
    def go_to(self, back: float) -> None:
        for tensor, now, then in self._ends:
            values = now.clone()
            if back:
                values[corner(then)].lerp_(then.to(now), back)
            tensor.copy_(from_whole(values, tensor))
        self._network.hooks.last.clear()
