"""The end of a task."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from ._batches import Batches, Unpack, for_each_reader
from ._errors import DenseCLError
from ._heads import HeadInfo
from ._hooks import plain_copy
from ._isolation import private_randomness
from ._methods import Methods
from ._network import Network
from ._ranks import gathered, place, take_from_first_rank
from ._task import Task
from ._teacher import Teacher
from ._tensors import digest


def end_task(
    network: Network, methods: Methods, head: HeadInfo, batches: Iterable[Any] | None, unpack: Unpack | None
) -> Teacher | None:
    """Tell every regularizer, mark the head as consolidated, and give the new teacher if one is needed."""
    weights = list(network.module(head.name).parameters())
    if weights and head.untrained and head.untrained == digest(weights):
        raise DenseCLError(
            f"Head {head.name!r} was added but never trained, so there is nothing to protect. "
            "Train it first, or pass head= to end another head's task."
        )
    readers = [name for name, regularizer in methods.items() if regularizer.needs_batches]
    if batches is None and readers:
        raise DenseCLError(f"{readers[0]!r} needs the old task's data. Call cl.consolidate(loader).")
    with methods.all_or_nothing(), private_randomness([network.device]), torch.inference_mode(False):
        plain = _same_on_all_ranks(network, head)
        sources = {}
        if batches is not None:
            data = Batches(batches, plain.model, unpack, head.name)
            sources = dict(zip(readers, for_each_reader(data, len(readers)), strict=True))
            if not readers:
                next(data.read())  # an empty loader is a mistake, even if nothing needs it
        for name in methods:
            methods.call("task_end", name, task=Task(plain, head, sources.get(name)))
        heads = network.heads | {
            head.name: dataclasses.replace(head, consolidated=True, pending=False, grown_from=None)
        }
        old = {name: each for name, each in heads.items() if each.consolidated}
        teacher = Teacher(plain, old) if any(each.needs_teacher for each in methods.values()) else None
    network.heads.update(heads)
    return teacher


def _same_on_all_ranks(network: Network, head: HeadInfo) -> Network:
    """The network or, under FSDP, a whole copy of it, on which each rank can take its own images' gradients."""
    if place()[1] > 1 and not network.sharded:
        weights = digest(network.protected_parameters(head.name).values())
        if len(set(gathered(weights))) > 1:
            raise DenseCLError(
                "The ranks hold different weights, and consolidate pools their work. Load the same weights on each, "
                "or apply DistributedDataParallel first."
            )
    take_from_first_rank(network.root.buffers())  # as DDP does before each pass
    return network.on(plain_copy(network.root)) if network.sharded else network
