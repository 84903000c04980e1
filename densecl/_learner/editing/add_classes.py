"""Giving a head more classes: in every layer that has a row for each, and in the model's own settings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from densecl._capture.captured_pass import CapturedPass
from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, check_number
from densecl._common.inputs import Inputs
from densecl._common.tensors import agree, digest, widened
from densecl._distributed.shards import is_sharded
from densecl._heads.info import HeadInfo, HeadLayout, is_exact
from densecl._heads.kinds.base import NOTHING, VOID
from densecl._heads.surgery import Replacements, resize, set_counts
from densecl._heads.tracing.layout import moved, twins
from densecl._isolation.side_effects import evaluating, in_mode
from densecl._learner.editing.capacity import CapacityRequest, add_correction, warn_of_no_capacity
from densecl._learner.editing.undo import undone_on_failure
from densecl._learner.regularizers import Regularizers
from densecl._plugins.registry import inner_model, registry

Groups = list[tuple[nn.Module, HeadLayout]]


def grow(
    network: Network,
    name: str,
    count: int,
    labels: Sequence[str] | None,
    settings: dict[str, Any],
    capacity: CapacityRequest | None,
    *,
    exact: bool | None,
) -> Replacements:
    """Add classes. With a capacity that can learn them by itself, the head is exact unless `exact` is False."""
    head = network.head(name)
    if capacity and head.origin == "model" and head.consolidated and not head.rules.per_image:
        try:
            with undone_on_failure(network):
                if network.sharded:
                    raise DenseCLError("It cannot be added under FSDP.")
                return _add_classes(network, name, count, labels, settings | {"exact": exact is not False}, capacity)
        except (DenseCLError, RuntimeError) as error:
            if capacity.kind or isinstance(error, torch.OutOfMemoryError):
                raise
            replacements = _add_classes(network, name, count, labels, settings | {"exact": bool(exact)}, None)
            warn_of_no_capacity(name, str(error))
            return replacements
    if capacity and capacity.kind:
        raise DenseCLError("capacity= is for a dense head of the model's own that has been consolidated.")
    return _add_classes(network, name, count, labels, settings | {"exact": bool(exact)}, None)


def _add_classes(
    network: Network,
    name: str,
    count: int,
    labels: Sequence[str] | None,
    settings: dict[str, Any],
    capacity: CapacityRequest | None,
) -> Replacements:
    """Add classes, and check by a run that the model still works and that the old classes' scores stay."""
    head = _as_asked(network.head(name), count, labels, settings)
    before, count = head.channels or 0, int(count)
    example = None if network.sharded else network.example()
    modes = (
        [] if example is None else [(each, trial_run(network, example, name, training=each)) for each in (False, True)]
    )
    unprotected = head.origin == "model" and not head.consolidated
    untrained = unprotected or head.untrained == digest(network.module(name).parameters())
    network.heads[name] = head
    replacements = set_channels(network, name, before + count)
    for module, layout in row_groups(network, head):
        if layout.layers:
            grown = network.heads[name]
            registry().call("densecl_start_classes", head=grown, module=module, layout=layout, old_channels=before)
    if capacity:
        add_correction(network, name, range(before, before + count), capacity)
    for training, old in modes:
        if isinstance(old, CapturedPass) and example:
            new = trial_run(network, example, name, training=training)
            check_scores(head, old, new, range(before), _refusal(name), added=count, values=not training)
    network.heads[name] = dataclasses.replace(
        network.heads[name],
        pending=True,
        grown_from=head.grown_from or (before if head.consolidated else None),
        held=thaw(network, head, replacements),
        untrained=digest(network.module(name).parameters()) if untrained else None,
    )
    return replacements


def _as_asked(head: HeadInfo, count: int, labels: Sequence[str] | None, settings: dict[str, Any]) -> HeadInfo:
    check_number("count", count, 1, whole=True)
    new = range(head.channels or 0, (head.channels or 0) + count)
    names = [labels] if isinstance(labels, str) else list(labels or ())
    if labels is not None and (len(names) != count or not all(isinstance(each, str) for each in names)):
        raise DenseCLError(f"labels= takes a name for each of the {count} new classes, not {labels!r}.")
    if head.exclusive and head.ignore_index != VOID and head.ignore_index in new and "ignore_index" not in settings:
        raise DenseCLError(
            f"Head {head.name!r} ignores the target value {head.ignore_index}, which would be a new class's id. "
            "Give void pixels another value, and pass it: add_classes(..., ignore_index=255)."
        )
    complete = settings["background"] is None if "background" in settings else head.fully_labelled
    return dataclasses.replace(
        head, labels=head.labels | dict(zip(new, names, strict=False)), fully_labelled=complete, **settings
    )


def follow_rows(network: Network, regularizers: Regularizers, replacements: Replacements) -> None:
    """State grows at its end by itself. Where old rows have moved, this takes it along."""
    names = {parameter: name for name, parameter in network.parameters.items()}
    shifted = {names[each.parameter]: each for each in replacements.values() if each.shifts}

    def arrange(name: str, values: Tensor) -> tuple[str, Tensor]:
        return name, shifted[name].arranged(values) if name in shifted else values

    if shifted:
        for regularizer in regularizers.values():
            regularizer.move(lambda tensor: tensor)
        regularizers.rewrite_state(arrange)
    for grown in replacements.values():
        regularizers.call("parameter_grown", name=names[grown.parameter], axis=grown.axis, places=grown.places)


