"""Turning what a user's loader yields into calls to the model."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from densecl._common.errors import DenseCLError
from densecl._common.inputs import Inputs
from densecl._common.tensors import digest, plain
from densecl._distributed.ranks import gathered, place
from densecl._isolation.randomness import private_randomness
from densecl._plugins.registry import call_signature, registry

Unpack = Callable[[Any], Any]
INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x")
TARGET_KEYS = ("target", "targets", "mask", "masks", "label", "labels", "depth", "y")


@dataclass
class Batches:
    """A user's loader, read as (inputs, target) on the model's device. The target is None if there is none."""

    source: Iterable[Any]
    model: nn.Module
    unpack: Unpack | None = None
    head: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, (Tensor, Mapping)):
            self.source = [self.source]
        if isinstance(self.source, Dataset) and not isinstance(self.source, IterableDataset):
            raise DenseCLError("Expected batches but got a Dataset. Pass torch.utils.data.DataLoader(dataset).")
        if isinstance(self.source, str) or not isinstance(self.source, Iterable):
            raise DenseCLError(f"Expected a loader or a list of batches, not {type(self.source).__name__}.")

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return call_signature(self.model)

    def total(self, samples: int | None = None) -> int | None:
        """The number of images that `read` will give, if the loader tells."""
        dataset = getattr(self.source, "dataset", None)
        return min(len(dataset), samples or len(dataset)) if isinstance(dataset, Sized) else None

    def read(self, samples: int | None = None) -> Iterator[tuple[Inputs, Tensor | None]]:
        """Batches with at most `samples` images in all, and at least one."""
        seen = 0
        for inputs, target in self._spread_out(samples):
            rows = slice(None if samples is None else samples - seen)
            if inputs.count:
                seen += inputs.count
                yield inputs.rows(rows), None if target is None else target[rows]
            if samples is not None and seen >= samples:
                break
        if not seen:
            raise DenseCLError("The loader is empty: it gave no images. A generator can be read only once.")

    def _spread_out(self, samples: int | None) -> Iterator[tuple[Inputs, Tensor | None]]:
        """An unshuffled loader's first images are often one video or one class, so sample it evenly instead."""
        source: Any = self.source
        if samples and _samples_with(source, SequentialSampler) and len(source.dataset) > samples:
            source = _with_indices(source, _evenly(len(source.dataset), samples))
        count = _length(source) if samples and not _samples_with(source, RandomSampler) else 0
        chosen: Container[int] = range(count)
        for number, batch in enumerate(source):
            if number == 0 or number >= count or number in chosen:
                yield (split := self._split(batch))
            if number == 0 and samples:  # other sources cannot skip, so whole batches are passed over
                chosen = set(_evenly(count, math.ceil(samples / max(1, split[0].count))))

    def is_one_ranks_share(self) -> bool:
        """Whether the loader says that other ranks have the rest of the data."""
        samplers = [getattr(self.source, name, None) for name in ("sampler", "batch_sampler")]
        samplers.append(getattr(samplers[1], "sampler", None))
        split = any(isinstance(each, DistributedSampler) for each in samplers)
        return place()[1] > 1 and bool(split or registry().call("densecl_is_split_loader", loader=self.source))

    def share(self, samples: int | None = None) -> Iterator[tuple[Inputs, Tensor | None, range]]:
        """This rank's part of `read`, and each image's place among all. The ranks may be given the same data or not."""
        (rank, ranks), seen = place(), 0
        if ranks > 1 and not self.is_one_ranks_share() and self._same_on_all_ranks():
            for inputs, target in self.read(samples):
                rows = slice((rank - seen) % ranks, None, ranks)
                if numbers := range(seen, seen := seen + inputs.count)[rows]:
                    yield inputs.rows(rows), None if target is None else target[rows], numbers
            return
        own = samples and max(1, len(range(rank, samples, ranks)))
        for inputs, target in replace(self, source=_own_part(self.source, samples)).read(own):
            yield inputs, target, range(seen * ranks + rank, (seen := seen + inputs.count) * ranks, ranks)

    def first(self) -> tuple[Inputs, Tensor | None]:
        """The first batch, which a later `read` still gives."""
        ahead = self.source
        with private_randomness():
            if isinstance(ahead, Iterator):
                first = list(itertools.islice(ahead, 1))
                self.source, ahead = itertools.chain(first, ahead), first
            return next(replace(self, source=ahead).read())

    def fork(self) -> Batches:
        """The same batches, to be read without using these up. A generator's are kept for as long as these are."""
        if not isinstance(self.source, Iterator):
            return self
        self.source, ahead = itertools.tee(self.source)
        return replace(self, source=ahead)

    def _same_on_all_ranks(self) -> bool:
        return len(set(gathered(digest(self.first()[0].tensors)))) == 1

    def _split(self, batch: Any) -> tuple[Inputs, Tensor | None]:
        batch = self.unpack(batch) if self.unpack else batch
        given, target = batch, None
        if isinstance(batch, (tuple, list)) and batch:
            given, target = batch[0], batch[1] if len(batch) > 1 else None
        elif isinstance(batch, Mapping):
            given, target = self._split_mapping(batch)
        weight = next(parameter for parameter in self.model.parameters() if parameter.is_floating_point())
        inputs = self._as_call(given).map(
            # A copy, because some models normalise their input in place.
            lambda tensor: plain(tensor).to(
                weight.device, weight.dtype if tensor.is_floating_point() else None, copy=True
            )
        )
        if not inputs.shape:
            raise DenseCLError(
                f"Found no input tensor in a batch of type {type(batch).__name__}. "
                "Pass unpack=lambda batch: (input, target)."
            )
        return inputs, plain(target).to(weight.device) if isinstance(target, Tensor) and target.ndim else None

    def _split_mapping(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        targets = [self.head] if self.head in batch else [key for key in TARGET_KEYS if key in batch]
        accepted = self._signature.parameters
        named = {key: value for key, value in batch.items() if key in accepted and key not in targets}
        images = [key for key in INPUT_KEYS if key in batch]
        target = batch[targets[0]] if len(targets) == 1 and targets[0] else None
        if named and self._binds((), named):
            return named, target
        if len(images) != 1:
            raise DenseCLError(
                f"Cannot tell which of {list(batch)} is the model's input. Pass unpack=lambda batch: (input, target)."
            )
        return batch[images[0]], target

    def _as_call(self, given: Any) -> Inputs:
        """Spread a tuple or dict over the model's arguments, unless the model takes it whole."""
        if isinstance(given, Mapping) and self._binds((), given):
            return Inputs((), dict(given))
        if isinstance(given, (tuple, list)) and self._binds(given, {}):
            return Inputs(tuple(given))
        return Inputs((given,))

    def _binds(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> bool:
        with contextlib.suppress(TypeError):
            self._signature.bind(*args, **kwargs)
            return True
        return False


def required_target(target: Tensor | None, head: str) -> Tensor:
    """`target`, or an error that says that the batches of `head` have none."""
    if target is None:
        raise DenseCLError(
            f"The batches of {head!r} have no target. Give (input, target) pairs, or unpack= to find them."
        )
    return target


def _length(source: Any) -> int:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(source)
    return 0


def _own_part(source: Any, samples: int | None) -> Iterable[Any]:
    """A DistributedSampler repeats images to even out the ranks, so deal the images out afresh."""
    if not _samples_with(source, DistributedSampler):
        return source
    rank, ranks = place()
    return _with_indices(source, _evenly(len(source.dataset), samples)[rank::ranks])


def _samples_with(source: Any, kind: type) -> bool:
    """Whether `source` is a DataLoader, or one of its subclasses, that batches what such a sampler gives."""
    batcher = vars(source).get("batch_sampler") if isinstance(source, DataLoader) else None
    return type(batcher) is BatchSampler and type(batcher.sampler) is kind


def _evenly(total: int, samples: int | None) -> list[int]:
    count = min(total, samples or total)
    return [round(each * (total - 1) / max(1, count - 1)) for each in range(count)]


def _with_indices(source: Any, indices: list[int]) -> Iterable[Any]:
    """A copy of the same class, which may do more to a batch than DataLoader does."""
    loader, batcher = copy.copy(source), BatchSampler(indices, source.batch_sampler.batch_size, drop_last=False)
    vars(loader).update(sampler=indices, batch_sampler=batcher, persistent_workers=False)
    return loader  # type: ignore[no-any-return]
