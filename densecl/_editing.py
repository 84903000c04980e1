"""Describing the heads that a model has, and adding new ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ._branch import Branched, affordable_width, useful_features
from ._copying import plain_copy
from ._errors import DenseCLError, check_number
from ._graphs import without_activation
from ._heads import Features, Head, HeadInfo, HeadLayout, Kind
from ._isolation import evaluating
from ._layout import UNKNOWN, count_channels, layout_of
from ._network import Network
from ._parallel import shard_like
from ._recorder import find_module
from ._registry import inner_model, registry
from ._surgery import new_head
from ._tensors import digest

HeadSpec = str | nn.Module | Head
Branch = tuple[Features, int]  # what it reads, and its width


def known_head(model: nn.Module) -> Head | None:
    """The main head, if an adapter knows the model or the one inside it."""
    prefix, inner = inner_model(model)
    head: Head | None = registry().first("densecl_find_head", model=inner)
    if head is None or not isinstance(head.module, str):
        return head
    path = f"{prefix}.{head.module}".strip(".")
    exists = path in dict(model.named_modules(remove_duplicate=False))  # not if a part of the model has been wrapped
    return dataclasses.replace(head, module=path if exists else None)


def find_heads(model: nn.Module, heads: Mapping[str, HeadSpec] | None) -> dict[str, HeadInfo]:
    specs = {"main": Head()} if heads is None else heads
    if not isinstance(specs, Mapping) or not specs:
        raise DenseCLError(f'heads must be a dict such as {{"street": "segmentation_head"}}, not {heads!r}.')
    described = {name: _describe(model, name, spec) for name, spec in specs.items()}
    unnamed = [head.output for head in described.values() if head.found]
    if len(unnamed) > len(set(unnamed)):
        raise DenseCLError("Several heads name neither a module nor an output. Say which is which in densecl.Head.")
    return described


def _describe(model: nn.Module, name: str, spec: HeadSpec) -> HeadInfo:
    _check_name(name)
    head = spec if isinstance(spec, Head) else Head(spec)
    unnamed = head.module is None
    if unnamed and head.output is None and (known := known_head(model)):
        stated = {key: value for key, value in vars(head).items() if value != getattr(Head(), key)}
        head = dataclasses.replace(known, **stated)
    path, layout, channels = "", UNKNOWN, None
    if head.module is not None:
        path = _path(model, name, head.module)
        find_module(model, path)
        layout = layout_of(model, name, head.output, path)
        if layout.root:
            path = f"{path}.{layout.root}".lstrip(".")
            layout = layout_of(model, name, head.output, path)
        channels = count_channels(model.get_submodule(path), layout)
    kind = head.kind or _usual_kind(layout, channels, unnamed=unnamed)
    settings = head.ignore_index, head.background, head.output
    facts: Any = {"found": head.module is None, "assumed": head.kind is None, "declared": (path, kind)}
    return HeadInfo(name, path, layout, kind, channels, *settings, channels_last=layout.channels_last, **facts)


def _path(model: nn.Module, name: str, module: object) -> str:
    path = module if isinstance(module, str) else next((p for p, each in model.named_modules() if each is module), None)
    if path is None:
        raise DenseCLError(f"Head {name!r} must be a dotted path or a submodule of the model.")
    return path


def _usual_kind(layout: HeadLayout, channels: int | None, *, unnamed: bool) -> Kind:
    if layout.activation == "sigmoid" and (unnamed or channels != 1):
        return "multilabel"
    if unnamed and channels == 1:
        return "regression"
    return "classification" if layout.channels_last and not layout.predict else "segmentation"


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
    branch: Branch | int | None,
    **settings: Any,
) -> None:
    """`branch` is its shape, its width, or None for what the model affords. `settings` are fields of `HeadInfo`."""
    _check_name(name)
    if name in network.heads:
        raise DenseCLError(f"There is a head named {name!r} already. Choose another name, or use add_classes.")
    if hasattr(network.added, name):
        raise DenseCLError(f"{name!r} is an attribute of torch's modules, so it cannot name a head.")
    check_number("channels", channels, 1, whole=True)
    template = network.located(like if like is not None else _only_place(network))
    while template.branch and template.like and not copy:
        template = network.head(template.like)
    kind = kind or (template.kind if copy or template.kind == "classification" else "segmentation")
    source, output = network.module(template.name), template.module_output
    if module is not None:
        if copy or not isinstance(module, nn.Module):
            raise DenseCLError("module= takes an nn.Module, and cannot be combined with copy=True.")
        origin, layout, output = "module", layout_of(module, name, None), None
    elif source is network.model:
        raise DenseCLError(
            f"Head {template.name!r} is the whole model, or is spread over it, so a head like it would share nothing. "
            "Name one layer or block in wrap(heads=...), or pass module=."
        )
    elif copy:
        origin, layout, module = "copy", template.layout, plain_copy(source).requires_grad_()
        inherited = {"ignore_index": template.ignore_index, "background": template.background}
        settings = (inherited if kind == template.kind else {}) | settings
    else:
        origin, module = "new", without_activation(new_head(source, template, int(channels)), template)
        layout = _without_activation(template.layout, module, name, output)
        if branch != 0:
            module, layout = _with_branch(network, module, layout, template, branch, int(channels), kind)
    size = template.channels if copy else count_channels(module, layout)
    if size not in (None, channels):
        raise DenseCLError(f"Head {name!r} is to have {channels} channels, but its module has {size}.")
    head = HeadInfo(
        name,
        template.path,
        layout,
        kind,
        channels=int(channels),
        output=output,
        origin=origin,  # type: ignore[arg-type]
        like=template.name,
        branch=module.width if isinstance(module, Branched) else 0,
        untrained=digest(module.parameters()),
        tail=template.tail if copy else "places",
        channels_last=layout.channels_last if origin == "module" else template.channels_last,
        declared=(template.declared[0], kind),
        **settings,
    )
    if sharded := network.recorder.table.sharded_modules():
        shard_like(module, sharded)
    network.added[name] = module.train(network.model.training)
    network.heads[name] = head
    network.recorder.refresh()


def _without_activation(layout: HeadLayout, module: nn.Module, name: str, output: str | int | None) -> HeadLayout:
    if layout.activation == "none" and layout.scores is not None:
        return layout
    seen = layout_of(module, name, output)
    return dataclasses.replace(seen, rows=layout.rows, interleaved=layout.interleaved) if seen.layers else layout


def check_tail(network: Network, name: str) -> None:
    """Raise now, and not at the first step, if what the model does after its own head cannot be done after this one."""
    direct = all(each.direct for each in network.heads.values() if each.origin == "model")
    if not direct and not network.sharded and (example := network.example()):
        with torch.no_grad(), evaluating(network.root):
            network.run(example, [name])


def _with_branch(
    network: Network,
    module: nn.Module,
    layout: HeadLayout,
    like: HeadInfo,
    branch: Branch | int | None,
    channels: int,
    kind: Kind,
) -> tuple[nn.Module, HeadLayout]:
    """`module` as it is if no adapter knows the model, or if the model is too small."""
    if kind == "classification" or like.origin != "model":
        return module, layout
    features: Any
    width: Any
    if isinstance(branch, tuple):
        features, width = branch
    else:
        features = registry().first("densecl_find_features", model=network.model, head=like.path)
        features = features and useful_features(features, kind)
        shared = sum(each.numel() for each in network.shared_parameters().values())
        width = features and (branch or affordable_width(features, shared))
    if not width:
        return module, layout
    weight = next(module.parameters())
    branched = Branched(module, layout, features, width, channels, kind)
    return branched.to(weight.device, weight.dtype), branched.layout


def _only_place(network: Network) -> str:
    own = [name for name, head in network.heads.items() if head.origin == "model"]
    if len(own) > 1:
        raise DenseCLError(f"The model has several heads. Pass like= one of {own}.")
    return own[0]