def row_groups(network: Network, head: HeadInfo) -> Groups:
    """Each group of layers that has rows for the head's channels, with the module that its paths start at."""
    rest = [(network.model, layout) for layout in head.rest]
    own = moved(head.layout, head.path, "")
    replaced = any(own and set(own.layers) & set(each.layers + each.mixers) for each in head.rest)
    return rest if replaced else [(network.module(head.name), head.layout), *rest]


def set_channels(network: Network, name: str, channels: int) -> Replacements:
    head = network.head(name)
    groups, before = row_groups(network, head), head.channels or 0
    check_resizable(network, head, groups, "grow")
    replacements: Replacements = {}
    for module, layout in groups:
        replacements |= resize(module, layout, before, channels)
    # Once 255 is a class, another value has to mean "ignore".
    void = NOTHING if head.ignore_index == VOID and head.exclusive and channels > VOID >= before else head.ignore_index
    finish_resizing(
        network, dataclasses.replace(head, channels=channels, grown=True, ignore_index=void), groups, before
    )
    return replacements


def finish_resizing(network: Network, head: HeadInfo, groups: Groups, before: int) -> None:
    """The layers in `groups` have the channels of `head` now. Bring all that counts them in line."""
    for module, layout in groups:
        whole = moved(layout, head.path, "") if head.origin == "model" and layout is head.layout else None
        set_counts(network.model if whole else module, whole or layout, before, head.channels or 0)
    network.heads[head.name] = head
    if head.origin == "model":
        describe_in_settings(network.model, head)
    network.hooks.refresh()


def describe_in_settings(model: nn.Module, head: HeadInfo) -> None:
    """Let adapters bring the model's `config` and the like in line with the head that is now at its place."""
    prefix, inner = inner_model(model)
    head = dataclasses.replace(head, path=head.path.removeprefix(prefix).lstrip("."))
    registry().call("densecl_head_changed", model=inner, head=head)


def check_resizable(network: Network, head: HeadInfo, groups: Groups, action: str) -> None:
    layers = [module.get_submodule(path) for module, layout in groups for path in layout.layers + layout.mixers]
    if not layers or head.channels is None:
        raise DenseCLError(
            f"The channels of head {head.name!r} are not the rows of convolutions or linear layers, so it cannot "
            f"{action}. Pass a head of your own to add_head(..., module=...)."
        )
    inside = {parameter for layer in layers for parameter in layer.parameters()}
    if any(map(is_sharded, inside)):
        raise DenseCLError(
            f"FSDP cannot change the size of head {head.name!r}. Add or remove classes, or load a checkpoint with "
            "other classes, before fully_shard."
        )
    own = {each for layer in layers for each in layer.modules()}
    for path, other in network.root.named_modules():
        if other not in own and inside.intersection(other.parameters(recurse=False)):
            raise DenseCLError(f"Head {head.name!r} shares weights with {path}, so it cannot {action}. Use add_head.")


def trial_run(network: Network, example: Inputs, head: str, *, training: bool) -> CapturedPass | Exception:
    try:
        with torch.no_grad(), evaluating(network.root), in_mode(network.root, training=training):
            return network.run(example.map(Tensor.clone), [head])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's code
        return error


def _refusal(name: str) -> Callable[[str], DenseCLError]:
    return lambda cause: DenseCLError(
        f"Head {name!r} cannot grow: {cause}. Learn the new classes with add_head instead."
    )


def check_scores(
    head: HeadInfo,
    before: CapturedPass,
    after: CapturedPass | Exception,
    kept: Sequence[int],
    refused: Callable[[str], DenseCLError],
    *,
    added: int = 0,
    values: bool,
) -> None:
    """That the classes `kept` come first and score as before.

    Without `values`, only the shape is checked: in train mode a model may add noise.
    """
    if isinstance(after, Exception):
        change = "more" if added else "fewer"
        raise refused(f"with {change} channels the model fails, with {type(after).__name__}: {after}") from after
    if head.name not in before.predictions:
        return
    old, new = (widened(each.predictions[head.name].logits) for each in (before, after))
    if new.shape != (len(old), len(kept) + added, *old.shape[2:]):
        raise refused(f"the model then predicts {tuple(new.shape)}, where it predicted {tuple(old.shape)}")
    old, new = old[:, list(kept)], new[:, : len(kept)]
    if head.exclusive:  # a log-softmax shifts all of a pixel's logits
        old, new = (each - each.mean(1, keepdim=True) for each in (old, new))
    dtype = before.predictions[head.name].logits.dtype
    if values and not before.predictions[head.name].pooled and old.isfinite().all() and not agree(new, old, dtype):
        raise refused(
            f"the model mixes its channels after the last layer, so the {'old' if added else 'other'} ones would change"
        )


def thaw(network: Network, head: HeadInfo, replacements: Replacements) -> Any:
    """New rows must train. This gives the old rows that stay: a frozen layer's or, for an exact head, all."""
    names = {parameter: name for name, parameter in network.parameters.items()}
    idle = [
        module.get_submodule(path) for module, each in row_groups(network, head) for path in twins(module, each.layers)
    ]
    spared = {parameter for layer in idle for parameter in layer.parameters() if not parameter.requires_grad}
    held = dict(head.held)
    for parameter, axis, places in replacements.values():
        if (name := names[parameter]) in head.held:
            held[name] = axis, places[head.held[name][1]].tolist()
        elif (
            not parameter.requires_grad or head.exact or is_exact(network.heads.values())
        ) and parameter not in spared:
            held[name] = axis, places.tolist()
            parameter.requires_grad_()
    return held
