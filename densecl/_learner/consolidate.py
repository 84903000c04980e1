"""The way of one `consolidate`: look at the data, let each regularizer measure the task, and copy the teacher."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.tensors import digest
from densecl._distributed.ranks import gathered, place, take_from_first_rank
from densecl._heads.info import HeadInfo
from densecl._importance.batches import Batches, Unpack
from densecl._isolation.copying import plain_copy
from densecl._isolation.randomness import private_randomness
from densecl._learner.regularizers import Regularizers, with_a_teacher
from densecl._teacher.teacher import Teacher
from densecl.extend.task import Task


def end_task(
    network: Network,
    regularizers: Regularizers,
    name: str,
    batches: Iterable[Any] | None,
    unpack: Unpack | None,
    old_model: nn.Module | None,
) -> Teacher | None:
    """Tell every regularizer, mark the head as consolidated, and give the new teacher if one is needed."""
    readers = [each for each, regularizer in regularizers.items() if regularizer.needs_batches]
    if batches is None and (named := [each for each in readers if not regularizers.by_default]):
        raise DenseCLError(f"{named[0]!r} needs the old task's data. Call cl.consolidate(loader).")
    _check_trained(network, network.head(name))
    teaches = any(each.needs_teacher for each in regularizers.values())
    if old_model is not None:
        _check_teacher(network, old_model, wanted=teaches)
    seed = gathered(network.seed)[0]
    with regularizers.all_or_nothing(), torch.inference_mode(False):
        data = None if batches is None else Batches(batches, network.model, unpack, name)
        _look_at(network, name, data, anyway=not readers)
        head, plain = network.head(name), _same_on_all_ranks(network, name)
        with private_randomness(seed):
            regularizers.call("task_end", task=Task(plain, head, data, shared=len(readers) > 1))
        ended = dataclasses.replace(
            head, consolidated=True, pending=False, grown_from=None, fully_labelled=False, held={}
        )
        ended = dataclasses.replace(ended, exact=False, detached=False, measured=head.measured and data is not None)
        heads = network.heads | {name: ended}
        old = {each: info for each, info in heads.items() if info.consolidated}
        teacher = Teacher(plain, old, old_model) if teaches else None
    network.heads.update(heads)
    network.seed, network.checksum = seed + 1, network.protected_checksum()
    return teacher


def _look_at(network: Network, name: str, data: Batches | None, *, anyway: bool) -> None:
    """Learn what is still unknown of the model from the first batch. An empty loader is a mistake in any case."""
    head = network.head(name)
    if data and (anyway or not network.surveyed or (head.assumed and head.channels == 1)):
        inputs, target = data.first()
        network.survey(inputs)
        if target is not None:
            network.see_target(name, target)
    network.survey()


def _check_trained(network: Network, head: HeadInfo) -> None:
    weights = list(network.module(head.name).parameters())
    if not weights or not head.untrained or head.untrained != digest(weights):
        return
    if head.origin == "model":
        raise DenseCLError(
            f"Head {head.name!r} has grown but its new classes were never trained, so they would be protected as "
            "they are. Call consolidate before add_classes."
        )
    raise DenseCLError(
        f"Head {head.name!r} was added but never trained, so there is nothing to protect. "
        "Train it first, or pass head= to end another head's task."
    )


def _check_teacher(network: Network, teacher: object, *, wanted: bool) -> None:
    if not wanted:
        raise DenseCLError(f"teacher= was given, but no regularizer in use has one. Add one of {with_a_teacher()}.")
    if not isinstance(teacher, nn.Module):
        raise DenseCLError(f"teacher= takes a copy of the model, not {type(teacher).__name__}.")
    ours, theirs = ({name: each.shape for name, each in model.named_parameters()} for model in (network.model, teacher))
    if different := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
        raise DenseCLError(f"teacher= must have the model's architecture, but {different[0]} is not the same in both.")


def _same_on_all_ranks(network: Network, head: str) -> Network:
    """The network or, under FSDP, a whole copy of it, on which each rank can take its own images' gradients."""
    if place()[1] > 1 and not network.sharded:
        weights = digest(network.protected_parameters(head).values())
        if len(set(gathered(weights))) > 1:
            raise DenseCLError(
                "The ranks hold different weights, and consolidate pools their work. Load the same weights on each, "
                "or apply DistributedDataParallel first."
            )
    take_from_first_rank(network.root.buffers())  # as DDP does before each pass
    return network.on(plain_copy(network.root)) if network.sharded else network
