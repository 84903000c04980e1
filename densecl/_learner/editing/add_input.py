"""Giving the input more bands."""

import dataclasses

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, check_number
from densecl._common.inputs import Inputs
from densecl._common.tensors import agree
from densecl._distributed.shards import is_sharded
from densecl._heads.stem import Bands, Stem
from densecl._heads.surgery import Grown, Replacements
from densecl._isolation.copying import plain_copy, skeleton
from densecl._isolation.side_effects import evaluating
from densecl._learner.editing.add_classes import thaw
from densecl._plugins.dispatch import blaming
from densecl._plugins.registry import inner_model, registry


def add_input(network: Network, head: str, count: int) -> Replacements:
    """Widen the stem for the task of `head`, and check by a run that the new bands have no effect yet."""
    check_number("channels", count, 1, whole=True)
    stem, example = find_stem(network), None if network.sharded else network.example()
    before = example and _predictions(network, example)
    replacements = set_bands(network, stem, stem.bands(network.model) + int(count))
    if example and before:
        _check(network, network.fitted(example), stem, int(count), before)
    info = network.heads[head]
    network.heads[head] = dataclasses.replace(info, pending=True, held=thaw(network, info, replacements))
    return replacements


def find_stem(network: Network, otherwise: Stem | None = None) -> Stem:
    if network.hooks.bands:
        return network.hooks.bands.stem
    twin = plain_copy(network.model) if network.sharded else skeleton(network.model)
    stem = registry().call("densecl_find_stem", model=twin, example=network.example()) or otherwise
    if stem is None:
        raise DenseCLError(
            "densecl found no convolution that reads the input. Run one batch through the model first, or describe "
            "its first layer with the hook densecl_find_stem."
        )
    return stem


def set_bands(network: Network, stem: Stem, count: int) -> Replacements:
    if any(map(is_sharded, network.parameters.values())):
        raise DenseCLError("FSDP cannot widen a layer. Call add_input, or load a wider checkpoint, before fully_shard.")
    model, known = network.model, network.hooks.bands
    widths, before = known.widths if known else (stem.bands(model),), dict(model.named_parameters())
    with torch.no_grad(), blaming(type(stem).__name__, "resize"):
        stem.resize(model, count)
    registry().call("densecl_input_changed", model=inner_model(model)[1], bands=count)
    network.hooks.bands = Bands(stem, count, tuple(sorted({*widths, count})))
    network.hooks.refresh()
    replacements: Replacements = {}
    for name, new in model.named_parameters():
        if (old := before[name]) is not new:
            axis = next((axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]), 0)
            replacements[old] = Grown(new, axis, torch.arange(old.shape[axis], device="cpu"))
    return replacements


def _predictions(network: Network, inputs: Inputs) -> list[Tensor]:
    with torch.no_grad(), evaluating(network.root):
        return [each.logits for each in network.run(inputs.map(Tensor.clone)).predictions.values()]


def _check(network: Network, wider: Inputs, stem: Stem, count: int, before: list[Tensor]) -> None:
    wider.images.narrow(stem.axis, -count, count).fill_(1)
    try:
        after = _predictions(network, wider)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's code
        raise DenseCLError(f"The input cannot be widened: the model then fails, with {error!r}.") from error
    if not all(agree(ours, theirs, theirs.dtype) for ours, theirs in zip(after, before, strict=True)):
        raise DenseCLError(
            f"The input cannot be widened: the model reads it outside {list(stem.layers)} too, so new bands would "
            "change its predictions."
        )
