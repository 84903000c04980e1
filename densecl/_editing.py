"""Finding a model's heads, and adding to them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ._branch import Branched, affordable_width, useful_features
from ._errors import DenseCLError, check_number
from ._heads import Head, HeadInfo, HeadLayout, Kind
from ._hooks import plain_copy
from ._layout import count_channels, infer_layout, without_activation
from ._network import Network, find_module
from ._parallel import shard_like
from ._registry import registry
from ._shards import is_sharded
from ._surgery import Replacements, new_head, resize_head, start_as_background
from ._tensors import digest

HeadSpec = str | nn.Module | Head


def find_heads(model: nn.Module, heads: Mapping[str, HeadSpec] | None, known: Head | None) -> dict[str, HeadInfo]:
    """`known` is the head that an adapter found."""
    if heads is None and known is None:
        last = [path for path, module in model.named_modules() if module._parameters][-1]
        raise DenseCLError(
            f"No adapter knows where the head of a {type(model).__name__} is. "
            f'Name it, as in wrap(model, heads={{"main": "{last}"}}).'
        )
    specs = {"main": known} if heads is None else heads
    if not isinstance(specs, Mapping) or not specs:
        raise DenseCLError(f'heads must be a dict such as {{"street": "segmentation_head"}}, not {heads!r}.')
    return {name: _describe(model, name, spec) for name, spec in specs.items()}


def _describe(model: nn.Module, name: str, spec: HeadSpec | None) -> HeadInfo:
    _check_name(name)
    head = spec if isinstance(spec, Head) else Head(spec)  # type: ignore[arg-type]
    if isinstance(head.module, str):
        path = head.module
    elif (found := next((path for path, each in model.named_modules() if each is head.module), None)) is not None:
        path = found
    else:
        raise DenseCLError(f"Head {name!r} must be a dotted path or a submodule of the model.")
    layout = _layout(find_module(model, path), name, head.output)
    if layout.root:
        path = f"{path}.{layout.root}".lstrip(".")
        layout = _layout(find_module(model, path), name, head.output)
    module = model.get_submodule(path)
    kind = head.kind or _usual_kind(module, layout)
    channels = count_channels(module, layout)
    return HeadInfo(name, path, layout, kind, channels, head.ignore_index, head.background, head.output)


def _layout(module: nn.Module, name: str, output: str | int | None) -> HeadLayout:
    if isinstance(module, Branched):
        return module.layout
    known: HeadLayout | None = registry().first("densecl_head_layout", module=module)
    return known or infer_layout(module, name, output)


def _usual_kind(module: nn.Module, layout: HeadLayout) -> Kind:
    if layout.activation == "sigmoid" and count_channels(module, layout) != 1:
        return "multilabel"
    return "classification" if layout.channels_last else "segmentation"


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise DenseCLError(f"A head's name must be a non-empty string without dots, not {name!r}.")


def add_head(
    network: Network,
    name: str,
    channels: int,
    *,
    kind: Kind | None,
    like: str | None,
    copy: bool,
    module: nn.Module | None,
    branch: int | None,
    **settings: Any,
) -> None:
    """`branch` is a width, or None for what the model affords. `settings` are ignore_index and background."""
    _check_name(name)
    if name in network.heads:
        raise DenseCLError(f"There is a head named {name!r} already. Choose another name, or use add_classes.")
    if hasattr(network.added, name):
        raise DenseCLError(f"{name!r} is an attribute of torch's modules, so it cannot name a head.")
    check_number("channels", channels, 1, whole=True)
    template = network.head(like) if like is not None else _only_place(network)
    while template.branch and template.like and not copy:
        template = network.head(template.like)
    kind = kind or (template.kind if copy or template.kind == "classification" else "segmentation")
    source = network.module(template.name)
    if module is not None:
        if copy or not isinstance(module, nn.Module):
            raise DenseCLError("module= takes an nn.Module, and cannot be combined with copy=True.")
        origin, size = "module", count_channels(module, _layout(module, name, None))
    elif source is network.model:
        raise DenseCLError(
            f"Head {template.name!r} is the whole model, so a head like it would share nothing. "
            "Name the model's last layer in wrap(heads=...), or pass module=."
        )
    elif copy:
        origin, size, module = "copy", template.channels, plain_copy(source).requires_grad_()
    else:
        origin, size, module = "new", channels, new_head(source, template, int(channels))
        module = without_activation(module, template.name, template.output)
        if branch != 0 and kind != "classification" and template.origin == "model":
            module = _with_branch(network, module, template, branch, int(channels), kind)
    if size not in (None, channels):
        raise DenseCLError(f"Head {name!r} is to have {channels} channels, but its module has {size}.")
    output = None if origin == "module" else template.output
    head = HeadInfo(
        name,
        template.path,
        _layout(module, name, output),
        kind,
        channels=int(channels),
        output=output,
        origin=origin,  # type: ignore[arg-type]
        like=template.name,
        branch=module.width if isinstance(module, Branched) else 0,
        untrained=digest(module.parameters()),
        **settings,
    )
    if sharded := network.recorder.table.sharded_modules():
        shard_like(module, sharded)
    network.added[name] = module.train(network.model.training)
    network.heads[name] = head
    network.recorder.refresh()


def _with_branch(
    network: Network, module: nn.Module, like: HeadInfo, width: int | None, channels: int, kind: Kind
) -> nn.Module:
    """`module` as it is if no adapter knows the model, or if the model is too small."""
    features = registry().first("densecl_find_features", model=network.model, head=like.path)
    features = features and useful_features(features, kind)
    if features and width is None:
        width = affordable_width(features, sum(each.numel() for each in network.shared_parameters().values()))
    if not features or not width:
        return module
    weight = next(module.parameters())
    branched = Branched(module, _layout(module, like.name, like.output), features, width, channels, kind)
    return branched.to(weight.device, weight.dtype)


def _only_place(network: Network) -> HeadInfo:
    own = [head for head in network.heads.values() if head.origin == "model"]
    if len(own) > 1:
        raise DenseCLError(f"The model has several heads. Pass like= one of {[head.name for head in own]}.")
    return own[0]


def set_channels(network: Network, name: str, channels: int) -> Replacements:
    head, module = network.head(name), network.module(name)
    if any(map(is_sharded, module.parameters())):
        raise DenseCLError(
            f"FSDP cannot change the size of head {name!r}. Call add_classes, or load a checkpoint with more classes, "
            "before fully_shard."
        )
    layers = [module.get_submodule(path) for path in head.layout.layers]
    inside = {parameter for layer in layers for parameter in layer.parameters()}
    for path, other in network.root.named_modules():
        if other not in layers and inside.intersection(other.parameters(recurse=False)):
            raise DenseCLError(f"Head {name!r} shares weights with {path}, so it cannot grow. Use add_head.")
    untrained = head.untrained == digest(module.parameters())
    replacements = resize_head(module, head, channels)
    if head.background is not None and channels > (head.channels or channels):
        start_as_background(module, head, head.channels or 0)
    network.heads[name] = dataclasses.replace(
        head, channels=channels, grown=True, untrained=digest(module.parameters()) if untrained else None
    )
    network.recorder.refresh()
    return replacements


@contextlib.contextmanager
def all_or_nothing(network: Network, name: str) -> Iterator[None]:
    """Give the head its size and its very parameters back if the block fails."""
    head = network.head(name)
    layers = [(layer, vars(layer).copy(), layer._parameters.copy()) for layer in network.module(name).modules()]
    try:
        yield
    except BaseException:
        for layer, attributes, parameters in layers:
            vars(layer).update(attributes)
            layer._parameters.update(parameters)
        network.heads[name] = head
        network.recorder.refresh()
        raise
