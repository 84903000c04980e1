"""Adding a head beside one that the model has."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from densecl._capture.network import Network
from densecl._capture.parallel import shard_like
from densecl._common.errors import DenseCLError, check_number
from densecl._common.tensors import digest
from densecl._heads.capacity import Capacity, Site
from densecl._heads.declaring import check_head_name
from densecl._heads.graphs import without_activation
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.kinds.lookup import head_kind
from densecl._heads.surgery import new_head
from densecl._heads.tracing.layout import count_channels, layout_of
from densecl._isolation.copying import plain_copy
from densecl._isolation.side_effects import evaluating
from densecl._plugins.dispatch import blaming
from densecl._plugins.registry import installed, registry


class CapacityRequest(NamedTuple):
    """A capacity or its name, with None for any automatic one; and its shape, with None for what it plans."""

    kind: str | type[Capacity] | None = None
    shape: dict[str, Any] | None = None


def add_head(
    network: Network,
    name: str,
    channels: int,
    *,
    kind: str | None,
    like: str | None,
    copy: bool,
    module: nn.Module | None,
    capacity: CapacityRequest | None,
    **settings: Any,
) -> None:
    """`settings` are fields of `HeadInfo`."""
    check_head_name(name)
    if name in network.heads:
        raise DenseCLError(f"There is a head named {name!r} already. Choose another name, or use add_classes.")
    if hasattr(network.added, name):
        raise DenseCLError(f"{name!r} is an attribute of torch's modules, so it cannot name a head.")
    check_number("channels", channels, 1, whole=True)
    template = network.located(like if like is not None else _only_place(network))
    while template.capacity and template.like and not copy:
        template = network.head(template.like)
    kind = kind or (template.kind if copy or template.rules.per_image else "segmentation")
    if capacity and capacity.kind and (copy or module is not None):
        raise DenseCLError("capacity= is for a new head, so it cannot be combined with copy=True or module=.")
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
        shared = sum(each.numel() for each in network.shared_parameters().values())
        site = Site(module, layout, int(channels), head_kind(kind), None, shared)
        if (larger := capacity and _with_capacity(network, site, template, capacity)) is not None:
            module, layout = larger, larger.layout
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
        capacity=module.name if isinstance(module, Capacity) else None,
        untrained=digest(module.parameters()),
        tail=template.tail if copy else "places",
        channels_last=layout.channels_last if origin == "module" else template.channels_last,
        declared=(template.declared[0], kind),
        **settings,
    )
    if sharded := network.hooks.table.sharded_modules():
        shard_like(module, sharded)
    network.added[name] = module.train(network.model.training)
    network.heads[name] = head
    network.hooks.refresh()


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


def _with_capacity(network: Network, site: Site, like: HeadInfo, request: CapacityRequest) -> Capacity | None:
    """None if no capacity was named, and none of the automatic ones can serve."""
    known = like.origin == "model" and registry().call("densecl_find_features", model=network.model, head=like.path)
    site = dataclasses.replace(site, features=known or None)
    named = request.kind if not isinstance(request.kind, str) else registry().find("capacity", request.kind)
    if named is not None and not (inspect.isclass(named) and issubclass(named, Capacity)):
        raise DenseCLError(f"capacity= takes a name or a subclass of densecl.Capacity, not {named!r}.")
    weight = next(site.head.parameters())
    for kind in [named] if named else [each for each in installed("capacity").values() if each.automatic]:
        with blaming(kind.name, "add_head"):
            if (shape := kind.plan(site) if request.shape is None else request.shape) is not None:
                made: Capacity = kind(site, **shape)
                if made.layout.initialise:
                    made.layout.initialise(made)
                return made.to(weight.device, weight.dtype)
    if named:
        raise DenseCLError(
            f"Capacity {named.name!r} cannot serve a {site.kind.name} head on this model. Choose another."
        )
    return None


def _only_place(network: Network) -> str:
    own = [name for name, head in network.heads.items() if head.origin == "model"]
    if len(own) > 1:
        raise DenseCLError(f"The model has several heads. Pass like= one of {own}.")
    return own[0]
