"""Giving a head more classes: in every layer that has a row for each, and in the model's own settings."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import own_buffers, own_parameters
from ._errors import DenseCLError, check_number
from ._heads import NOTHING, VOID, HeadInfo, HeadLayout
from ._inputs import Inputs
from ._isolation import evaluating
from ._layout import moved, twins
from ._methods import Methods
from ._network import Network
from ._record import Record
from ._registry import inner_model, registry
from ._shards import is_sharded
from ._surgery import Replacements, resize, set_counts, start_as
from ._tensors import agree, digest, widened
from ._trace import in_mode


def grow(
    network: Network, name: str, count: int, labels: Sequence[str] | None, settings: dict[str, Any]
) -> Replacements:
    """Add classes, and check by a run that the model still works and that the old classes' scores stay."""
    head = _as_asked(network.head(name), count, labels, settings)
    before, count = head.channels or 0, int(count)
    example = None if network.sharded else network.example()
    modes = [] if example is None else [(each, _run(network, example, name, training=each)) for each in (False, True)]
    unprotected = head.origin == "model" and not head.consolidated
    untrained = unprotected or head.untrained == digest(network.module(name).parameters())
    network.heads[name] = head
    replacements = set_channels(network, name, before + count)
    for module, layout in parts(network, head):
        if layout.layers and (layout.trailing or head.background is not None):
            start_as(module, layout, None if layout.trailing else head.background, before, before + count)
    for training, old in modes:
        if isinstance(old, Record) and example:
            _check(head, count, old, _run(network, example, name, training=training), values=not training)
    network.heads[name] = dataclasses.replace(
        network.heads[name],
        pending=True,
        grown_from=head.grown_from or (before if head.consolidated else None),
        held=_thaw(network, head, replacements),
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


def follow_rows(network: Network, methods: Methods, replacements: Replacements) -> None:
    """State grows at its end by itself. Where old rows have moved, this takes it along."""
    names = {parameter: name for name, parameter in network.parameters.items()}
    shifted = {names[each.parameter]: each for each in replacements.values() if each.shifts}

    def arrange(name: str, values: Tensor) -> tuple[str, Tensor]:
        return name, shifted[name].arranged(values) if name in shifted else values

    if shifted:
        for regularizer in methods.values():
            regularizer.move(lambda tensor: tensor)
        methods.rewrite_state(arrange)


def parts(network: Network, head: HeadInfo) -> list[tuple[nn.Module, HeadLayout]]:
    """Each group of layers that has rows for the head's channels, with the module that its paths start at."""
    rest = [(network.model, layout) for layout in head.rest]
    own = moved(head.layout, head.path, "")
    replaced = any(own and set(own.layers) & set(each.layers + each.mixers) for each in head.rest)
    return rest if replaced else [(network.module(head.name), head.layout), *rest]


def set_channels(network: Network, name: str, channels: int) -> Replacements:
    head = network.head(name)
    groups, before = parts(network, head), head.channels or 0
    _check_resizable(network, head, groups)
    replacements: Replacements = {}
    for module, layout in groups:
        replacements |= resize(module, layout, before, channels)
    for module, layout in groups:
        whole = moved(layout, head.path, "") if head.origin == "model" and layout is head.layout else None
        set_counts(network.model if whole else module, whole or layout, before, channels)
    # Once 255 is a class, another value has to mean "ignore".
    void = NOTHING if head.ignore_index == VOID and head.exclusive and channels > VOID >= before else head.ignore_index
    network.heads[name] = head = dataclasses.replace(head, channels=channels, grown=True, ignore_index=void)
    if head.origin == "model":
        describe_in_settings(network.model, head)
    network.recorder.refresh()
    return replacements


def describe_in_settings(model: nn.Module, head: HeadInfo) -> None:
    """Let adapters bring the model's `config` and the like in line with the head that is now at its place."""
    prefix, inner = inner_model(model)
    head = dataclasses.replace(head, path=head.path.removeprefix(prefix).lstrip("."))
    for _ in registry().results("densecl_head_changed", model=inner, head=head):
        pass


def _check_resizable(network: Network, head: HeadInfo, groups: list[tuple[nn.Module, HeadLayout]]) -> None:
    layers = [module.get_submodule(path) for module, layout in groups for path in layout.layers + layout.mixers]
    if not layers or head.channels is None:
        raise DenseCLError(
            f"The channels of head {head.name!r} are not the rows of convolutions or linear layers, so it cannot "
            "grow. Pass a head of your own to add_head(..., module=...)."
        )
    inside = {parameter for layer in layers for parameter in layer.parameters()}
    if any(map(is_sharded, inside)):
        raise DenseCLError(
            f"FSDP cannot change the size of head {head.name!r}. Call add_classes, or load a checkpoint with more "
            "classes, before fully_shard."
        )
    own = {each for layer in layers for each in layer.modules()}
    for path, other in network.root.named_modules():
        if other not in own and inside.intersection(other.parameters(recurse=False)):
            raise DenseCLError(f"Head {head.name!r} shares weights with {path}, so it cannot grow. Use add_head.")


def _run(network: Network, example: Inputs, head: str, *, training: bool) -> Record | Exception:
    try:
        with torch.no_grad(), evaluating(network.root), in_mode(network.root, training=training):
            return network.run(example.map(Tensor.clone), [head])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's code
        return error


def _check(head: HeadInfo, count: int, before: Record, after: Record | Exception, *, values: bool) -> None:
    """Without `values`, only the shape is checked: in train mode a model may add noise."""

    def refused(cause: str) -> DenseCLError:
        return DenseCLError(f"Head {head.name!r} cannot grow: {cause}. Learn the new classes with add_head instead.")

    if isinstance(after, Exception):
        raise refused(f"with more channels the model fails, with {type(after).__name__}: {after}") from after
    if head.name not in before.predictions:
        return
    old, new = (widened(each.predictions[head.name].logits) for each in (before, after))
    if new.shape != (len(old), old.shape[1] + count, *old.shape[2:]):
        raise refused(f"the model then predicts {tuple(new.shape)}, where it predicted {tuple(old.shape)}")
    new = new[:, : old.shape[1]]
    if head.exclusive:  # a log-softmax shifts all of a pixel's logits
        old, new = (each - each.mean(1, keepdim=True) for each in (old, new))
    dtype = before.predictions[head.name].logits.dtype
    if values and not before.predictions[head.name].pooled and old.isfinite().all() and not agree(new, old, dtype):
        raise refused("the model mixes its channels after the last layer, so the old ones would change")


def _thaw(network: Network, head: HeadInfo, replacements: Replacements) -> Any:
    """New rows must train. So a frozen layer becomes trainable, and this gives its old rows, to be held in place."""
    names = {parameter: name for name, parameter in network.parameters.items()}
    idle = [module.get_submodule(path) for module, each in parts(network, head) for path in twins(module, each.layers)]
    spared = {parameter for layer in idle for parameter in layer.parameters() if not parameter.requires_grad}
    held = {}
    for parameter, axis, places in replacements.values():
        if (name := names[parameter]) in head.held:
            held[name] = axis, places[head.held[name][1]].tolist()
        elif not parameter.requires_grad and parameter not in spared:
            held[name] = axis, places.tolist()
            parameter.requires_grad_()
    return held


@contextlib.contextmanager
def all_or_nothing(network: Network) -> Iterator[None]:
    """Give the network its heads, its settings and its very parameters back if the block fails."""
    heads, added = dict(network.heads), set(network.added)
    tables = [
        table for each in network.root.modules() for table in (vars(each), own_parameters(each), own_buffers(each))
    ]
    before = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for table, contents in zip(tables, before, strict=True):
            table.update(contents)
        for name in set(network.added) - added:
            del network.added[name]
        network.heads.clear()
        network.heads.update(heads)
        network.recorder.refresh()
        raise
