"""Going back to the last `consolidate`."""

import dataclasses

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._distributed.shards import from_whole
from densecl._heads.info import HeadInfo
from densecl._isolation.side_effects import flagged
from densecl._learner.editing.cutting import Cuts, Difference, cut_bands, cut_classes, cut_head, tensors_of
from densecl._learner.editing.following import follow_classes, follow_head, follow_tensors
from densecl._learner.editing.snapshot import Snapshot
from densecl._learner.editing.undo import undone_on_failure
from densecl._learner.regularizers import Regularizers
from densecl._teacher.teacher import Teacher

# What runs of the model have shown of a head stays true.
SEEN = ("path", "layout", "found", "surveyed", "channels_last", "direct", "levels", "rest", "kind", "assumed")


def roll_back(network: Network, regularizers: Regularizers, teacher: Teacher | None, past: Snapshot) -> list[Cuts]:
    """This gives the tensors that it has replaced, in the order in which it did so."""
    cuts: list[Cuts] = []
    names = list(network.heads)

    def follow(before: dict[str, Tensor], own: Cuts) -> None:
        follow_tensors(regularizers, Difference.since(before, network, own), strict=False)
        cuts.append(own)

    with regularizers.all_or_nothing(), undone_on_failure(network), torch.inference_mode(False):
        for head in reversed(list(network.heads.values())):
            before = tensors_of(network)
            if head.name not in past.heads:
                cut_head(network, head.name)
                follow(before, {})
                follow_head(regularizers, head, names)
            elif (then := _as_it_was(head, past.heads[head.name])).channels != head.channels:
                follow(before, cut_classes(network, then, range(then.channels or 0)))
                follow_classes(regularizers, head, range(then.channels or 0), names)
            else:
                network.heads[head.name] = then
        follow(tensors_of(network), cut_bands(network, past.widths))
        past.restore_states(regularizers, network.device)
        _restore_weights(network, past.all_weights(teacher), training=past.training)
    for name, parameter in network.parameters.items():
        parameter.grad = None
        if name in past.thawed:
            parameter.requires_grad_(False)
    network.steps, network.checksum = past.steps, network.protected_checksum()
    if teacher:
        teacher.follow_rollback(network)
    return cuts


def _as_it_was(head: HeadInfo, then: HeadInfo) -> HeadInfo:
    seen = {name: getattr(head, name) for name in SEEN}
    return dataclasses.replace(then, channels=then.channels or head.channels, **seen)


@torch.no_grad()
def _restore_weights(network: Network, weights: dict[str, Tensor], *, training: bool) -> None:
    for name, parameter in network.parameters.items():
        if name not in weights or weights[name].shape != parameter.shape:
            raise DenseCLError(
                f"{name} has been added or reshaped outside densecl since the last consolidate, so rollback cannot "
                "restore it. Load a checkpoint instead."
            )
    root, now = network.root, network.model.training
    # Some modules merge or cache weights when their mode changes, so the values go back in the mode they are from.
    with flagged(root.modules(), training=now):
        root.train(training)
        for name, tensor in tensors_of(network).items():
            if name in weights and weights[name].shape == tensor.shape:
                tensor.copy_(from_whole(weights[name], tensor))
        root.train().train(now)
