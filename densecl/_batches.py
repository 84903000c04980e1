"""Turning what a user's loader yields into calls to the model."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from ._errors import DenseCLError
from ._inputs import Inputs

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

    def total(self, samples: int | None = None) -> int | None:
        """The number of images that `read` will give, if the loader tells."""
        dataset = getattr(self.source, "dataset", None)
        return min(len(dataset), samples or len(dataset)) if isinstance(dataset, Sized) else None

    def read(self, samples: int | None = None) -> Iterator[tuple[Inputs, Tensor | None]]:
        """Batches with at most `samples` images in all, and at least one."""
        seen = 0
        for batch in _spread_out(self.source, samples):
            inputs, target = self._split(batch)
            rows = slice(None if samples is None else samples - seen)
            if inputs.count:
                seen += inputs.count
                yield inputs.rows(rows), None if target is None else target[rows]
            if samples is not None and seen >= samples:
                break
        if not seen:
            raise DenseCLError("The loader is empty: it gave no images. A generator can be read only once.")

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
            lambda tensor: tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None, copy=True)
        )
        if not inputs.shape:
            raise DenseCLError(
                f"Found no input tensor in a batch of type {type(batch).__name__}. "
                "Pass unpack=lambda batch: (input, target)."
            )
        return inputs, target.to(weight.device) if isinstance(target, Tensor) and target.ndim else None

    def _split_mapping(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        targets = [self.head] if self.head in batch else [key for key in TARGET_KEYS if key in batch]
        accepted = inspect.signature(self.model.forward).parameters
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
            inspect.signature(self.model.forward).bind(*args, **kwargs)
            return True
        return False


def _spread_out(source: Iterable[Any], samples: int | None) -> Iterable[Any]:
    """An unshuffled loader's first images are often one video or one class, so sample it evenly instead."""
    if (
        samples is None
        or type(source) is not DataLoader
        or source.batch_size is None
        or type(source.sampler) is not SequentialSampler
        or len(source.sampler) <= samples
    ):
        return source
    return DataLoader(
        source.dataset,
        source.batch_size,
        sampler=torch.linspace(0, len(source.sampler) - 1, samples, dtype=torch.float64).round().long().tolist(),
        num_workers=source.num_workers,
        collate_fn=source.collate_fn,
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
    )


def for_each_reader(batches: Batches, readers: int) -> list[Batches]:
    """The same batches for several readers. A generator's are kept until the last one has read them."""
    if readers > 1 and isinstance(batches.source, Iterator):
        return [replace(batches, source=branch) for branch in itertools.tee(batches.source, readers)]
    return [batches] * readers
