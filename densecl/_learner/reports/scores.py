"""Scoring each head on its own data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, NotFinite
from densecl._distributed.ranks import gathered
from densecl._heads.info import HeadInfo
from densecl._heads.losses import aligned, checked_target
from densecl._importance.batches import Batches, Unpack, required_target
from densecl._isolation.side_effects import evaluating


def head_scores(
    network: Network, loaders: Mapping[str, Iterable[Any]], unpack: Unpack | None
) -> dict[str, dict[str, Any]]:
    return {name: network.heads[name].rules.scores(sums) for name, sums in head_sums(network, loaders, unpack).items()}


def head_sums(network: Network, loaders: Mapping[str, Iterable[Any]], unpack: Unpack | None) -> dict[str, Tensor]:
    totals: dict[str, Any] = {}
    network.follow_model()
    for name in [network.head(each).name for each in loaders]:
        batches = Batches(loaders[name], network.model, unpack, name)
        if not network.surveyed:
            network.survey(batches.first()[0])
        sums: Any = 0
        with evaluating(network.root), torch.no_grad():
            for inputs, target in batches.read():
                kind, head = network.head(name).kind, network.see_target(name, target := required_target(target, name))
                part = _sums(head, network.run(inputs, [name]).logits(name), target)
                sums = sums + part if head.kind == kind else part
        totals[name] = sum(gathered(sums)) if batches.is_one_ranks_share() else sums
        if not totals[name].any():
            raise DenseCLError(f"No target of head {name!r} is valid, so there is nothing to score.")
    return totals


def _sums(head: HeadInfo, logits: Tensor, target: Tensor) -> Tensor:
    if (~logits.isfinite() if head.rules.continuous else logits.isnan() | logits.isposinf()).any():
        raise NotFinite(f"Head {head.name!r} predicts NaN or infinite values. Look at the weights and the images.")
    return head.rules.sums(*aligned(head, logits, checked_target(head, logits, target)))
